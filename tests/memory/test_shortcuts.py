"""A batch norm that is made again from its statistics has the bits of its first run."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from snugfit.memory.recompute import shortcuts
from snugfit.torch_internals import operator_named
from support.budgets import digest
from support.chains import assert_recomputed_as_plain, chain, train_chain

LAYOUTS = {
    "default": lambda batch: batch,
    "channels last": lambda batch: batch.movedim(1, -1).contiguous().movedim(-1, 1),
    "transposed": lambda batch: batch.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda batch: batch.repeat_interleave(2, -1)[..., ::2],
}


@given(
    shape=st.lists(st.integers(2, 11), min_size=2, max_size=5),
    layout=st.sampled_from(list(LAYOUTS)),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    present=st.tuples(st.booleans(), st.booleans()),
    scale=st.sampled_from([0, 1e-20, 1, 1e20]),
    seed=st.integers(0, 99),
)
def test_only_what_keeps_its_bits_is_folded(shape, layout, dtype, present, scale, seed):
    torch.manual_seed(seed)
    batch = LAYOUTS[layout]((torch.randn(shape, dtype=dtype) + 1) * scale)
    weight, bias = (torch.randn(shape[1], dtype=dtype) if there else None for there in present)
    args = batch, weight, bias, None, None, True, 0.1, 1e-5
    first, mean, inverse = torch.native_batch_norm(*args)

    if shortcuts.is_foldable_norm(operator_named("aten::native_batch_norm"), args):
        again = torch.native_batch_norm(*shortcuts.folded_norm(args, mean, inverse))[0]
        assert (digest(again), again.stride()) == (digest(first), first.stride())
    else:
        assert layout != "default" or dtype is torch.bfloat16


@pytest.mark.parametrize("layout", ["default", "channels last", "transposed"])
def test_a_norm_is_recomputed_without_its_sums(layout, monkeypatch):
    folded, fold = [], shortcuts.folded_norm

    def counted(args, mean, inverse):
        folded.append(len(mean))
        return fold(args, mean, inverse)

    def work(step):
        norm = nn.BatchNorm2d(64)
        nn.init.normal_(norm.weight, generator=torch.Generator().manual_seed(0))

        def link(batch):
            return norm(LAYOUTS[layout](batch)).sin()

        forward = functools.partial(chain, link=link, links=14)
        trained = train_chain(step, lambda weight: forward(weight.view(4, 64, 64, 64)))
        return trained, digest(norm.weight.grad, *norm.buffers())

    monkeypatch.setattr(shortcuts, "folded_norm", counted)
    assert_recomputed_as_plain(work)
    assert (64 in folded) == (layout != "transposed")
