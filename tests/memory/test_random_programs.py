"""Random operator programs give plain PyTorch's bits, under random delays and poisoned frames."""

import contextlib

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import in_child
from support.programs import KEPT_VALUES, SHAPE, loss_of, programs


def too_large(a, b):
    """Its operands and results are larger than the room."""
    with torch.no_grad():
        scores = (a[:, None] * b[:9]).sigmoid().softmax(2)
    return a * scores[:, 4].clone()


def save_frozen(path):
    torch.manual_seed(1)
    torch.save([torch.randn(SHAPE) for _ in range(KEPT_VALUES)], path)


def run(step, program, cuts, frozen_path):
    """Each step runs a prefix of the program, so steps both repeat and leave their plan."""
    torch.manual_seed(0)
    weights = [torch.randn(SHAPE, requires_grad=True) for _ in range(KEPT_VALUES)]
    frozen = torch.load(frozen_path, mmap=True)
    losses = []
    for cut in cuts:
        with step():
            values = [weight * other for weight, other in zip(weights, frozen, strict=True)]
            values[0] = too_large(values[0], values[1])
            loss = loss_of(program[: len(program) - cut], values)
            loss.backward()
            for weight in weights:
                weight.data.sub_(weight.grad)
            weights[0].detach().numpy()[::50] *= np.float32(0.5)
        losses.append(loss.item())
    return losses, digest(*weights, *(weight.grad for weight in weights), torch.get_rng_state())


def run_in_budget(write_limit, *arguments):
    with runtime_with_room(56, write_limit=write_limit, jitter_microseconds=300) as runtime:
        outcome = run(runtime.step, *arguments)
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
    return outcome, runtime.stats()


def test_random_programs(tmp_path):
    frozen_path = tmp_path / "frozen"
    in_child(save_frozen, frozen_path)
    records = []

    @settings(max_examples=6)
    @given(
        programs,
        st.lists(st.sampled_from([0, 0, 0, 5]), min_size=3, max_size=3),
        st.sampled_from(["auto", "auto", "unlimited"]),
    )
    def check(program, cuts, write_limit):
        actual, stats = in_child(run_in_budget, write_limit, program, cuts, frozen_path)
        assert actual == in_child(run, contextlib.nullcontext, program, cuts, frozen_path)
        assert stats.exact
        records.append(stats)

    check()
    ways = [(s.swap_read_bytes, s.reread_bytes, s.recomputed_ops, s.tiled_ops) for s in records]
    assert sum(map(all, ways)) > len(ways) / 4, ways
