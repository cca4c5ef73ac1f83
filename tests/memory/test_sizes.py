"""Graphs as deep, and tensors as many, as plain PyTorch survives."""

import contextlib
import random
import threading
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.units import KIB
from support.budgets import crowd_out, digest, is_swapped, tight
from support.chains import assert_recomputed_as_plain, chain, train_chain
from support.processes import in_child


def on_a_small_stack(work):
    """Recursion overflows it within a few thousand nodes."""
    results = []
    threading.stack_size(256 * KIB)
    (thread := threading.Thread(target=lambda: results.append(work()))).start()
    thread.join()
    return results[0]


def recurrent(weight):
    return chain(torch.zeros(4), lambda hidden: (hidden * weight + 1).tanh(), 3000)


def in_place_on_views(weight):
    hidden = weight * 1
    for index in range(4000):
        hidden[index % 4 :].mul_(0.999)
    return hidden


def inside_one_module(weight):
    torch.manual_seed(0)
    return torch.nn.RNN(4, 4)(weight.expand(3000, 1, 4))[1]


@pytest.mark.parametrize("forward", [recurrent, in_place_on_views, inside_one_module])
@pytest.mark.parametrize("with_backward", [False, True])
def test_a_deep_graph_is_freed_after_the_block(forward, with_backward):
    def work(runtime):
        weight = torch.ones(4, requires_grad=True)
        with (
            runtime or contextlib.nullcontext(),
            runtime.step() if runtime else torch.enable_grad(),
        ):
            graph = [forward(weight)]
            if with_backward:
                graph[0].sum().backward()
        result = digest(graph[0], *[weight.grad] * with_backward)
        on_a_small_stack(graph.clear)
        return result

    expected = in_child(work, None)
    assert work(snugfit.Runtime()) == expected


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def test_more_tensors_than_mappings_are_swapped_and_freed():
    order = random.Random(0)
    with tight(64, max_mappings=200) as runtime:
        before, live_bytes = mappings(), runtime._manager.counters().live_bytes
        sizes = [order.randrange(8 * KIB, 40 * KIB) for _ in range(2000)]
        tensors = {value: torch.full((size,), float(value)) for value, size in enumerate(sizes)}
        for value in order.sample(sorted(tensors), 1000):
            del tensors[value]
        for tensor in tensors.values():
            tensor.add_(1)
        del tensor
        crowd_out(runtime)
        assert all(map(is_swapped, list(tensors.values())[::100]))
        assert mappings() - before < 500
        assert all(
            torch.equal(tensor, torch.full((sizes[value],), value + 1.0))
            for value, tensor in tensors.items()
        )
        tensors.clear()
        assert runtime._manager.counters().live_bytes == live_bytes


def test_recomputing_beside_tensors_that_share_a_frame():
    def link(value):
        rows = value.view(16, -1)
        return (rows + rows[0].cos()).sin().view(-1)

    def work(step):
        return train_chain(step, lambda weight: chain(chain(weight, link, 4)))

    assert_recomputed_as_plain(work, 96, write_limit="auto", max_mappings=1)
