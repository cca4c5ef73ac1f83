"""Accesses that bypass the dispatcher read and write the right bytes, at any time."""

import copy
import ctypes
import faulthandler
import io
import os
import pickle
import resource
import signal
import sys
import tempfile
import threading

import numpy as np
import pytest
import safetensors.torch
import torch

from snugfit.memory.cpu.core import load_core
from snugfit.units import MIB
from support.budgets import crowd_out, digest, is_swapped, pattern, swap_out, tight
from support.processes import in_child


def by_address(tensor):
    """A view that snugfit cannot know about, like a C extension's."""
    return by_data_ptr(tensor, torch._C.TensorBase.data_ptr)


def by_data_ptr(tensor, address=lambda tensor: tensor.data_ptr()):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address(tensor)))


def saved_and_loaded(tensor, **options):
    buffer = io.BytesIO()
    torch.save(tensor, buffer, **options)
    buffer.seek(0)
    return torch.load(buffer)


READERS = {
    "numpy": lambda t: t.numpy().tobytes(),
    "asarray": lambda t: np.asarray(t).tobytes(),
    "tolist": lambda t: t[::100].tolist(),
    "data_ptr": lambda t: by_address(t).tobytes(),
    "dlpack": lambda t: np.from_dlpack(t).tobytes(),
    "printing": repr,
    "deepcopy": lambda t: digest(copy.deepcopy(t)),
    "pickle": lambda t: digest(pickle.loads(pickle.dumps(t))),
    "torch.save": lambda t: digest(saved_and_loaded(t)),
    "legacy torch.save": lambda t: digest(
        saved_and_loaded(t, _use_new_zipfile_serialization=False)
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_reading_a_swapped_tensor(reader):
    expected = READERS[reader](pattern(3))
    with tight(jitter_microseconds=200) as runtime:
        tensor = pattern(3)
        swap_out(runtime, tensor)
        assert READERS[reader](tensor) == expected


@pytest.mark.parametrize("view", [by_address, torch.Tensor.numpy])
@pytest.mark.parametrize("brought_back", [False, True])
def test_a_write_that_no_version_counter_sees(view, brought_back):
    with tight() as runtime:
        tensor = pattern()
        swap_out(runtime, tensor)
        if brought_back:
            tensor.sum()
        view(tensor)[::1000] = -1
        swap_out(runtime, tensor)
        expected = pattern()
        expected[::1000] = -1
        assert torch.equal(tensor, expected)


@pytest.mark.parametrize("view", [lambda t: t.numpy(), np.asarray, np.from_dlpack, by_data_ptr])
@pytest.mark.parametrize("brought_back", [False, True])
def test_system_calls_on_a_view(tmp_path, view, brought_back):
    pattern(seed=1).numpy().tofile(tmp_path / "in")
    with tight() as runtime:
        tensor = pattern()
        swap_out(runtime, tensor)
        if brought_back:
            tensor.sum()
        array = view(tensor)
        array.tofile(tmp_path / "out")
        with open(tmp_path / "in", "rb", buffering=0) as file:
            assert file.readinto(array) == tensor.nbytes
        crowd_out(runtime)
        assert torch.equal(tensor, pattern(seed=1))
    assert np.array_equal(np.fromfile(tmp_path / "out", np.float32), pattern().numpy())


def test_a_save_in_the_background_while_the_tensor_is_evicted(tmp_path):
    def evict_whatever_there_is():
        while not done.is_set():
            core.split(block, 0, 1)

    core, done = load_core(), threading.Event()
    with tight():
        tensor = pattern()
        block = core.export_block(tensor.data_ptr(), 1)
        core.end_export(block, None)
        with open(tmp_path / "out", "wb", buffering=0) as file:
            for _ in range(60):
                tensor.mul_(1)
                array = by_data_ptr(tensor)
                done.clear()
                (thread := threading.Thread(target=evict_whatever_there_is)).start()
                try:
                    while not is_swapped(tensor):
                        assert os.pwrite(file.fileno(), array, 0) == tensor.nbytes
                finally:
                    done.set()
                    thread.join()


def test_lent_tensors_move_as_a_last_resort():
    with tight() as runtime:
        arrays = [pattern(seed=seed).numpy() for seed in range(20)]
        for seed, array in enumerate(arrays):
            assert torch.equal(torch.from_numpy(array), pattern(seed=seed))
        assert runtime.stats().swap_read_bytes > 0


@pytest.mark.parametrize("late_handler", [False, True])
def test_another_thread_writes_and_reads_during_transfers(late_handler):
    rounds, wrong, done = 0, [], threading.Event()

    def count_up(array):
        nonlocal rounds
        while not done.is_set():
            if (array != rounds).any():
                wrong.append(rounds)
            array += 1
            rounds += 1

    with tight(jitter_microseconds=1000) as runtime:
        tensor = torch.zeros(2 * MIB)
        swap_out(runtime, tensor)
        if late_handler:
            faulthandler.disable()
            faulthandler.enable(sys.__stderr__)
        tensor.sum()
        thread = threading.Thread(target=count_up, args=(by_address(tensor)[::257],))
        thread.start()
        try:
            for _ in range(15):
                swap_out(runtime, tensor)
                tensor.sum()
                assert not is_swapped(tensor)
        finally:
            done.set()
            thread.join()
        assert rounds > 100
        assert wrong == []
        assert (tensor[::257] == rounds).all()


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_saving_and_loading_more_than_the_budget(tmp_path, save):
    path = tmp_path / "state"
    with tight(128):
        save({str(seed): pattern(seed=seed) for seed in range(50)}, path)
        state = torch.load(path) if save is torch.save else safetensors.torch.load_file(path)
        assert len(state) == 50
        assert all(torch.equal(tensor, pattern(seed=int(seed))) for seed, tensor in state.items())


@pytest.mark.parametrize("enabled", ["before", "after", "never"])
@pytest.mark.parametrize(
    "crash",
    [
        "ctypes.string_at(8)",
        "ctypes.memset(ctypes.cast(ctypes.pythonapi.Py_Main, ctypes.c_void_p), 0, 1)",
        "os.kill(os.getpid(), signal.SIGSEGV)",
    ],
    ids=["unmapped", "read-only", "sent"],
)
def test_real_crashes_are_passed_on(enabled, crash):
    def crash_inside(log):
        faulthandler.disable()
        if enabled == "before":
            faulthandler.enable(log)
        with tight() as runtime:
            crowd_out(runtime)
            if enabled == "after":
                faulthandler.enable(log)
                crowd_out(runtime)
            eval(crash, {"ctypes": ctypes, "os": os, "signal": signal})

    with tempfile.TemporaryFile("w+") as log:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with pytest.raises(pytest.fail.Exception, match=f"status -{signal.SIGSEGV.value}"):
            in_child(crash_inside, log)
        log.seek(0)
        assert log.read().count("Segmentation fault") == (enabled != "never")
