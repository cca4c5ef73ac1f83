"""Everything that a state may hold comes back exactly, and all else is refused by its key."""

import enum
import tempfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

from snugfit import SnapshotError, Snapshots
from support.states import bits, file_of

DTYPES = [
    getattr(torch, name)
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("complex128", "complex64", "int64", "int32", "int16", "int8", "bool"),
        *("uint64", "uint32", "uint16", "uint8"),
    )
]


def random_bits(shape, dtype, seed):
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize + 16)
    items = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    items = (items & 1 if dtype == torch.bool else items).view(dtype)
    return items[: int(np.prod(shape))].view(shape)


LAYOUTS = [
    lambda t: t,
    lambda t: t.permute(*reversed(range(t.ndim))) if t.ndim else t,
    lambda t: t.movedim(0, -1) if t.ndim else t,
    lambda t: t[..., 1::2] if t.ndim else t,
    lambda t: t.expand(2, *t.shape),
    lambda t: t.conj(),
]

tensors = st.builds(
    lambda shape, dtype, seed, layout: layout(random_bits(shape, dtype, seed)),
    st.lists(st.integers(0, 6), max_size=4),
    st.sampled_from(DTYPES),
    st.integers(0, 9),
    st.sampled_from(LAYOUTS),
)
shapes = st_numpy.array_shapes(min_dims=0, min_side=0, max_side=4)
dtypes = st_numpy.scalar_dtypes() | st_numpy.unicode_string_dtypes()
arrays = st_numpy.arrays(dtypes, shapes).flatmap(lambda a: st.sampled_from([a, a.T]))
text = st.text(st.characters(exclude_categories=()))
keys = st.none() | st.integers() | text | st.binary() | st.tuples(st.integers(), text)
constants = (
    *(np.float32(-0.0), np.int64(3), np.str_("a"), torch.Size([2, 3]), torch.bfloat16),
    *(torch.device("cpu"), Path("a/b"), range(1, 9, 2), b"\1" * 5000, "\ud83d\ude00", 7**3000),
    Counter({3: 2}),
)
values = st.recursive(
    st.one_of(
        *(tensors, arrays, keys, st.booleans(), st.floats(), st.complex_numbers()),
        *(st.sampled_from(constants), st.sets(keys), st.frozensets(keys)),
    ),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.lists(values, min_size=1, max_size=3))
def test_any_states_come_back_from_one_store(states):
    with tempfile.TemporaryDirectory() as folder, Snapshots(folder) as snapshots:
        for step, state in enumerate(states):
            snapshots.save(step, {"value": state})
        for step, state in enumerate(states):
            assert bits(snapshots.load(step)["value"]) == bits(state)
            assert snapshots.restore(target := {"value": None}, step) == step
            assert bits(target["value"]) == bits(state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.bfloat16, torch.bool])
def test_chunks_that_cut_through_rows_in_any_layout(tmp_path, dtype):
    shape = (3, 701, 1201 // dtype.itemsize | 1)
    saved = [layout(random_bits(shape, dtype, seed)) for seed, layout in enumerate(LAYOUTS)]
    snapshots = Snapshots(tmp_path)
    snapshots.save(0, saved)
    assert bits(snapshots.load()) == bits(saved)
    targets = [torch.zeros(*t.shape, 2, dtype=dtype)[..., 1] for t in saved]
    snapshots.restore(restored := list(targets))
    assert all(a is b for a, b in zip(restored, targets, strict=True))
    assert bits(targets) == bits(saved)


def test_large_numpy_arrays_in_place(tmp_path):
    words = np.array([f"w{index}" for index in range(120_000)])  # items do not divide a chunk
    saved = {"words": words, "stepped": np.arange(600_000.0).reshape(600, -1)[:, ::2]}
    Snapshots(tmp_path).save(0, saved)
    targets = {"words": np.zeros_like(words), "stepped": np.zeros((500, 600)).T}
    Snapshots(tmp_path).restore(dict(targets))
    assert bits(targets) == bits(saved)


def test_layouts_ties_and_sparse_tensors_survive(tmp_path):
    weight = torch.randn(8, 3, 5, 5).to(memory_format=torch.channels_last)
    sparse = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2, 3], (4,), check_invariants=True)
    Snapshots(tmp_path).save(0, {"a": weight, "b": weight.detach(), "sparse": sparse})
    loaded = Snapshots(tmp_path).load()
    assert loaded["a"] is loaded["b"]
    assert loaded["a"].stride() == weight.stride()
    assert bits(loaded["sparse"]) == bits(sparse)


def test_unchanged_and_tied_tensors_cost_no_data(tmp_path):
    noise = random_bits([2**22], torch.float32, 0)
    snapshots = Snapshots(tmp_path, keep=None)
    for step in range(40):
        snapshots.save(step, {"a": noise, "tied": noise, "equal": noise.clone(), "step": step})
    assert file_of(tmp_path, 0).stat().st_size < 1.02 * noise.nbytes
    assert max(file_of(tmp_path, step).stat().st_size for step in range(1, 40)) < 2000 + 4200


def nested(depth):
    return [nested(depth - 1)] if depth else []


def looped():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (object, "is a object"),
        (lambda: print, "is a builtin_function"),
        (lambda: enum.IntEnum("Kind", "a").a, "is a Kind"),
        (lambda: torch.nn.Linear, "is a type"),
        (lambda: np.array([None]), "of the type object"),
        (lambda: np.ones(2, np.longdouble), "long double"),
        (lambda: np.clongdouble(1), "long double"),
        (lambda: np.ma.array([1]), "MaskedArray"),
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.nn.LazyLinear(2), "lazy module"),
        (lambda: {torch.ones(1): 1}, "Tensor as a key"),
        (lambda: {torch.nn.ReLU()}, "set's member"),
        (lambda: nested(70), "nested more than 64 deep"),
        (looped, "contains itself"),
    ],
)
def test_what_cannot_be_stored_is_named_before_anything_is_written(tmp_path, make, cause):
    with pytest.raises(SnapshotError, match=cause) as error:
        Snapshots(tmp_path / "new").save(0, {"w": torch.ones(3), "extra": [0, make()]})
    assert str(error.value).startswith("state['extra'][1]")
    assert not (tmp_path / "new").exists()


def test_the_deepest_state_that_is_saved_also_loads(tmp_path):
    Snapshots(tmp_path).save(0, nested(64))
    assert Snapshots(tmp_path).load() == nested(64)


@pytest.mark.parametrize("step", [-1, 1.5, "3", True, None, 2**63])
def test_bad_steps(tmp_path, step):
    with pytest.raises(SnapshotError, match="step must be a whole number"):
        Snapshots(tmp_path).save(step, {})


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": "3"}, {"moments": "fp8"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Snapshots(tmp_path, **options)
