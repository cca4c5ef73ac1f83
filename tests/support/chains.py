"""A step whose saved activations are twice what fits, and can all be recomputed."""

import contextlib

import torch

from snugfit.torch_internals import tensor_address
from support.budgets import digest, is_dropped, kernel_peak_bytes, pattern, runtime_with_room
from support.processes import in_child

ROOM_MIB = 72


def chain(value, link=torch.sin, links=24):
    for _ in range(links):
        value = link(value)
    return value


def saved_inputs(result):
    """The nodes of a chain, first to last."""
    nodes = [result.grad_fn]
    while type(earlier := nodes[0].next_functions[0][0]) is type(nodes[0]):
        nodes.insert(0, earlier)
    return nodes


def dropped_nodes(result):
    return [node for node in saved_inputs(result) if is_dropped(tensor_address(node._saved_self))]


def train_chain(step, forward, between=None, steps=3):
    """`between(result)` runs before each backward pass. Returns all that must equal plain's."""
    torch.manual_seed(0)
    weight = pattern(4).requires_grad_()
    seen = []
    for _ in range(steps):
        with step():
            result = forward(weight)
            seen.append(between and between(result))
            result.sum().backward()
            del result
            weight.data.sub_(weight.grad, alpha=0.1)
            weight.grad = None
    return seen, digest(weight, torch.get_rng_state())


def assert_recomputed_as_plain(work, room_mib=ROOM_MIB, write_limit="1MB/day", **tuning):
    """`work(step)` must return the same with recomputing as without snugfit. Returns the stats."""
    expected = in_child(work, contextlib.nullcontext)
    with runtime_with_room(room_mib, write_limit=write_limit, **tuning) as runtime:
        assert work(runtime.step) == expected
    stats = runtime.stats()
    assert stats.recomputed_ops > 0
    assert stats.exact
    assert kernel_peak_bytes() <= stats.budget_bytes
    return stats
