"""Adafactor against that of transformers, and its sparse and bfloat16 ways against its own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers.optimization import Adafactor as Theirs

from snugfit import optim
from snugfit.errors import OptionError
from snugfit.optim import adafactor
from snugfit.optim.rounding import round_at_random


def follow(optimizer, weight, gradients):
    for gradient in gradients:
        weight.backward(gradient.view(weight.shape).to(weight.dtype))
        optimizer.step()
        optimizer.zero_grad()
    return weight.detach()


def test_it_follows_that_of_transformers(monkeypatch):
    """Theirs takes a convolution as the matrix that ours makes of it."""
    monkeypatch.setattr(adafactor, "_PIECE_VALUES", 40)

    @settings(max_examples=40)
    @given(st.lists(st.integers(1, 7), max_size=4), st.sampled_from([0, 0.3]), st.booleans())
    def check(shape, decay, is_permuted):
        torch.manual_seed(0)
        first = torch.randn(shape)
        gradients = [torch.randn(shape) * torch.randn(shape) ** 3 * 10**-n for n in (3, 0, 2, 2)]
        theirs = nn.Parameter(first.flatten(1).clone() if shape[1:] else first.flatten().clone())
        if is_permuted and len(shape) == 4:
            first = first.contiguous(memory_format=torch.channels_last)
        options = {"lr": 0.05, "weight_decay": decay}
        oracle = Theirs([theirs], scale_parameter=False, relative_step=False, **options)
        ours = nn.Parameter(first)
        found = follow(optim.Adafactor([ours], **options), ours, gradients)
        torch.testing.assert_close(found, follow(oracle, theirs, gradients).view(shape))

    check()


@pytest.mark.parametrize("decay", [0, 0.3])
def test_a_sparse_gradient_gives_the_dense_ones_update(decay, monkeypatch):
    monkeypatch.setattr(adafactor, "_PIECE_VALUES", 40)
    tables = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(50, 16, padding_idx=3, sparse=sparse)
        optimizer = optim.Adafactor(table.parameters(), 0.05, decay)
        for tokens in (torch.randint(20, (9,)), torch.tensor([3]), torch.randint(50, (30,))):
            table(tokens).sin().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        tables.append(table.weight)
    torch.testing.assert_close(*tables)


def test_updates_too_small_for_bfloat16_add_up():
    """Each is a fortieth of the way to the next value."""
    weight = nn.Parameter(torch.full((64, 64), 1.5, dtype=torch.bfloat16))
    state = torch.get_rng_state()
    moved = follow(optim.Adafactor([weight], 2e-4), weight, [torch.ones(64, 64)] * 100)
    assert 1.5 - moved.double().mean().item() == pytest.approx(100 * 2e-4, rel=0.03)
    assert torch.equal(state, torch.get_rng_state())


def test_rounding_gives_a_neighbour_with_the_right_mean():
    @settings(max_examples=30)
    @given(st.floats(-(2.0**100), 2.0**100, width=32))
    def check(value):
        rounded = round_at_random(torch.full((2**17,), value), str(value))
        assert torch.equal(rounded, rounded.bfloat16().float())
        assert len(rounded.unique()) <= 2
        assert rounded.double().mean().item() == value

    check()
    bits = torch.tensor([0x7FFFFFFF, 0x7F800000, -0x800000], dtype=torch.int32)
    odd = round_at_random(bits.view(torch.float32).repeat(100, 1), "")
    assert odd[:, 0].isnan().all()
    assert odd[:, 1:].isinf().all()


def test_loading_keeps_the_moments_of_bfloat16_weights_precise():
    torch.manual_seed(0)
    gradients, weight = torch.randn(6, 20, 30), nn.Parameter(torch.randn(20, 30).bfloat16())
    optimizer = optim.Adafactor([weight], 0.1)
    resumed = nn.Parameter(follow(optimizer, weight, gradients[:3]).clone())
    (other := optim.Adafactor([resumed])).load_state_dict(optimizer.state_dict())
    found = follow(other, resumed, gradients[3:])
    assert torch.equal(found, follow(optimizer, weight, gradients[3:]))


def test_what_it_cannot_train_or_load_is_refused():
    with pytest.raises(OptionError, match="float16"):
        optim.Adafactor(nn.Linear(2, 2).half().parameters())
    weight = nn.Parameter(torch.ones(3))
    follow(adam := torch.optim.Adam([weight]), weight, [torch.ones(3)])
    with pytest.raises(OptionError, match="another optimizer's"):
        optim.Adafactor([weight]).load_state_dict(adam.state_dict())
