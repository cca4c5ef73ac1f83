"""Saving and restoring under a budget, and in the background."""

import contextlib
import ctypes
import errno
import functools
import os
import threading
import time
from unittest import mock

import pytest
import torch

import snugfit
from snugfit import Snapshots, SnugfitWarning, StorageError
from snugfit.snapshots.writer import Writer
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import crowd_out, digest, kernel_peak_bytes, pattern, swap_out, tight, warm_up
from support.processes import in_child, run_script
from support.training import MODELS


def train(step, snapshots, steps, **saving):
    torch.manual_seed(0)
    model = MODELS["wide"][0]()
    optimizer = torch.optim.AdamW(model.parameters())
    state, digests = {"model": model, "optimizer": optimizer}, {}
    for number in range((snapshots.restore(state) or 0) + 1, steps + 1):
        with step():
            model(torch.randn(16, 1100)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        snapshots.save(number, state, **saving)
        digests[number] = digest(*model.parameters())
    snapshots.close()
    return digests


def test_a_state_larger_than_the_budget_allows(tmp_path):
    """195 MiB of state in 120 MiB of room, with transfers delayed at random."""

    def under_budget(steps, background):
        with tight(120, jitter_microseconds=300) as runtime:
            return train(runtime.step, Snapshots(tmp_path / "tight"), steps, background=background)

    def contents(name):
        def tensors(state):
            slots = state["optimizer"]["state"].values()
            return *state["model"].values(), *(t for own in slots for t in own.values())

        return [digest(*tensors(Snapshots(tmp_path / name).load(step))) for step in (1, 2, 3)]

    expected = in_child(train, contextlib.nullcontext, Snapshots(tmp_path / "plain"), 3)
    assert in_child(under_budget, 2, True) | in_child(under_budget, 3, False) == expected
    assert contents("tight") == contents("plain")


def test_saving_swapped_tensors_leaves_them_where_they_are(tmp_path):
    with tight() as runtime:
        tensors = [pattern(8, seed) for seed in range(20)]
        swap_out(runtime, *tensors)
        before = runtime.stats()
        Snapshots(tmp_path).save(0, tensors)
        assert runtime.stats().swap_written_bytes - before.swap_written_bytes < 8 * MIB
        loaded = Snapshots(tmp_path).load()
        assert all(torch.equal(tensor, pattern(8, seed)) for seed, tensor in enumerate(loaded))


def test_extra_memory_does_not_grow_with_the_state(tmp_path):
    warm_up()
    state = [pattern(64, seed) for seed in range(4)] + [pattern(64).view(4096, -1)[:, ::2]]
    before = resident_bytes()
    with Snapshots(tmp_path) as snapshots:
        for step in range(2):
            for tensor in state:
                tensor.mul_(1.001)
            snapshots.save(step, state)
        snapshots.restore(state)
    assert kernel_peak_bytes() - before < 64 * MIB


@contextlib.contextmanager
def saver_held_up():
    """The background thread reads nothing until the event is set."""
    go, add = threading.Event(), Writer.add

    def late_add(*args):
        if threading.current_thread().name == "snugfit-save":
            assert go.wait(100)
        add(*args)

    with mock.patch.object(Writer, "add", late_add):
        yield go
        go.set()


def poke(tensor, library):
    """Writes as native code does. `PyDLL` keeps the GIL meanwhile, which the saver needs."""
    size = ctypes.c_size_t(tensor.nbytes)
    library(None).memset(ctypes.c_void_p(torch._C.TensorBase.data_ptr(tensor)), 1, size)


WRITES = {
    "operator": lambda t: t.add_(1),
    "numpy": lambda t: t.numpy().fill(1),
    "native": functools.partial(poke, library=ctypes.CDLL),
    "system call": lambda t: open("/dev/zero", "rb", 0).readinto(t.numpy()),  # noqa: SIM115
    "resize": lambda t: t.resize_(2 * len(t)).zero_(),
    "free": lambda t: t.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("origin", ["pool", "swapped", "older", "file"])
def test_a_write_waits_for_the_background_save(tmp_path, origin):
    torch.save(pattern(), tmp_path / "weights")
    older = {name: pattern() for name in WRITES if origin == "older"}
    with tight(160) as runtime, Snapshots(tmp_path / "store") as snapshots:
        for name, write in WRITES.items():
            if origin == "file" and name in ("resize", "free"):
                continue
            mapped = origin == "file"
            tensor = torch.load(tmp_path / "weights", mmap=True) if mapped else older.get(name)
            tensor = pattern() if tensor is None else tensor
            assert torch.equal(tensor, pattern())
            if origin == "swapped":
                swap_out(runtime, tensor)
                tensor[:1].sum()  # that asked for its address, which an operator takes back
            with saver_held_up() as go:
                started = time.monotonic()
                snapshots.save(0, [tensor, small := torch.ones(5)], background=True)
                small.zero_()
                assert torch.equal(tensor, pattern())
                if origin == "pool":
                    crowd_out(runtime)  # it leaves while it is held
                threading.Timer(0.1, go.set).start()
                write(tensor)
                # After two seconds the saver counts as stalled, and a writer leaves it a copy.
                assert go.is_set() or time.monotonic() - started > 2, name
            assert digest(*snapshots.load()) == digest(pattern(), torch.ones(5)), name
        crowd_out(runtime)


def test_a_writer_with_the_gil_leaves_a_copy(tmp_path):
    with tight(96) as runtime, Snapshots(tmp_path) as snapshots:
        tensors = [pattern(8, seed) for seed in range(10)]
        with saver_held_up():
            snapshots.save(0, tensors, background=True)
            for tensor in tensors:
                poke(tensor, ctypes.PyDLL)
        assert all(torch.equal(t, pattern(8, seed)) for seed, t in enumerate(snapshots.load()))
        assert all(tensor.view(torch.uint8).eq(1).all() for tensor in tensors)
        assert runtime._manager.counters().live_bytes == 80 * MIB


def test_what_cannot_be_guarded_is_saved_first(tmp_path):
    with snugfit.Runtime(), Snapshots(tmp_path) as snapshots:
        state = [pattern(), pattern().share_memory_(), pattern()[::2], pattern().numpy(), pattern()]
        view = state[0].numpy()
        with saver_held_up():
            snapshots.save(0, state, background=True)
            assert not list(tmp_path.glob("*.snapshot"))
            started = time.monotonic()
            for array in (view, *state[1:4]):
                array[:] = 0
            assert time.monotonic() < started + 1.5  # none of them waited for the saver
        lent, shared, stepped, array, guarded = snapshots.load()
    assert digest(lent, shared, torch.from_numpy(array), guarded) == digest(*[pattern()] * 4)
    assert torch.equal(stepped, pattern()[::2])


def test_a_system_call_through_an_earlier_address(tmp_path):
    with snugfit.Runtime(), Snapshots(tmp_path) as snapshots, open("/dev/zero", "rb", 0) as zeros:
        tensor = pattern()
        memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
        with saver_held_up():
            snapshots.save(0, [tensor], background=True)
            assert zeros.readinto(memory) == tensor.nbytes
        assert digest(*snapshots.load()) == digest(pattern())


def test_a_background_save_never_takes_the_room_that_a_step_needs(tmp_path):
    with tight(100) as runtime, Snapshots(tmp_path) as snapshots, saver_held_up():
        state = [pattern(8, seed) for seed in range(10)]
        for step in range(2):
            with runtime.step():
                assert torch.ones(19 * MIB).max() == 1
            snapshots.save(step, state, background=True)
            assert list(tmp_path.glob(f"*-step-{step}.snapshot"))


def test_without_a_runtime_the_save_finishes_first(tmp_path):
    snapshots = Snapshots(tmp_path)
    snapshots.save(0, [pattern()], background=True)
    assert list(tmp_path.glob("*.snapshot"))


def test_a_fork_and_the_end_of_the_block_during_a_background_save(tmp_path):
    snapshots = Snapshots(tmp_path)
    with saver_held_up() as go, tight() as runtime:
        tensors = [pattern(8, seed) for seed in range(2)]
        swap_out(runtime, *tensors)
        tensors[0][:1].sum()
        tensors[1].add_(0)
        snapshots.save(0, tensors, background=True)
        assert in_child(lambda: [poke(tensor, ctypes.CDLL) for tensor in tensors])
        threading.Timer(0.3, go.set).start()
        tensors[0].zero_()
    tensors[1].zero_()
    assert digest(*snapshots.load()) == digest(pattern(8, 0), pattern(8, 1))


def full_drive():
    return mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left"))


@pytest.mark.parametrize("use", [Snapshots.wait, Snapshots.close, lambda s: s.save(2, [])])
def test_a_background_error_reaches_the_caller(tmp_path, use):
    def save_and_use():
        snapshots.save(1, [tensor.add_(1)], background=True)
        with pytest.raises(StorageError, match="No space left"):
            use(snapshots)

    with snugfit.Runtime(), Snapshots(tmp_path) as snapshots:
        snapshots.save(0, [tensor := pattern()])
        with full_drive(), pytest.warns(SnugfitWarning, match="step 1 failed"):
            save_and_use()
        assert snapshots.steps() == [0]


def test_a_script_that_ends_without_waiting(tmp_path):
    ended = run_script(f"""
        import snugfit, torch
        snugfit.Runtime().__enter__()
        snugfit.Snapshots({str(tmp_path)!r}).save(7, [torch.randn(2**24)], background=True)
    """)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert Snapshots(tmp_path).steps() == [7]
