"""The cross-entropy over a frozen head, in one pass over it and with no whole logits."""

from typing import NamedTuple

import torch

from snugfit.weights.matrix import Matrix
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


@torch.no_grad()
def cross_entropies(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    head: Matrix,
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
    own = (hidden * rows).sum(1, keepdim=True)
    own = finish(own if bias is None else own + bias[targets, None])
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
