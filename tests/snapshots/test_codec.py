"""The codec on every kind of bit pattern, and what it makes of the changes that training brings."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.snapshots import codec
from snugfit.snapshots.casts import cast
from support import specified_decoder

WORDS = [(1, 0), (2, 0), (4, 0), (8, 0), (2, 7), (2, 10), (4, 23), (8, 52)]


def round_trip(new, old, word):
    """Returns the stored bytes, and whether they need `old`."""
    new, old = (None if x is None else x.view(np.uint8) for x in (new, old))
    scratch = codec.new_buffer(codec.scratch_bytes(len(new)))
    out = codec.new_buffer(len(new) + codec.SPARE_BYTES)
    stored, is_delta = codec.encode(new, old, word, scratch, out)
    decoded = old.copy() if is_delta else np.full_like(new, 0xAA)
    assert codec.decode(stored, decoded, over_reference=is_delta)
    assert np.array_equal(decoded, new)
    assert len(stored) <= len(new) + 1
    return stored.tobytes(), is_delta


@st.composite
def chunks(draw, counts):
    """Old and new words, each a patchwork of noise, few values, small steps and edge cases."""
    word, count = draw(st.sampled_from(WORDS)), draw(counts)
    rng, kind, width = np.random.default_rng(draw(st.integers(0, 999))), f"u{word[0]}", 8 * word[0]

    def noise():
        return np.frombuffer(rng.bytes(count * word[0]), kind).copy()

    def small():
        return noise() >> draw(st.integers(1, width - 1))

    top = 1 << (width - 1)
    edges = np.array([0, 1, top, top - 1, top + 1, 2 * top - 1, top // 2, top // 2 - 1], kind)
    sources = {
        "noise": lambda old: noise(),
        "small": lambda old: small(),
        "edges": lambda old: rng.choice(edges, count),
        "edge steps": lambda old: old + rng.choice(edges, count),
        "cast": lambda old: small() << draw(st.integers(0, width - 1)),
        "same": lambda old: old,
        "steps": lambda old: old + small() - small(),
        "decay": lambda old: old - (old >> max(word[1] - 8, 0) & 255) * 7,
    }

    def patchwork(old):
        new = old.copy()
        for index, name in enumerate(draw(st.lists(st.sampled_from([*sources]), max_size=3))):
            start = draw(st.integers(0, count)) if index else 0
            new[start:] = sources[name](old)[start:]
        return new

    old = patchwork(np.zeros(count, kind))
    return patchwork(old), old if draw(st.integers(0, 4)) else None, word


@settings(max_examples=600)
@given(chunks(st.integers(1, 300) | st.integers(1, 70_000)))
def test_any_bits_come_back(chunk):
    round_trip(*chunk)


@settings(max_examples=100)
@given(chunks(st.integers(1, 600) | st.just(5000) | st.just(17_000)))
def test_the_specification_decodes_what_is_stored(chunk):
    new, old, _ = chunk
    stored, is_delta = round_trip(*chunk)
    reference = old.tobytes() if is_delta else bytes(new.nbytes)
    assert specified_decoder.decode(stored, reference) == new.tobytes()


def share(new, old=None):
    word = codec.word_of(str(new.dtype).removeprefix("torch."), new.element_size())
    new, old = (None if x is None else x.view(torch.uint8).numpy() for x in (new, old))
    stored, is_delta = round_trip(new, old, word)
    return len(stored) / len(new), is_delta


@pytest.mark.parametrize(
    ("dtype", "most"),
    [(torch.float64, 0.8), (torch.float32, 0.6), (torch.float16, 0.24), (torch.bfloat16, 0.1)],
)
def test_small_steps_are_coded_by_delta(dtype, most):
    torch.manual_seed(0)
    old = torch.randn(2**17, dtype=torch.float64)
    size, is_delta = share((old + 1e-3 * torch.randn_like(old)).to(dtype), old.to(dtype))
    assert is_delta
    assert size < most


def test_weight_decay_costs_almost_nothing():
    old = torch.randn(2**18)
    new = old.clone()
    for step in range(20):
        new.mul_(1 - 0.01 * 2e-5 * (1 + step / 10))
    assert share(new, old)[0] < 0.02


def test_an_unrelated_reference_is_not_used():
    size, is_delta = share(torch.randn(2**18), torch.randn(2**18))
    assert not is_delta
    assert size < 0.84


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: torch.zeros(2**18), 0.0001),
        (lambda: torch.randn(2**18).bfloat16().float(), 0.34),
        (lambda: torch.randn(2**18) * (torch.rand(2**18) < 0.1).float().abs() + 0, 0.11),
        (lambda: torch.randint(-1000, 1000, (2**17,)), 0.19),
        (lambda: torch.rand(2**20) < 0.5, 0.13),
    ],
    ids=["zeros", "cast", "pruned", "integers", "mask"],
)
def test_values_with_little_in_them(make, most):
    assert share(make())[0] < most


@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
def test_casts_round_as_torch_does(source, target):
    data = np.random.default_rng(0).integers(0, 256, 2**20, np.uint8)
    expected = torch.from_numpy(data).view(getattr(torch, source)).to(getattr(torch, target))
    actual = torch.from_numpy(cast(data, source, target)).view(expected.dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("source", "target", "given", "expected"),
    [
        ("float16", "float32", np.uint16([0x7C01, 0xFE01]), np.uint32([0x7F802000, 0xFFC02000])),
        ("float32", "float16", np.uint32([0x7F800001, 0xFFA00000]), np.uint16([0x7C01, 0xFD00])),
        ("bfloat16", "float16", np.uint16([0x7F81, 0xFFC0]), np.uint16([0x7C08, 0xFE00])),
        ("float16", "bfloat16", np.uint16([0x7C01, 0xFE01]), np.uint16([0x7FC0, 0x7FC0])),
    ],
)
def test_casts_give_the_same_nans_on_every_processor(source, target, given, expected):
    assert cast(given.view(np.uint8), source, target).tobytes() == expected.tobytes()
