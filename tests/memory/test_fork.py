"""Forked children, such as loader workers."""

import os
import threading
import time

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import snugfit
from snugfit.memory.cpu.core import load_core
from snugfit.torch_internals import storage_address
from snugfit.units import MIB
from support.budgets import (
    crowd_out,
    kernel_written_bytes,
    pattern,
    runtime_with_room,
    swap_file,
    swap_out,
    tight,
)
from support.processes import in_child, start_child


def test_parent_and_child_do_not_see_each_other():
    reader, writer = os.pipe()
    with tight(jitter_microseconds=200) as runtime:
        swapped, freed, clean = tensors = [pattern(4, seed) for seed in range(3)]
        expected = [tensor.numpy().copy() for tensor in tensors]
        swap_out(runtime, *tensors)
        clean.sum()
        if (child := os.fork()) == 0:
            os.read(reader, 1)
            intact = all(map(np.array_equal, map(torch.Tensor.numpy, tensors), expected))
            for tensor in tensors:
                tensor.numpy()[:] = -1
            os._exit(0 if intact else 1)

        del tensors, freed  # its slots could now be reused
        swapped.numpy()[:] += 1
        clean.add_(1)
        swap_out(runtime, swapped, clean)
        os.write(writer, b"!")
        assert os.waitpid(child, 0)[1] == 0
        assert torch.equal(swapped, pattern(4, 0) + 1)
        assert torch.equal(clean, pattern(4, 2) + 1)


def test_forking_in_the_middle_of_transfers():
    def child_work():
        torch.set_num_threads(1)
        return torch.equal(tensor + torch.zeros_like(tensor), pattern())

    def churn():
        while not done.is_set():
            len([torch.empty(2**20) for _ in range(30)])

    done = threading.Event()
    with tight(jitter_microseconds=500):
        tensor = pattern()
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            assert all(in_child(child_work) for _ in range(10))
        finally:
            done.set()
            thread.join()


def test_a_child_can_have_a_runtime_of_its_own():
    def child_work():
        torch.set_num_threads(1)
        with tight(160) as own:
            tensor.add_(1)
            swap_out(own, tensor)
            return torch.equal(tensor, pattern() + 1)

    with tight() as runtime:
        tensor = pattern()
        swap_out(runtime, tensor)
        assert in_child(child_work)
        assert torch.equal(tensor, pattern())


def test_frames_shared_with_a_child_are_not_reused():
    with tight() as runtime:
        crowd_out(runtime)
        tensor = pattern()
        address = tensor.data_ptr()
        in_child(int)
        del tensor
        assert runtime._manager.counters().live_bytes < 2**22
        with (
            open("/proc/self/mem", "rb", buffering=0) as memory,
            pytest.raises(OSError, match="Input/output"),
        ):
            os.pread(memory.fileno(), 1, address)


def test_loader_workers_read_swapped_data_and_are_reported():
    with tight() as runtime:
        data = pattern(16).view(64, -1)
        for _ in range(2):
            swap_out(runtime, data)
            for index, (batch,) in enumerate(DataLoader(TensorDataset(data), 8, num_workers=2)):
                with runtime.step():
                    assert torch.equal(batch, data[8 * index : 8 * index + 8])
                time.sleep(0.03)
    assert runtime.stats().worker_bytes > 0
    assert "in worker processes" in str(runtime.stats())


def test_a_fork_writes_nothing():
    """The tensors do not fit together, so each reading of them moves them all."""
    with tight() as runtime:
        tensors = [pattern(seed=seed) for seed in range(16)]
        sums = [[tensor.sum() for tensor in tensors] for _ in range(3)][-1]
        before, read_bytes = kernel_written_bytes(), runtime.stats().swap_read_bytes
        for _ in range(3):
            in_child(int)
            assert [tensor.sum() for tensor in tensors] == sums
        assert kernel_written_bytes() - before < MIB
        assert runtime.stats().swap_read_bytes > read_bytes + 128 * MIB


def test_forking_every_epoch_does_not_fill_the_drive(drive_path):
    with tight(swap_dir=drive_path) as runtime:
        kept, sizes = [], []
        for epoch in range(6):
            kept.append(pattern(1, epoch))
            working = [pattern() for _ in range(12)]
            swap_out(runtime, *kept)
            in_child(int)
            del working
            sizes.append(swap_file(drive_path).stat().st_size)
        assert sizes[-1] < 1.5 * sizes[0]
        assert all(torch.equal(tensor, pattern(1, epoch)) for epoch, tensor in enumerate(kept))


def test_a_grandchild_keeps_its_bytes_after_closing_its_descriptors():
    """As a daemon does."""
    (go, say_go), (verdict, say_verdict) = os.pipe(), os.pipe()

    def daemon(tensor):
        if os.fork() == 0:
            os.dup2(go, 0), os.dup2(say_verdict, 1), os.closerange(3, 1000)
            os.read(0, 1)
            os.write(1, b"%d" % np.array_equal(tensor.numpy(), expected))
            os._exit(0)

    with tight() as runtime:
        expected = (tensor := pattern(4)).numpy().copy()
        swap_out(runtime, tensor)
        in_child(daemon, tensor)
        del tensor
        others = [pattern(4, seed) for seed in range(1, 20)]
        swap_out(runtime, *others)
    os.write(say_go, b"!")
    assert os.read(verdict, 1) == b"1"


ACTIONS = st.sampled_from(["fork", "reap", "read", "add", "poke", "evict", "evict", "renew"])


def test_any_order_of_forks_writes_and_moves():
    def start_checker():
        go, say_go = os.pipe()

        def check():
            os.read(go, 1)
            return all(map(np.array_equal, map(torch.Tensor.numpy, tensors), arrays))

        wait = start_child(check)
        os.close(go)
        return lambda: os.write(say_go, b"!") and not os.close(say_go) and wait()

    @settings(max_examples=25)
    @given(st.lists(st.tuples(ACTIONS, st.integers(0, 2)), min_size=20, max_size=40))
    def run(actions):
        checkers = []
        for action, index in actions:
            if action == "fork" and len(checkers) < 2:
                checkers.append(start_checker())
            elif action == "reap" and checkers:
                assert checkers.pop(index % len(checkers))()
            elif action == "read":
                assert torch.equal(tensors[index], torch.from_numpy(arrays[index]))
            elif action == "add":
                tensors[index].add_(1)
                arrays[index] += 1
            elif action == "poke":  # by page faults, wherever it is
                tensors[index].numpy()[::100_000] = arrays[index][::100_000] = len(actions)
            elif action == "evict":
                storage = tensors[index].untyped_storage()
                core.split(core.block_at(storage_address(storage), storage.nbytes()), 0, 1)
                core.minimize_fixed_bytes()
            elif action == "renew":
                tensors[index] = tensors[index].clone()
        assert all([checker() for checker in checkers])  # noqa: C419
        assert all(map(np.array_equal, map(torch.Tensor.numpy, tensors), arrays))

    with runtime_with_room(400, jitter_microseconds=200) as runtime:
        core, tensors = load_core(), [pattern(3, seed) for seed in range(3)]
        arrays = [tensor.numpy().copy() for tensor in tensors]
        run()
    assert runtime.stats().swap_read_bytes > 0


def test_a_child_forked_inside_a_step_records_nothing():
    def child_work():
        torch.ones(3).sin()
        return len(runtime._manager.loop._recorder.events)

    with snugfit.Runtime() as runtime, runtime.step():
        assert in_child(child_work) == 0
