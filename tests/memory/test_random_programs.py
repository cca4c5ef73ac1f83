"""Random operator programs give plain PyTorch's bits, under random delays and poisoned frames."""

import contextlib
import warnings

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.budgets import digest, runtime_with_room

SHAPE = (1100, 700)  # a frame and a tail


def through_numpy(a, b):
    result = a.detach().clone()
    result.numpy()[::7] += np.float32(b.detach().numpy()[3, 5])
    return result


def in_part(a, b):
    result = a.clone()
    result[900:, ::3].mul_(0.5).add_(b[:200, ::3])
    return result


OPERATORS = [
    torch.add,
    lambda a, b: torch.tanh(a * b),
    lambda a, b: torch.relu_(a - b),
    lambda a, b: torch.dropout(a, 0.3, True),
    lambda a, b: a.softmax(1) + b[0].expand(SHAPE),
    lambda a, b: torch.cat([a[500:], b[:500]]),
    lambda a, b: a[:, :8] @ b[:8] / 8,
    lambda a, b: a.t().contiguous().view(SHAPE),
    lambda a, b: a.double().sin().float(),
    lambda a, b: torch.layer_norm(a, SHAPE[1:]),
    through_numpy,
    in_part,
]

instructions = st.tuples(st.integers(0, len(OPERATORS) - 1), st.integers(0, 99), st.integers(0, 99))


def run(step, program, cuts):
    """Each step runs a prefix of the program, so steps both repeat and leave their plan."""
    torch.manual_seed(0)
    weights = [torch.randn(SHAPE, requires_grad=True) for _ in range(5)]
    losses = []
    for cut in cuts:
        with step():
            values = list(weights)
            for operator, first, second in program[: len(program) - cut]:
                values.append(
                    OPERATORS[operator](values[first % len(values)], values[second % len(values)])
                )
            loss = sum(value.mean() for value in values)
            del values
            loss.backward()
            for weight in weights:
                weight.data.sub_(weight.grad)
            weights[0].detach().numpy()[::50] *= np.float32(0.5)
        losses.append(loss.item())
    return losses, digest(*weights, *(weight.grad for weight in weights), torch.get_rng_state())


def test_random_programs():
    warnings.filterwarnings("ignore", ".*peaked at")  # the oracle runs in this process too
    plans = []

    @settings(max_examples=12)
    @given(
        st.lists(instructions, min_size=14, max_size=24),
        st.lists(st.sampled_from([0, 0, 0, 5]), min_size=3, max_size=4),
    )
    def check(program, cuts):
        with runtime_with_room(64, jitter_microseconds=300) as runtime:
            actual = run(runtime.step, program, cuts)
        assert actual == run(contextlib.nullcontext, program, cuts)
        plans.append(runtime.stats().plans if runtime.stats().swap_read_bytes else 0)

    check()
    assert sum(map(bool, plans)) > len(plans) / 2
