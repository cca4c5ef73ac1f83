"""Random programs of operators, against plain PyTorch.

Many share a step, so that together they do not fit. The first step has no plan, and the second
follows one. Each program has its own weights, and its own gradients are compared.
"""

import collections
import contextlib
import math
import random

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from snugfit.plan.passes.swap import plan_moves
from snugfit.plan.planner import make_plan
from snugfit.units import KIB, MIB
from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import in_child
from support.programs import OPERATORS, loss_of

_ROOM_MIB, _STEP_BYTES = 72, 120 * MIB


def _as_images(a):
    return a.view(2, 4, len(a) // 8, -1)


_OPERATORS = [
    *OPERATORS,
    lambda a, b: functional.gelu(a) * b.sigmoid(),
    lambda a, b: torch.where(a > b, a, b.flip(0)),
    lambda a, b: a.log_softmax(0).masked_fill(b < 0, 0) / 8,
    lambda a, b: a.cumsum(1).cos(),
    lambda a, b: a[torch.randperm(len(a))] - b.detach(),
    lambda a, b: functional.silu(a.bfloat16()).float(),
    lambda a, b: functional.batch_norm(a, None, None, b[0], b[1], training=True),
    lambda a, b: functional.max_pool2d(_as_images(a), 3, 1, 1).view(a.shape),
    lambda a, b: checkpoint(lambda x: torch.dropout(x.tanh(), 0.2, True), a, use_reentrant=False),
    lambda a, b: (a + torch.randn_like(a)).clamp_(-1, 1),
]


def run(count, seed, folder):
    totals, batch = collections.Counter(), 0
    while totals["programs"] < count:
        chance, batch = random.Random(f"{seed}/{batch}"), batch + 1
        programs = _draw(chance)[: count - totals["programs"]]
        settings = chance.choice(["auto", "auto", "unlimited"]), chance.choice([0, 0, 100])
        found, stats = in_child(_run_in_budget, programs, *settings)
        expected = in_child(_run, contextlib.nullcontext, programs)
        for program, ours, theirs in zip(programs, found, expected, strict=True):
            assert ours == theirs, f"seed {seed}, batch {batch - 1}, {settings}: {program}"
        assert stats.exact
        totals.update(
            programs=len(programs),
            operators=sum(len(instructions) for _, instructions in programs),
            finite=sum(is_finite for _, is_finite in found),
            batches=1,
            batches_that_swapped=stats.swap_read_bytes > 0,
            batches_that_recomputed=stats.recomputed_ops > 0,
        )
        if batch % 20 == 0:
            print(f"  {totals['programs']} programs so far", flush=True)
    return dict(totals)


def _draw(chance):
    """Each is a shape and instructions. Most tensors are small, and a few span several frames."""
    programs, size_bytes = [], 0
    while size_bytes < _STEP_BYTES:
        tensor_bytes = min(36 * KIB * chance.paretovariate(1.3), 3 * MIB)
        columns = chance.randint(33, 130)
        shape = 8 * math.ceil(tensor_bytes / 32 / columns), columns
        instructions = [
            (chance.randrange(len(_OPERATORS)), chance.randrange(5), chance.randrange(5))
            for _ in range(chance.randint(2, 6))
        ]
        programs.append((shape, instructions))
        size_bytes += tensor_bytes * (4 + 1.2 * len(instructions))
    return programs


def _run(step, programs):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape, _ in programs]
    for _ in range(2):
        with step():
            losses = [
                loss_of(instructions, [weight.sin(), weight * weight], _OPERATORS)
                for weight, (_, instructions) in zip(weights, programs, strict=True)
            ]
            torch.stack(losses).sum().backward()
    return [
        (digest(loss, weight.grad), bool(weight.grad.isfinite().all()))
        for loss, weight in zip(losses, weights, strict=True)
    ]


def _run_in_budget(programs, write_limit, jitter):
    every_operator = [(number, 0, 1) for number in range(len(_OPERATORS))]
    _run(contextlib.nullcontext, [((64, 64), every_operator)])  # their code takes no room then
    planners = iter([make_plan])  # no step follows a second plan, so a quick one will do
    tuning = {"planner": lambda *args: next(planners, plan_moves)(*args)}
    tuning["jitter_microseconds"] = jitter
    with runtime_with_room(_ROOM_MIB, None, write_limit, **tuning) as runtime:
        outcome = _run(runtime.step, programs)
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
    return outcome, runtime.stats()
