"""Keeps the ranks' copies of a model alike.

It is `DistributedDataParallel`'s arithmetic, through one small buffer. That class keeps a second
copy of every gradient, and sums in another order in its first step, which a resume would show.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn

from snugfit.ranks import Ranks
from snugfit.units import MIB

_BUCKET_BYTES = 4 * MIB


def add_gradients(ranks: Ranks, weights: list[nn.Parameter]) -> None:
    """A weight that no rank has used keeps None, so the optimizer leaves it alone."""
    if ranks.count == 1:
        return
    users = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.int32)
    ranks.add_up(users)
    for weight, count in zip(weights, users.tolist(), strict=True):
        if count and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    _exchange(ranks.add_up, (weight.grad for weight in weights if weight.grad is not None))


def copy_from_first(ranks: Ranks, tensors: Iterable[torch.Tensor]) -> None:
    if ranks.count > 1:
        _exchange(ranks.take_from_first, tensors)


@torch.no_grad()
def _exchange(collective: Callable[[torch.Tensor], None], tensors: Iterable[torch.Tensor]) -> None:
    for pieces in _buckets(tensors):
        collective(bucket := torch.cat(pieces))
        for piece, result in zip(pieces, bucket.split([len(p) for p in pieces]), strict=True):
            piece.copy_(result)


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    pieces: list[torch.Tensor] = []
    size_bytes = 0
    for tensor in tensors:
        in_memory_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1])
        for piece in in_memory_order.view(-1).split(_BUCKET_BYTES // tensor.element_size()):
            is_full = size_bytes + piece.nbytes > _BUCKET_BYTES
            if pieces and (is_full or piece.dtype != pieces[0].dtype):
                yield pieces
                pieces, size_bytes = [], 0
            pieces.append(piece)
            size_bytes += piece.nbytes
    if pieces:
        yield pieces
