"""The budget holds, or it is said why not."""

import contextlib
import ctypes
import functools
import pickle
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import snugfit
from snugfit.system.limits import resident_bytes
from snugfit.torch_internals import interceptor
from snugfit.units import KIB, MIB
from support.budgets import (
    crowd_out,
    kernel_peak_bytes,
    pattern,
    runtime_with_room,
    swap_out,
    tight,
    warm_up,
)
from support.training import assert_same_as_plain, train


def test_the_longest_batch_comes_last():
    work = functools.partial(train, name="transformer", lengths=(8, 8, 8, 16, 24, 96))
    assert_same_as_plain(work, 256)


def test_ample_memory_writes_and_traces_nothing():
    with snugfit.Runtime() as runtime:
        with runtime.step():
            pattern().sin()
        assert "sin" in [event.name for event in runtime._manager.loop.recording.events]
        interceptor().handler = None, "it must not be called"
        with runtime.step():
            pattern().cos()
    assert (runtime.stats().swap_written_bytes, runtime.stats().plans) == (0, 0)


def test_tracing_resumes_in_the_step_where_memory_runs_short():
    with tight() as runtime:
        for count in (1, 1, 40):
            with runtime.step():
                tensors = [pattern(4, seed) for seed in range(count)]
                tensors[0].sum()
        assert runtime.stats().swap_read_bytes == 4 * MIB


def test_allocations_on_other_threads_and_with_the_gil_held():
    array = np.ones(MIB, np.float32)
    with tight(), ThreadPoolExecutor(3) as threads:
        tensors = list(threads.map(lambda value: torch.tensor(array) * value, range(60)))
        assert list(threads.map(lambda tensor: tensor.mean().item(), tensors)) == list(range(60))


