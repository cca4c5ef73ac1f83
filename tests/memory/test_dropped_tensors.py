"""Only what built-in autograd nodes alone hold is dropped, and any access still gets its bytes."""

import ctypes
import functools
import gc
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import snugfit
from snugfit.memory.recompute.calls import Call
from snugfit.torch_internals import tensor_address
from support.budgets import digest, is_dropped, pattern, runtime_with_room
from support.chains import (
    ROOM_MIB,
    assert_recomputed_as_plain,
    chain,
    dropped_nodes,
    saved_inputs,
    train_chain,
)
from support.processes import in_child


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value.new_zeros(())

    @staticmethod
    def backward(context, gradient):
        return None


HOLDERS = {
    "variable": lambda value: value,
    "view": lambda value: value[5:],
    "detached": torch.Tensor.detach,
    "data": lambda value: value.data,
    "storage": torch.Tensor.untyped_storage,
    "custom-function": Custom.apply,
    "array": lambda value: value.detach().numpy(),
}


def test_what_anything_else_holds_is_never_dropped():
    drops = []

    def forward(weight):
        kept, addresses, value = [], [], weight * 1
        for hold in HOLDERS.values():
            kept.append(hold(value))
            addresses.append(tensor_address(value))
            value = chain(value, links=4)
        drops.append(len(dropped_nodes(value)))
        assert not any(map(is_dropped, addresses))
        return value

    assert_recomputed_as_plain(functools.partial(train_chain, forward=forward), ROOM_MIB + 24)
    assert drops[-1] > 5


def on_a_thread(tensor):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: tensor.sum().item()).result()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return digest(torch.load(io.BytesIO(file.getvalue())))


def by_system_call(tensor):
    reader, writer = os.pipe()
    os.write(writer, (ctypes.c_char * 100).from_address(tensor.data_ptr()))
    return os.read(reader, 100)


READERS = {
    "operator": lambda tensor: tensor.sum().item(),
    "numpy": lambda tensor: tensor.numpy()[::100_000].tobytes(),
    "tolist": lambda tensor: tensor[::100_000].tolist(),
    "pointer-with-the-gil": lambda tensor: ctypes.string_at(tensor_address(tensor), 100),
    "system-call": by_system_call,
    "thread": on_a_thread,
    "save": saved,
    "fork": lambda tensor: in_child(ctypes.string_at, tensor_address(tensor), 100),
}


@pytest.mark.parametrize("reader", READERS)
def test_reaching_into_a_node(reader):
    were_dropped = []

    def read(result):
        tensors = [node._saved_self.detach() for node in saved_inputs(result)[1:4]]
        were_dropped.append(any(is_dropped(tensor_address(tensor)) for tensor in tensors))
        if len(were_dropped) == 3:  # only now, or the plan would allow for it
            return [READERS[reader](tensor) for tensor in tensors]
        return None

    def work(step):
        return train_chain(step, chain, read)

    assert_recomputed_as_plain(work, ROOM_MIB + 8, write_limit="auto")
    assert were_dropped[-1]


def learned_runtime():
    """Entered, with a plan that drops for `chain`."""
    runtime = runtime_with_room(ROOM_MIB, write_limit=0).__enter__()
    train_chain(runtime.step, chain, steps=2)
    return runtime


@functools.cache
def plain_gradient():
    weight = pattern(4).requires_grad_()
    return digest(*torch.autograd.grad(chain(weight).sum(), weight))


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt])
def test_backward_after_the_step_and_the_block(ending):
    expected = in_child(plain_gradient)
    runtime, weight = learned_runtime(), pattern(4).requires_grad_()
    try:
        with runtime.step():
            result = chain(weight)
            assert dropped_nodes(result)
            if ending:
                raise ending
        assert not dropped_nodes(result)
    except KeyboardInterrupt:
        pass
    runtime.__exit__(None, None, None)
    assert not dropped_nodes(result)
    assert digest(*torch.autograd.grad(result.sum(), weight)) == expected
    assert runtime.stats().overrun_bytes == 0


def test_a_step_that_fails_leaves_nothing_behind():
    runtime, weight = learned_runtime(), pattern(4).requires_grad_()
    live_bytes = runtime._manager.counters().live_bytes
    with pytest.raises(ZeroDivisionError), runtime.step():
        chain(weight).sum() + 1 / 0
    gc.collect()
    assert runtime._manager.counters().live_bytes == live_bytes


def test_a_graph_that_is_kept_and_differentiated_twice():
    def work(step):
        weight = pattern(4).requires_grad_()
        for again in (False, False, True):
            with step():
                loss = chain(weight).sum()
                [gradient] = torch.autograd.grad(loss, weight, create_graph=again)
                if again:
                    (loss + gradient.sum()).backward()
        return digest(gradient, weight.grad)

    assert_recomputed_as_plain(work)


def test_changing_a_dropped_tensor_still_raises_autograds_error():
    runtime, weight = learned_runtime(), pattern(4).requires_grad_()
    with runtime.step():
        result = chain(weight)
        dropped_nodes(result)[0]._saved_self.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_a_signal_handler_saves_a_weight_in_the_middle_of_a_recomputation(monkeypatch):
    expected = in_child(plain_gradient)
    runtime, weight, saves = learned_runtime(), pattern(4).requires_grad_(), []
    signal.signal(signal.SIGUSR1, lambda *_: saves.append(saved(weight)))
    run_again = Call.run_again

    def interrupted(*arguments):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return run_again(*arguments)

    monkeypatch.setattr(Call, "run_again", interrupted)
    with runtime.step():
        chain(weight).sum().backward()
    assert (saves, digest(weight.grad)) == ([digest(pattern(4))], expected)


def test_a_snapshot_of_a_dropped_tensor(tmp_path):
    runtime, weight = learned_runtime(), pattern(4).requires_grad_()
    with runtime.step(), snugfit.Snapshots(tmp_path) as snapshots:
        result = chain(weight)
        node = dropped_nodes(result)[0]
        snapshots.save(1, {"saved": node._saved_self}, background=True)
        snapshots.wait()
        expected = chain(weight.detach(), links=saved_inputs(result).index(node))
        assert torch.equal(snapshots.load()["saved"], expected)
