"""Steady steps keep to the write limit, or it is said what would."""

import os
import random
import time
import warnings

import pytest
import torch

import snugfit
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import (
    kernel_written_bytes,
    pattern,
    runtime_with_room,
    swap_file,
    swap_out,
    warm_up,
)
from support.chains import ROOM_MIB, chain
from support.processes import in_child


def writes_of_steps(runtime, count, work):
    written = []
    for index in range(count):
        before = kernel_written_bytes()
        with runtime.step():
            work(index)
        written.append(kernel_written_bytes() - before)
    return written


def updating(tensors):
    """Work that can only swap: all of its state changes in every step."""
    return lambda _: [tensor.add_(1) for tensor in tensors]


def test_a_limit_that_cannot_be_met_names_a_budget_that_can():
    def run(budget_bytes):
        tensors = []
        try:
            with snugfit.Runtime(budget_bytes, write_limit=0) as runtime:
                tensors += [torch.zeros(MIB) for _ in range(30)]
                return writes_of_steps(runtime, 5, updating(tensors))[2:]
        except snugfit.BudgetError as error:
            assert all(tensor[-1] == runtime.stats().steps for tensor in tensors)
            return error

    def refused():
        warm_up()
        return run(resident_bytes() + ROOM_MIB * MIB)

    error = in_child(refused)
    assert f"needs {error.minimum_bytes // MIB} MiB to keep to its write limit" in str(error)
    warm_up()
    assert error.minimum_bytes < resident_bytes() + 200 * MIB
    assert run(error.minimum_bytes) == [0, 0, 0]


def test_auto_warns_once_with_the_drives_life():
    with warnings.catch_warnings(record=True) as caught:
        runtime = runtime_with_room(ROOM_MIB, write_limit="auto")
        warnings.simplefilter("always")
        with runtime:
            writes_of_steps(runtime, 8, updating([torch.zeros(MIB) for _ in range(30)]))
    [message] = [str(warning.message) for warning in caught]
    assert "which would wear out a" in message
    assert "raise memory to" in message
    assert "for 5 years of a" in str(runtime.stats())


def test_writes_through_a_mapping_count_against_the_limit(drive_path):
    """NumPy writes a swapped tensor in its file, and no transfer of the core's shows that."""

    def through_numpy(_):
        for tensor in tensors:
            tensor.numpy()[:] += 1

    def train():
        with open(swap_file(drive_path), "rb") as file:
            for _ in range(30):
                os.fsync(file.fileno())  # as the kernel would, in half a minute
                writes_of_steps(runtime, 1, through_numpy)

    with runtime_with_room(96, drive_path, write_limit=0) as runtime:
        tensors = [pattern(seed=seed) for seed in range(4)]
        swap_out(runtime, *tensors)
        before = runtime.stats().swap_written_bytes
        with pytest.raises(snugfit.BudgetError, match="write limit"):
            train()
    assert runtime.stats().swap_written_bytes > before + 64 * MIB


def test_a_rate_is_kept():
    bytes_per_second = 20 * MIB
    with runtime_with_room(ROOM_MIB, write_limit=f"{bytes_per_second}B/s") as runtime:
        weight = pattern(4).requires_grad_()

        def work(_):
            chain(weight).sum().backward()

        writes_of_steps(runtime, 3, work)
        started = time.monotonic()
        written_bytes = sum(writes_of_steps(runtime, 2, work))
        assert written_bytes <= bytes_per_second * (time.monotonic() - started)
    assert runtime.stats().recomputed_ops > 0


def test_batches_of_many_lengths_write_only_at_a_new_record():
    rng = random.Random(0)
    lengths = [rng.randrange(700_000, MIB) for _ in range(24)]
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime:
        written = writes_of_steps(
            runtime,
            24,
            lambda i: chain(torch.rand(lengths[i], requires_grad=True)).sum().backward(),
        )
    records = [index for index, length in enumerate(lengths) if length == max(lengths[: index + 1])]
    assert {index for index, size_bytes in enumerate(written) if size_bytes} <= set(records)


def test_state_that_rests_during_accumulation_is_not_written():
    with runtime_with_room(112, write_limit=0) as runtime:
        weight, state = pattern(4).requires_grad_(), [pattern(4) for _ in range(8)]

        def work(index):
            chain(weight).sum().backward()
            if index % 4 == 3:
                updating(state)(index)
                weight.grad = None

        assert sum(writes_of_steps(runtime, 24, work)[16:]) == 0


def test_a_small_step_in_between_does_not_cost_the_next_its_plan():
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime:
        weight = pattern(4).requires_grad_()

        def work(index):
            chain(weight, links=1 if index % 3 == 2 else 24).sum().backward()
            weight.grad = None

        assert sum(writes_of_steps(runtime, 8, work)[2:]) == 0


def test_steps_that_never_repeat_cannot_write_for_ever():
    rng = random.Random(0)
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime:
        state = [torch.zeros(MIB) for _ in range(24)]

        def work(_):
            for tensor in state:
                rng.choice((torch.sin_, torch.cos_))(tensor)

        with pytest.raises(snugfit.BudgetError, match="write limit"):
            writes_of_steps(runtime, 30, work)


def test_a_step_that_grows_by_a_few_bytes_is_still_held_to_the_limit():
    history = [torch.zeros(1)]

    def work(index):
        update(index)
        history[0] = torch.cat([history[0], torch.ones(1)])

    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime:
        update = updating([torch.zeros(MIB) for _ in range(30)])
        with pytest.raises(snugfit.BudgetError, match="write limit"):
            writes_of_steps(runtime, 4, work)


def test_the_time_between_steps_counts_toward_a_rate():
    with runtime_with_room(ROOM_MIB, write_limit="150MiB/s") as runtime:
        update = updating([torch.zeros(MIB) for _ in range(20)])
        for _ in range(4):
            time.sleep(0.7)
            [written_bytes] = writes_of_steps(runtime, 1, update)
    assert 0 < written_bytes < 0.7 * 150 * MIB


def test_snapshots_count_against_a_rate_and_not_against_zero(tmp_path):
    def allowed_after_saves(write_limit):
        with snugfit.Runtime(write_limit=write_limit) as runtime:
            for step in range(3):
                snugfit.Snapshots(tmp_path / str(write_limit)[0]).save(step, [pattern(1, step)])
                with runtime.step():
                    pass
            return runtime._manager.meter.allowed_bytes_per_second

    with pytest.warns(snugfit.SnugfitWarning, match="Snapshots alone write") as caught:
        assert allowed_after_saves("50MB/day") == 0
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert allowed_after_saves(0) == 0
        assert 0 < allowed_after_saves("9TB/s") < 9e12 - 1000


def test_training_does_not_follow_an_evaluation_with_the_same_operators():
    """The evaluations, of many sizes, must not use up the planning either."""

    def forward(length):
        value = weight[: length * MIB // 16]
        for _ in range(30):
            value = value.sin()
        return value.sum()

    def train(index):
        forward(lengths[index]).backward()
        weight.grad = None

    lengths = [16, 16, 16, 14, 12, 14, 12]
    with runtime_with_room(ROOM_MIB, write_limit=0) as runtime:
        weight, ballast = pattern(4).requires_grad_(), [pattern(16) for _ in range(4)]
        for length in (14, 12, 10, 8, 6):
            with runtime.step(), torch.no_grad():
                forward(length), [tensor.sum() for tensor in ballast]  # so it needs a plan
        assert writes_of_steps(runtime, len(lengths), train)[3:] == [0] * 4
