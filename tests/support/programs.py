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
    rows = len(a) // 5
    result[-rows:, ::3].mul_(0.5).add_(b[:rows, ::3])
    return result


OPERATORS = [
    torch.add,
    lambda a, b: torch.tanh(a * b),
    lambda a, b: torch.relu_(a - b),
    lambda a, b: torch.dropout(a, 0.3, True),
    lambda a, b: a.softmax(1) + b[0].expand(a.shape),
    lambda a, b: torch.cat([a[len(a) // 2 :], b[: len(a) // 2]]),
    lambda a, b: a[:, :8] @ b[:8] / 8,
    lambda a, b: a.t().contiguous().view(a.shape),
    lambda a, b: a.double().sin().float(),
    lambda a, b: torch.layer_norm(a, a.shape[1:]),
    lambda a, b: torch.rrelu(a - b, training=True),
    through_numpy,
    in_part,
]

instructions = st.tuples(st.integers(0, len(OPERATORS) - 1), st.integers(0, 99), st.integers(0, 99))
programs = st.lists(instructions, min_size=14, max_size=24)


def loss_of(program, values, operators=OPERATORS):
    """It empties `values`, so that only autograd holds them afterwards."""
    losses = [value.mean() for value in values]
    for operator, first, second in program:
        values.append(
            operators[operator](values[first % len(values)], values[second % len(values)])
        )
        losses.append(values[-1].mean())
        del values[:-KEPT_VALUES]
    values.clear()
    return sum(losses)
