"""Every kind of tensor and view survives a trip to the drive."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from snugfit.units import MIB
from support.budgets import (
    digest,
    is_swapped,
    mapping_of,
    pattern,
    runtime_with_room,
    swap_out,
    tight,
)

VIEWS = {
    "stride-0": lambda t: t[-1000:].expand(50, 1000),
    "stepped": lambda t: t[::7],
    "offset": lambda t: t[1_000_001:],
    "transposed": lambda t: t.view(2048, -1).t(),
    "overlapping": lambda t: t.unfold(0, 1000, 900),
    "other type": lambda t: t.view(torch.int16)[3:],
    "conjugate": lambda t: t.view(torch.complex64).conj(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(view):
    with tight(jitter_microseconds=200) as runtime:
        seen = VIEWS[view](pattern())
        swap_out(runtime, seen)
        assert torch.equal(seen, VIEWS[view](pattern()))


def test_views_of_one_storage_move_once():
    with tight() as runtime:
        base = pattern()
        views = [base[:], base.view(2, -1), base[::2]]
        swap_out(runtime, base)
        before = runtime.stats().swap_read_bytes
        for view in views:
            view.sum()
        assert runtime.stats().swap_read_bytes - before == base.nbytes


def test_a_slice_brings_in_only_its_own_part():
    with tight() as runtime:
        base = pattern(32)
        swap_out(runtime, base)
        base[:1000].sum()
        assert runtime.stats().swap_read_bytes == 2 * MIB
        assert is_swapped(base)


def test_tied_weights_stay_tied_and_versions_stay_put():
    first, second = nn.Linear(1500, 1500), nn.Linear(1500, 1500)
    second.weight.data = first.weight.data
    address, version = first.weight.data_ptr(), first.weight._version
    with tight() as runtime:
        swap_out(runtime, first.weight)
        first.weight.data.fill_(3)
        swap_out(runtime, first.weight)
        assert (second.weight == 3).all()
    assert (second.weight.data_ptr(), first.weight._version) == (address, version)


def test_an_unchanged_tensor_is_not_written_again():
    with tight() as runtime:
        tensors = [pattern(seed=seed) for seed in range(20)]
        for _ in range(2):
            before = runtime.stats()
            for tensor in tensors:
                tensor.sum()
        assert runtime.stats().swap_written_bytes == before.swap_written_bytes
        assert runtime.stats().swap_read_bytes > before.swap_read_bytes


def test_a_write_that_the_schema_does_not_mark():
    def update(mean, variance):
        torch.native_batch_norm(pattern(2).view(2, -1), None, None, mean, variance, True, 0.1, 1e-5)

    with tight() as runtime:
        statistics, expected = [pattern(1), pattern(1)], [pattern(1), pattern(1)]
        update(*expected)
        swap_out(runtime, *statistics)
        update(*statistics)  # they come back clean, and change
        swap_out(runtime, *statistics)
        assert digest(*statistics) == digest(*expected) != digest(pattern(1), pattern(1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("made_before", [True, False])
def test_replacing_a_storage(made_before):
    def make():
        return [pattern(4) for _ in range(6)]

    tensors = make() if made_before else None
    with tight() as runtime:
        grown, pointed, assigned, emptied, shared, result = tensors = tensors or make()
        swap_out(runtime, *tensors)
        with ThreadPoolExecutor(1) as thread:  # whose operators are not traced
            thread.submit(grown.resize_, 2 * MIB).result()[MIB:] = 1
        pointed.set_(pattern(4, seed=1))
        assigned.data = pattern(4, seed=2)
        emptied.untyped_storage().resize_(0)
        shared.share_memory_()
        torch.add(pattern(), 0, out=result.resize_(0))
        reused = [np.full(MIB, 7, np.float32) for _ in range(4)]  # where the old memory was
        swap_out(runtime, grown)
        assert torch.equal(grown, torch.cat([pattern(4), torch.ones(MIB)]))
        assert digest(pointed, assigned) == digest(pattern(4, seed=1), pattern(4, seed=2))
        assert digest(shared, result) == digest(pattern(4), pattern())
        del tensors, grown, pointed, assigned, emptied, shared, result
        assert all((array == 7).all() for array in reused)


class Tagged(torch.Tensor):
    pass


def two_tensor(dense):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(dense, dense + 1)


# How to make each from a dense matrix, and how to compute with it.
KINDS = {
    "sparse": (lambda t: (t * (t > 0.8)).to_sparse(), lambda t: t @ torch.ones(1024, 2)),
    "compressed": (lambda t: (t * (t > 0.8)).to_sparse_csr(), lambda t: t @ torch.ones(1024, 2)),
    "quantised": (lambda t: torch.quantize_per_tensor(t, 0.01, 0, torch.qint8), torch.dequantize),
    "onednn": (lambda t: t.to_mkldnn(), lambda t: (t + t).to_dense()),
    "nested": (
        lambda t: torch.nested.nested_tensor([t, t[:9]]),
        lambda t: (t * 2).to_padded_tensor(0),
    ),
    "meta": (lambda t: t.to("meta"), lambda t: torch.tensor((t @ t).shape)),
    "empty": (lambda t: t[:0].clone(), lambda t: t.sum(0)),
    "subclass": (
        lambda t: t.as_subclass(Tagged),
        lambda t: torch.tensor(type(t + 1) is Tagged) + t,
    ),
    "wrapper subclass": (two_tensor, lambda t: (t * 2).b),
    "bfloat16": (lambda t: t.bfloat16(), lambda t: t * t),
}


@pytest.mark.parametrize("kind", KINDS)
def test_unusual_tensors(kind):
    warnings.simplefilter("ignore")
    make, use = KINDS[kind]
    expected = digest(use(make(pattern(4).view(1024, -1))))
    with tight() as runtime, runtime.step():
        dense = pattern(4).view(1024, -1)
        tensor = make(dense)
        swap_out(runtime, dense)
        assert digest(use(tensor)) == expected


def test_inference_mode():
    with tight() as runtime, runtime.step(), torch.inference_mode():
        tensor = pattern()
        swap_out(runtime, tensor)
        assert torch.equal(
            tensor.view(2048, -1).t().reshape(-1), pattern().view(2048, -1).t().flatten()
        )


def test_memory_that_must_not_be_remapped(tmp_path, monkeypatch):
    path = tmp_path / "shared"
    pinned = pattern(4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)  # a stand-in for a driver
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda t: t.data_ptr() == pinned.data_ptr())
    tensors = [
        pinned,
        pattern(4).share_memory_(),
        torch.from_file(str(path), shared=True, size=MIB),
        torch.from_numpy(np.memmap(tmp_path / "numpy", np.float32, "w+", shape=MIB)),
    ]
    backing = [mapping_of(tensor).split()[3:] for tensor in tensors]
    with tight() as runtime:
        ordinary = pattern(4)
        for value in range(2):
            for tensor in tensors:
                tensor.fill_(value)
            swap_out(runtime, ordinary)
        assert [mapping_of(tensor).split()[3:] for tensor in tensors] == backing
        assert all(
            (np.fromfile(file, np.float32) == 1).all() for file in (path, tmp_path / "numpy")
        )


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_memory_that_cuda_has_pinned():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pinned = pattern().pin_memory()
    assert pinned.cuda().sum() > 0
    with tight() as runtime:
        ordinary = pattern()
        pinned.add_(1)
        swap_out(runtime, ordinary)
        assert pinned.is_pinned()
        assert torch.equal(pinned.cuda().cpu(), ordinary.cuda().cpu() + 1)


def test_an_array_outlives_the_tensor_that_borrowed_it():
    array = pattern(24).numpy().copy()
    with tight(64) as runtime:
        tensor = torch.from_numpy(array)
        tensor.add_(1)
        larger_than_the_room = torch.ones(16 * MIB)
        assert is_swapped(tensor)
        del larger_than_the_room, tensor
        assert runtime.stats().swap_read_bytes > 0
    assert np.array_equal(array, (pattern(24) + 1).numpy())


def test_tensors_stay_valid_after_the_block_and_in_the_next():
    with tight() as runtime:
        tensor = pattern()
        swap_out(runtime, tensor)
    tensor[::2] += 1
    expected = pattern()
    expected[::2] += 1
    with runtime_with_room(96) as runtime:
        swap_out(runtime, tensor, expected)
        assert torch.equal(tensor, expected)
    assert torch.equal(tensor, expected)


def test_a_storage_that_is_replaced_between_two_runtimes():
    tensor = torch.from_numpy(np.ones(10 * MIB, np.float32))
    with runtime_with_room(96):
        tensor.add_(1)
    tensor.share_memory_()
    with runtime_with_room(96) as runtime:
        assert runtime._manager.counters().live_bytes < MIB
        assert all(
            torch.full((size * MIB,), 2.0).equal(tensor[: size * MIB]) for size in range(1, 10)
        )


def test_a_storage_that_another_thread_shares_while_operators_use_it():
    tensors = [pattern(seed=seed) for seed in range(3)]
    expected = [tensor.sum() for tensor in tensors]
    with tight(jitter_microseconds=5000) as runtime, ThreadPoolExecutor(1) as thread:
        swap_out(runtime, *tensors)
        for tensor, total in zip(tensors, expected, strict=True):
            sharing = thread.submit(tensor.share_memory_)
            time.sleep(0.002)
            assert tensor.sum() == total
            assert sharing.result().sum() == total