def test_a_loader_thread_waits_for_an_operators_room():
    with tight() as runtime, ThreadPoolExecutor(1) as thread:
        tensor = pattern(52)
        loading = thread.submit(lambda: sum(torch.empty(48 * MIB // 4).nbytes for _ in range(10)))
        while not loading.done():
            with runtime.step():
                tensor.sin_()
        assert loading.result() == 480 * MIB


def test_a_step_on_another_thread():
    with tight() as runtime, ThreadPoolExecutor(1) as thread:
        tensor = pattern()
        swap_out(runtime, tensor)

        def step():
            with runtime.step():
                return torch.equal(tensor, pattern())

        assert thread.submit(step).result()
        assert runtime.stats().swap_read_bytes == tensor.nbytes


def test_a_workspace_that_bypasses_the_allocator():
    with tight(192) as runtime:
        kept = [pattern(seed=seed) for seed in range(24)]
        for _ in range(3):
            with runtime.step():
                for tensor in kept:
                    tensor.sum()
                assert pattern(24).topk(5).values.min() > 0.99  # 96 MiB of pairs


def test_the_users_own_memory_pushes_tensors_out():
    with tight(192):
        tensors = [pattern(seed=seed) for seed in range(14)]
        arrays = []
        for _ in range(60):
            arrays.append(np.ones(2 * MIB, np.uint8))
            time.sleep(0.01)
        assert torch.equal(tensors[0], pattern())


def test_many_small_tensors():
    with tight():
        tensors = [torch.full((10 * KIB,), float(value)) for value in range(4000)]
        assert all(tensor[-1] == value for value, tensor in enumerate(tensors))


def test_tensors_too_small_to_move_are_gated_too():
    with runtime_with_room(64) as runtime, pytest.raises(snugfit.BudgetError):
        [torch.ones(4 * KIB) for _ in range(10_000)]
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes


def test_hundreds_of_shapes():
    convolution = torch.nn.Conv2d(16, 16, 3)
    convolution(torch.ones(4, 16, 20, 20)).sum().backward()
    with tight(192) as runtime:
        kept = [pattern(seed=seed) for seed in range(24)]
        for width in range(20, 420):
            with runtime.step():
                convolution(torch.ones(4, 16, 20, width, requires_grad=True)).sum().backward()
                kept[width % 24].sum()
    assert runtime.stats().plans < 60


def test_a_model_larger_than_the_budget_made_before_entry_is_moved_out():
    warm_up()
    budget_bytes = resident_bytes() + 96 * MIB
    tensors = [pattern(seed=seed) for seed in range(25)]
    with pytest.warns(snugfit.SnugfitWarning, match="before the Runtime began"):  # noqa: PT031
        runtime = contextlib.ExitStack().enter_context(snugfit.Runtime(budget_bytes))
        assert resident_bytes() <= budget_bytes
    assert runtime.stats().overrun_bytes == kernel_peak_bytes() - budget_bytes > 0
    assert all(torch.equal(tensor, pattern(seed=seed)) for seed, tensor in enumerate(tensors))


def test_older_tensors_give_their_room_back():
    """mimalloc, which torch uses on aarch64, keeps freed memory. Here glibc is told to as well."""
    trim_threshold, max_mappings = -1, -4
    for option, value in ((max_mappings, 0), (trim_threshold, 2**30)):
        ctypes.CDLL(None).mallopt(option, value)
    tensors = [torch.ones(MIB) for _ in range(16)]
    with snugfit.Runtime():
        before = resident_bytes()
        del tensors
        assert before - resident_bytes() > 56 * MIB


def test_an_overrun_is_never_silent():
    with (
        pytest.warns(snugfit.SnugfitWarning, match="over the budget"),
        runtime_with_room(64) as runtime,
    ):
        np.ones(100 * MIB, np.uint8)
    assert runtime.stats().overrun_bytes > 30 * MIB
    assert "OVER by" in str(runtime.stats())


def test_an_operator_that_cannot_fit():
    def attempt():
        with runtime.step():
            return logits.cumsum(1)  # it has no tiling

    with tight() as runtime:
        kept, logits = pattern(), pattern(64).view(1024, -1)
        started = time.monotonic()
        with pytest.raises(snugfit.BudgetError, match=r"cumsum on 1024 x 16384 needs at") as caught:
            attempt()
        assert time.monotonic() - started < 5
        assert torch.equal(kept, pattern())
        assert logits[-1].sum() > 0
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.minimum_bytes > runtime.stats().budget_bytes
    assert f"{error.minimum_bytes // MIB} MiB" in str(error)
    with snugfit.Runtime(error.minimum_bytes + 8 * MIB) as runtime:  # more code is loaded now
        assert attempt().shape == logits.shape


def test_a_refusal_in_backward_or_on_any_thread_is_a_budget_error():
    errors = []

    def allocate():
        try:
            torch.empty(2**40)
        except snugfit.BudgetError as error:
            errors.append(pickle.loads(pickle.dumps(error)))

    with runtime_with_room(96):
        thread = threading.Thread(target=allocate)
        thread.start()
        thread.join()
        allocate()
        loss = torch.ones(1, requires_grad=True).expand(64 * MIB)[:1].sum()
        with pytest.raises(snugfit.BudgetError, match="slice_backward"):
            loss.backward()
    assert [error.minimum_bytes > 2**42 for error in errors] == [True, True]


def test_a_budget_below_the_imports():
    assert bytearray(b"x") * (64 * MIB)  # as an import takes memory and frees it
    peak_bytes = kernel_peak_bytes()
    with pytest.raises(snugfit.BudgetError, match="Before any training") as caught:
        snugfit.Runtime("20MiB").__enter__()
    assert caught.value.minimum_bytes > peak_bytes
    with snugfit.Runtime():
        assert pattern().sum() > 0


def test_the_daily_writes_are_said_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with tight() as runtime:
            for _ in range(6):
                with runtime.step():
                    crowd_out(runtime)
    assert sum("a day" in str(warning.message) for warning in caught) == 1


def test_misuse():
    runtime = snugfit.Runtime()
    with pytest.raises(snugfit.SnugfitError, match="only inside"), runtime.step():
        pass
    with runtime, runtime.step():
        with pytest.raises(snugfit.SnugfitError, match="nested"), runtime.step():
            pass
        with pytest.raises(snugfit.SnugfitError, match="one at a time"), snugfit.Runtime():
            pass
    assert runtime.stats().steps == 1
    assert "numpy" not in vars(torch.Tensor)
