"""The cross-entropy over a language model's head, a slab at a time and with no whole logits."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from snugfit.weights.kernels import Layout
from snugfit.weights.matrix import SLAB_ROWS, Matrix, Slab
from snugfit.weights.precision import Precision

# The exponential of anything less counts for nothing, and may be denormal, which is slow.
_LEAST_EXPONENT = -60.0


class Finish(NamedTuple):
    """What a model does to the head's output to get its logits."""

    factor: float = 1.0
    cap: float | None = None

    def __call__(self, outputs: torch.Tensor) -> torch.Tensor:
        logits = outputs if self.factor == 1 else outputs * self.factor
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def slope(self, logits: torch.Tensor) -> torch.Tensor | float:
        return (1 - (logits / self.cap).square()) * self.factor if self.cap else self.factor


class Table:
    """A head that is in memory, in float32 or bfloat16. It is taken as a `Matrix` is."""

    def __init__(self, values: torch.Tensor) -> None:
        self.values = values
        parts = enumerate(values.split(SLAB_ROWS))
        self.slabs = [Slab(at * SLAB_ROWS, Layout(0, *part.shape), [part]) for at, part in parts]

    def take(self, rows: torch.Tensor) -> torch.Tensor:
        return self.values[rows].float()

    def multiply_slab(
        self, slab: Slab, inputs: torch.Tensor, *_: object, is_transposed: bool = False
    ) -> torch.Tensor:
        weights = slab.parts[0].float()
        return inputs @ (weights if is_transposed else weights.T)


class LateGradient:
    """Gives a head its gradients at the end of a backward pass that includes `root`.

    A tied head's gradient would otherwise wait in memory through all of that pass. Autograd runs
    the oldest ready node last, so this must be made before the forward pass.
    """

    def __init__(self, head: torch.nn.Linear) -> None:
        self.compute: Callable[[], tuple[torch.Tensor, torch.Tensor]] | None = None
        self.root: torch.Tensor = _Late.apply(self, head.weight, head.bias)  # type: ignore[no-untyped-call]


class _Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, late: LateGradient, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.late = weakref.ref(late)
        return torch.zeros((), device=weight.device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[Any, ...]:
        for_weight, for_bias = ctx.late().compute()
        return None, for_weight, for_bias if ctx.needs_input_grad[2] else None


@torch.no_grad()
def head_gradients(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    head: Any,
    bias: torch.Tensor | None,
    finish: Finish,
    losses: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of the sum of these `losses` times `scale`, by a `Table` and by its bias."""
    own = _own_logits(hidden, targets, head.take(targets), bias, finish)
    log_totals, scaled = own + losses[:, None], hidden * scale
    for_weight, for_bias = hidden.new_empty(head.values.shape), hidden.new_empty(len(head.values))
    for slab in head.slabs:
        rows = slice(slab.start, slab.start + slab.layout.rows)
        logits = head.multiply_slab(slab, hidden)
        logits = finish(logits if bias is None else logits + bias[rows])
        shares = (logits - log_totals).clamp_(_LEAST_EXPONENT).exp_()
        shares = shares if finish == Finish() else shares.mul_(finish.slope(logits))
        torch.mm(shares.T, scaled, out=for_weight[rows])
        if bias is not None:
            for_bias[rows] = shares.sum(0)
    slopes = torch.ones_like(own) * finish.slope(own)
    for_weight.index_add_(0, targets, scaled * slopes, alpha=-1)
    if bias is not None:
        for_bias.index_add_(0, targets, slopes[:, 0], alpha=-1).mul_(scale)
    return for_weight, for_bias


def _own_logits(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    rows: torch.Tensor,
    bias: torch.Tensor | None,
    finish: Finish,
) -> torch.Tensor:
    own = (hidden * rows).sum(1, keepdim=True)
    return finish(own if bias is None else own + bias[targets, None])


@torch.no_grad()
def cross_entropies(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    head: Matrix | Table,
    bias: torch.Tensor | None,
    finish: Finish,
    precision: Precision,
    *,
    with_gradient: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each row's loss, and its gradient by that row of `hidden`.

    Each slab's logits go into a running softmax, and at once back through the slab. The target's
    own row stays out of those products and is taken in float32. Otherwise a token that is nearly
    learned would have a gradient that is the small difference of two rounded ones.
    """
    rows = head.take(targets)
    own = _own_logits(hidden, targets, rows, bias, finish)
    largest, total = own, torch.zeros_like(own)  # the total is of the other tokens
    pull = torch.zeros_like(hidden) if with_gradient else None
    for slab in head.slabs:
        start, count = slab.start, slab.layout.rows
        logits = head.multiply_slab(slab, hidden, precision)
        logits = finish(logits if bias is None else logits + bias[start : start + count])
        earlier, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
        shares, fading = (
            (logits - largest).clamp_(_LEAST_EXPONENT).exp_(),
            (earlier - largest).exp(),
        )
        places = targets[:, None] - start
        within = places.clamp(0, count - 1)
        shares.scatter_(1, within, shares.gather(1, within) * (places != within))
        total = total * fading + shares.sum(1, keepdim=True)
        if pull is not None:
            shares = shares if finish == Finish() else shares.mul_(finish.slope(logits))
            pull.mul_(fading).add_(head.multiply_slab(slab, shares, precision, is_transposed=True))
    whole = total + (own - largest).exp()
    losses = (largest - own + whole.log())[:, 0]
    if pull is not None:
        pull.sub_(rows.mul_(total * finish.slope(own))).div_(whole)
    return losses, pull
