"""Sockets read and write tensors directly, and fail on a page that is on its way out."""

import pytest
import torch
from torch import distributed

import snugfit
from support.budgets import (
    crowd_out,
    digest,
    is_swapped,
    pattern,
    runtime_with_room,
    swap_out,
    tight,
)
from support.ranks import on_ranks

GLOO_CALLS = {
    "all_reduce": lambda own, _: distributed.all_reduce(own),
    "broadcast": lambda own, _: distributed.broadcast(own, 1),
    "reduce": lambda own, _: distributed.reduce(own, 0),
    "all_gather": lambda own, both: distributed.all_gather(list(both.chunk(2)), own),
    "all_to_all": lambda own, both: distributed.all_to_all_single(own, both[: len(own)]),
    "reduce_scatter": lambda own, both: distributed.reduce_scatter(own, list(both.chunk(2))),
}


def exchange(rank, name, push_out):
    own, both = pattern(6, seed=rank), pattern(12, seed=2 + rank)
    push_out(own, both)
    GLOO_CALLS[name](own, both)
    return digest(own, both)


def test_swapped_tensors_give_the_same_results():
    def plain(rank):
        return [exchange(rank, name, lambda *_: None) for name in GLOO_CALLS]

    def swapped(rank):
        with tight(80, jitter_microseconds=300) as runtime:
            return [exchange(rank, name, lambda *t: swap_out(runtime, *t)) for name in GLOO_CALLS]

    assert on_ranks(swapped) == on_ranks(plain)


@pytest.mark.parametrize("kind", ["irecv", "all_reduce"])
def test_a_buffer_stays_until_its_transfer_ends(kind):
    def run(rank):
        aside, tensor = distributed.new_group(), pattern(8, seed=rank)
        if rank == 1:
            distributed.barrier(aside)
            distributed.send(tensor, 0) if kind == "irecv" else distributed.all_reduce(tensor)
            return distributed.barrier(aside)
        with tight(80) as runtime:
            with runtime.step():
                swap_out(runtime, tensor)
            if kind == "irecv":
                work = distributed.irecv(tensor, 1)
            else:
                work = distributed.all_reduce(tensor, async_op=True)
            crowd_out(runtime)
            # Lent memory goes as a last resort. This must not, although the rest would then fit.
            spare_bytes = runtime.stats().budget_bytes - runtime._manager.counters().fixed_bytes
            with pytest.raises(snugfit.BudgetError):
                runtime._manager.make_room(spare_bytes - tensor.nbytes * 3 // 2, "This")
            assert not is_swapped(tensor)
            distributed.barrier(aside)
            work.wait()
            distributed.barrier(aside)
            swap_out(runtime, tensor)
            expected = pattern(8, seed=1) + (0 if kind == "irecv" else pattern(8, seed=0))
            assert torch.equal(tensor, expected)
        return None

    on_ranks(run)


def test_a_buffer_larger_than_the_budget_is_named():
    def run(_):
        large = torch.zeros(100 * 2**18)
        refusal = pytest.raises(snugfit.BudgetError, match="collective allreduce of 100 MiB")
        with runtime_with_room(-30), refusal as caught:
            distributed.all_reduce(large)
        assert caught.value.minimum_bytes > large.nbytes

    on_ranks(run, count=1)
