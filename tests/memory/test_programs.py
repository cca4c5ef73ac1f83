"""One program serves a bucket of sizes and every segment of a loop, and nothing is written."""

import contextlib
import ctypes
import functools
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from snugfit.memory import manager
from snugfit.memory.executor import Executor
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.recorder import Recorder
from snugfit.memory.step_loop import StepLoop
from snugfit.torch_internals import tensor_address
from snugfit.units import MIB
from support.budgets import digest, kernel_peak_bytes, pattern, runtime_with_room
from support.chains import ROOM_MIB, assert_recomputed_as_plain, chain
from support.processes import in_child


class Attending(nn.Module):
    """Some of what it saves grows with the length, and some with its square."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))

    def forward(self, value):
        for layer in self.layers:
            mixed = layer(value).tanh()
            value = value + torch.dropout((mixed @ mixed.mT / 8).softmax(-1), 0.1, True) @ value
            value = torch.layer_norm(value, (64,))
        return value


def training(lengths, accumulate=1, between=lambda model, index: None):
    def work(step):
        torch.manual_seed(0)
        model = Attending()
        optimizer = torch.optim.AdamW(model.parameters())
        for index, length in enumerate(lengths, start=1):
            with step():
                between(model, index)
                output = model(torch.randn(16, length, 64))  # it lives on into the next step
                output.square().mean().backward()
                if index % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        return digest(*model.parameters(), torch.get_rng_state())

    return work


def evaluate(model, index):
    if index % 4 == 0:
        with torch.no_grad():
            for _ in range(index // 4):
                model(torch.randn(4, 100, 64))


def evaluate_less_and_less(model, index):
    evaluate(model, 4 * max(5 - index, 0))


def count_calls(monkeypatch, owner):
    calls, run = [], owner.run

    def counted(self, info, *arguments):
        calls.append(info.name)
        return run(self, info, *arguments)

    monkeypatch.setattr(owner, "run", counted)
    return calls


def plan_cache_of_next_runtime(monkeypatch):
    caches = []

    def make(*arguments):
        caches.append(PlanCache(*arguments))
        return caches[-1]

    monkeypatch.setattr(manager, "PlanCache", make)
    return lambda: caches[0]


def run_short_in(monkeypatch, is_short):
    """Those steps end as if they had dropped more than planned. Returns the programs used."""
    served, steps, end = [], itertools.count(1), StepLoop.end

    def ending(self, **arguments):
        index = next(steps)
        if self._entry:
            served.append(self._entry)
            self.greedy.has_dropped |= is_short(self._entry, index)
        end(self, **arguments)

    monkeypatch.setattr(StepLoop, "end", ending)
    return served


@pytest.mark.parametrize(
    ("work", "max_plans"),
    [
        (training([160]), 1),
        (training(range(150, 174, 2)), 4),
        (training(random.Random(0).choices(range(120, 170), k=12)), 4),
        (training([160, 160, 160, 70] * 3), 1),
        (training([160] * 9, accumulate=3), 1),
        (training([160] * 12, between=evaluate), 1),
        (training([160] * 6, between=evaluate_less_and_less), 1),
    ],
    ids=["first-step", "growing", "varying", "short-last", "accumulation", "evaluation", "shorter"],
)
def test_no_writes_and_few_plans(work, max_plans, monkeypatch):
    cache = plan_cache_of_next_runtime(monkeypatch)
    stats = assert_recomputed_as_plain(work, 80, write_limit=0)
    assert stats.swap_written_bytes == 0
    kept = sum(entry.program.has_actions for entry in cache().entries)
    assert kept <= max_plans + 1  # the optimizer's state appears after the first step
    assert stats.plans <= kept + 2  # a heap that grows can leave a tight program short of room


def test_a_program_that_ran_short_gives_way_to_the_next(monkeypatch):
    """That one is recorded in a step with an evaluation, and serves the steps without one too."""
    cache = plan_cache_of_next_runtime(monkeypatch)
    served = run_short_in(monkeypatch, lambda entry, index: index == 3)
    assert_recomputed_as_plain(training([160] * 6, between=evaluate), 80, write_limit=0)
    assert served[0] not in cache().entries


def test_a_program_that_keeps_running_short_is_made_again_with_less_room(monkeypatch):
    served = run_short_in(monkeypatch, lambda entry, index: not entry.margin_bytes)
    assert_recomputed_as_plain(training([160] * 12), 80, write_limit=0)
    assert served[-1].margin_bytes


def test_a_steady_step_is_executed_and_its_update_is_not_intercepted(monkeypatch):
    recorded, executed = count_calls(monkeypatch, Recorder), count_calls(monkeypatch, Executor)

    def restart(model, index):
        recorded.clear()
        executed.clear()

    with runtime_with_room(80, write_limit=0) as runtime:
        training([160] * 6, between=restart)(runtime.step)
    assert len(recorded) <= 2
    assert "_softmax_backward_data" in executed
    assert "addcdiv_" not in executed


def test_control_flow_that_never_repeats_is_recomputed_greedily():
    def work(step):
        rng, weight = random.Random(0), pattern(4).requires_grad_()
        for _ in range(8):
            with step():
                chain(weight, lambda v: rng.choice((torch.sin, torch.cos))(v)).sum().backward()
                weight.data.sub_(weight.grad, alpha=0.1)
        return digest(weight.grad)

    assert assert_recomputed_as_plain(work, write_limit=0).swap_written_bytes == 0


def test_a_step_that_goes_on_past_its_program_is_caught_and_then_planned():
    def work(step):
        weight = pattern(4).requires_grad_()
        for index in range(9):
            with step():
                for _ in range(1 if index < 4 else 2):
                    chain(weight).sum().backward()
                    weight.data.sub_(weight.grad, alpha=0.1)
                    weight.grad = None
        return digest(weight)

    stats = assert_recomputed_as_plain(work, write_limit=0)
    assert stats.swap_written_bytes == 0
    assert 2 <= stats.plans <= 4


def test_an_input_that_has_died_is_not_kept_for_a_call_that_may_never_be_needed():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(context, value):
            return value.flip(0)

        @staticmethod
        def backward(context, gradient):
            return gradient.flip(0)

    with runtime_with_room(96, write_limit=0) as runtime, runtime.step():
        weight = pattern(4).requires_grad_()
        result = chain(weight, lambda value: (Opaque.apply(value) + 1).tanh(), links=10)
        assert runtime._manager.counters().live_bytes == 11 * weight.nbytes
        del result


def test_native_code_can_fill_a_new_tensor_by_a_system_call_in_a_first_step():
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime, runtime.step():
        held = chain(pattern(4).requires_grad_(), links=8)  # so that the tape is running
        buffer = torch.empty(MIB, dtype=torch.uint8)
        memory = (ctypes.c_char * MIB).from_address(tensor_address(buffer))
        with open("/dev/zero", "rb", buffering=0) as zeros:
            assert zeros.readinto(memory) == MIB
        assert runtime._manager.tape.is_protecting
        del held


def test_an_operator_after_the_update_can_still_run_in_tiles():
    def work(step):
        weight = nn.Parameter(pattern(4))
        optimizer = torch.optim.SGD([weight], 0.1)
        for index in range(4):
            with step():
                chain(weight).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                if index == 3:
                    corner = (weight.data[:5000, None] * weight.data[None, :5000])[-1, -1].item()
        return corner

    assert assert_recomputed_as_plain(work, 80).tiled_ops


def test_steps_with_checkpoints_that_stop_early_keep_to_their_program(monkeypatch):
    recorded = count_calls(monkeypatch, Recorder)
    with runtime_with_room(ROOM_MIB, write_limit="auto") as runtime:
        weight = pattern(4).requires_grad_()
        for _ in range(4):
            recorded.clear()
            with runtime.step():
                link = functools.partial(checkpoint, lambda v: v.sin().cos(), use_reentrant=False)
                chain(weight, link).sum().backward()
                weight.grad = None
    assert recorded == ["sin"]


@pytest.mark.parametrize("room_mib", [ROOM_MIB, 2000])
def test_a_system_call_can_refill_a_batch_whose_address_was_taken(room_mib):
    with runtime_with_room(room_mib, write_limit="auto") as runtime:
        weight, batch = pattern(4).requires_grad_(), pattern(4)
        memory = (ctypes.c_char * batch.nbytes).from_address(batch.data_ptr())
        for _ in range(3):
            with runtime.step(), open("/dev/zero", "rb", buffering=0) as zeros:
                batch.add_(1)  # or a plan might evict it, as it does a frozen weight
                for _ in range(2):
                    assert zeros.readinto(memory) == batch.nbytes
                    chain(weight.cos() * batch, links=12).sum().backward()


def test_masks_count_toward_the_size_of_the_tape():
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime, runtime.step():
        result = chain(pattern(4), lambda value: torch.dropout(value, 0.01, True), links=150)
        assert runtime._manager.tape.own_bytes > 40 * result.numel() // 8
    assert runtime.stats().swap_written_bytes == 0


def test_planning_stays_inside_the_budget():
    def work(step):
        weight = torch.ones(8192, requires_grad=True)
        for _ in range(3):
            with step():
                chain(weight, lambda value: (value * 1.01).tanh(), links=2500).sum().backward()
        return digest(weight.grad)

    expected = in_child(work, contextlib.nullcontext)
    with runtime_with_room(64) as runtime:
        assert work(runtime.step) == expected
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
