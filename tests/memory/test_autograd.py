"""Steps that are more than one forward and one backward pass."""

import contextlib
import signal
import sys

import pytest
import torch
from torch import nn

import snugfit
from support.budgets import crowd_out, digest, pattern, swap_out, tight
from support.training import assert_same_as_plain
from support.unusual_steps import BODIES, chain


@pytest.mark.parametrize("body", BODIES)
def test_unusual_steps(body):
    def work(step):
        weight = nn.Parameter(pattern(4))
        for index in range(4):
            with contextlib.suppress(ArithmeticError), step():
                body(weight, index)
        return digest(weight, weight.grad)

    assert_same_as_plain(work, 112)


def test_changing_a_saved_tensor_still_raises():
    with tight() as runtime, runtime.step():
        saved = nn.Parameter(pattern()) * 2
        loss = saved.sin().sum()
        swap_out(runtime, saved)
        saved.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_no_python_code_runs_when_lent_or_adopted_memory_is_freed():
    """An interrupt there would be swallowed, and the core would never hear of the free."""
    calls = []
    with tight() as runtime:
        adopted = torch.from_numpy(pattern().numpy().copy()).add_(1)
        array = pattern().numpy()
        crowd_out(runtime)
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
        del adopted, array
        sys.setprofile(None)
        assert runtime._manager.counters().live_bytes < 2**20
    assert calls == []


def test_ctrl_c_anywhere_in_a_step():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with tight() as runtime:
        weight = nn.Parameter(pattern(4))

        def gradient():
            with runtime.step():
                return digest(*torch.autograd.grad(chain(weight).sum(), weight))

        def until_interrupted(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            for _ in range(50):
                gradient()

        expected = gradient()
        for milliseconds in range(1, 200, 9):
            with pytest.raises(KeyboardInterrupt):
                until_interrupted(milliseconds / 1000)
        assert gradient() == expected


def test_a_pack_hook_sees_overrides_as_in_plain_pytorch():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return result * 2 if function is torch.Tensor.clone else result

    def pack(tensor):
        with Doubling():
            return tensor.detach().clone()

    def gradient():
        weight = torch.linspace(0, 1, 10, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            weight.sin().sum().backward()
        return weight.grad.tolist()

    with snugfit.Runtime() as runtime, runtime.step():
        traced = gradient()
    assert traced == gradient() == torch.linspace(0, 2, 10).cos().tolist()
