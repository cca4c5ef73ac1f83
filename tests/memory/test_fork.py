"""Forked children, such as loader workers."""

import os
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import snugfit
from support.budgets import crowd_out, mapping_of, pattern, swap_out, tight
from support.processes import in_child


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
    assert runtime.stats().worker_bytes > 0
    assert "in worker processes" in str(runtime.stats())


def test_forking_every_epoch_does_not_fill_the_drive():
    with tight() as runtime:
        kept = []
        for epoch in range(6):
            kept.append(pattern(1, epoch))
            working = [pattern() for _ in range(12)]
            swap_out(runtime, *kept)
            in_child(int)
            del working
        files = {mapping_of(tensor).split()[4] for tensor in kept}
        assert len(files) <= 2
        assert all(torch.equal(tensor, pattern(1, epoch)) for epoch, tensor in enumerate(kept))


def test_a_child_forked_inside_a_step_records_nothing():
    def child_work():
        torch.ones(3).sin()
        return len(runtime._manager.loop._recorder.events)

    with snugfit.Runtime() as runtime, runtime.step():
        assert in_child(child_work) == 0
