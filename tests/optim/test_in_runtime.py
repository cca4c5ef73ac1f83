"""Updates inside backward under a budget: the same bits, and no writes where torch's has them."""

import contextlib

import pytest
import torch
from torch import nn

from snugfit import optim
from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import in_child

LAYERS, WIDTH = 80, 512  # each takes 1 MiB


def train(step, make_optimizer, rows, *, is_compact=False, keeps_graph=False):
    torch.manual_seed(0)
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Linear(1, WIDTH), *layers)
    if is_compact:
        optim.store_in_bfloat16(model.parameters())
    optimizer, results = make_optimizer(model.parameters()), []
    for _ in range(6):
        with step():
            outputs = model(torch.randn(rows, 1))  # while they live, so does all that was recorded
            outputs.square().mean().backward(retain_graph=keeps_graph)
            optimizer.step()
            optimizer.zero_grad()
            if keeps_graph:
                results.append(digest(*saved_results(outputs.grad_fn)))
            del outputs
    return results, digest(*model.parameters())


def saved_results(node):
    """Down the chain of layers."""
    while node.name() == "TanhBackward0":
        yield node._saved_result
        node = node.next_functions[0][0].next_functions[1][0]


def in_budget(room_mib, *arguments, **options):
    def work():
        with runtime_with_room(room_mib, write_limit="auto") as runtime:
            result = train(runtime.step, *arguments, **options)
        assert kernel_peak_bytes() <= runtime.stats().budget_bytes
        return result, runtime.stats()

    return in_child(work)


def steady_bytes(stats):
    return stats.swap_written_bytes - stats.learning_written_bytes


def test_recomputing_beside_updates_keeps_torchs_bits_and_copies_no_weight():
    """Weights and activations take 80 and 40 MiB, and gradients would take 80."""
    result, stats = in_budget(150, optim.SGD, 256)
    assert result == in_child(train, contextlib.nullcontext, torch.optim.SGD, 256)
    assert stats.recomputed_ops
    assert not steady_bytes(stats)


def test_what_is_still_saved_is_recomputed_from_the_weights_before_their_update():
    arguments = (lambda weights: optim.SGD(weights, 1.0)), 256
    result, stats = in_budget(150, *arguments, keeps_graph=True)
    assert result == in_child(train, contextlib.nullcontext, *arguments, keeps_graph=True)
    assert stats.recomputed_ops


def test_bfloat16_weights_train_in_less_than_their_float32_size():
    result, stats = in_budget(100, optim.Adafactor, 32, is_compact=True)
    assert result == in_child(train, contextlib.nullcontext, optim.Adafactor, 32, is_compact=True)
    assert not steady_bytes(stats)


@pytest.mark.parametrize(
    ("room_mib", "line"),
    [(240, "snugfit.optim.SGD in place of torch.optim.SGD"), (150, "snugfit.optim.Adafactor")],
)
def test_the_summary_names_the_line_that_stops_the_writes(room_mib, line):
    def momentum(kind):
        return lambda weights: kind(weights, momentum=0.9)

    _, stats = in_budget(room_mib, momentum(torch.optim.SGD), 8)
    assert steady_bytes(stats)
    assert line in stats.advice
    _, stats = in_budget(room_mib, momentum(optim.SGD) if "SGD" in line else optim.Adafactor, 8)
    assert not steady_bytes(stats)
