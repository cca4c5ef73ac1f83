"""Random programs of operators."""

import numpy as np
import torch
from hypothesis import strategies as st

SHAPE = (1100, 700)  # a frame and a tail
KEPT_VALUES = 5  # only autograd holds the earlier ones


def through_numpy(a, b):
    result = a.detach().clone().cpu()
    result.numpy()[::7] += np.float32(b.detach().cpu().numpy()[3, 5])
    return result.to(a.device)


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
    lambda a, b: torch.rrelu(a - b, training=True),
    through_numpy,
    in_part,
]

instructions = st.tuples(st.integers(0, len(OPERATORS) - 1), st.integers(0, 99), st.integers(0, 99))
programs = st.lists(instructions, min_size=14, max_size=24)


def loss_of(program, values):
    """It empties `values`, so that only autograd holds them afterwards."""
    losses = [value.mean() for value in values]
    for operator, first, second in program:
        values.append(
            OPERATORS[operator](values[first % len(values)], values[second % len(values)])
        )
        losses.append(values[-1].mean())
        del values[:-KEPT_VALUES]
    values.clear()
    return sum(losses)
