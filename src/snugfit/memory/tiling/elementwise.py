"""Tiling operators that treat each element alone, optimizer updates among them."""

import functools
import math
from typing import Any

import torch

from snugfit.memory.operands import tensors_in
from snugfit.memory.tiling.cuts import SHORTEST_PAIRED_CUT, Arguments, Cut, Work
from snugfit.memory.tiling.overlap import is_dense
from snugfit.ops.table import Row

_NARROW = (torch.bfloat16, torch.float16)

# The most elements that a vectorized loop of torch's takes in one iteration.
LANES = 128

# torch gives a thread no fewer elements than this.
GRAIN = 32768


def elementwise(work: Work) -> Any:
    tensors = {k: v for k, v in work.arguments.items() if isinstance(v, torch.Tensor)}
    large = [tensor for tensor in tensors.values() if tensor.numel() != 1]
    shape = _broadcast([tensor.shape for tensor in tensors.values()])
    layout = work.miniature()
    if _alike(large, shape) and _order(layout) == _order(large[0]):
        # In the order of memory, each thread's share of the work can be cut on its own.
        count, strides = math.prod(shape), large[0].stride()
        flat = {k: v.as_strided((v.numel(),), (1,)) for k, v in tensors.items() if v.dim()}
        # With fewer elements, the number of threads used differs from kernel to kernel.
        exact = rounds_once(work) or count >= torch.get_num_threads() * GRAIN
        bounds = functools.partial(_keeping_tails, count)
        cut = Cut(
            count, dict.fromkeys(flat, 0), [0], exact, bounds=bounds, unflattened=(shape, strides)
        )
        return work.across([cut], flat | _without_format(work)).as_strided(shape, strides)

    is_narrow = any(tensor.dtype in _NARROW for tensor in tensors.values())

    def along(dim: int) -> Cut:
        # In 16 bits, a kernel skips one rounding if an operand is a scalar within the tile.
        becomes_number = is_narrow and any(_varies_only_along(t, dim) for t in tensors.values())
        exact = rounds_once(work) and not becomes_number
        inputs = dict.fromkeys(tensors, dim)
        return Cut(shape[dim], inputs, [dim], exact, layout=layout, broadcasts=True)

    return work.across([along(dim) for dim in range(-len(shape), 0)])


def rounds_once(work: Work) -> bool:
    return is_rounded_once(work.name, work.row, work.arguments)


def is_rounded_once(name: str, row: Row, arguments: Arguments) -> bool:
    """Whether vector and scalar code give the same bits for this call."""
    is_sum = name.removesuffix("_") in ("add", "sub")
    alpha_place = 2 if is_sum and 2 in arguments else "alpha"
    return (
        row.rounds_once
        and arguments.get(alpha_place, 1) == 1
        and not any(tensor.is_complex() for tensor in tensors_in(list(arguments.values())))
    )


def _varies_only_along(tensor: torch.Tensor, dim: int) -> bool:
    varying = [d for d in range(-tensor.dim(), 0) if tensor.shape[d] > 1 and tensor.stride(d)]
    return varying == [dim] and tensor.shape[dim] < SHORTEST_PAIRED_CUT


def _without_format(work: Work) -> Arguments:
    return {"memory_format": None} if "memory_format" in work.arguments else {}


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions that are longer than 1, innermost first."""
    return sorted((d for d, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)


def _broadcast(shapes: list[torch.Size]) -> tuple[int, ...]:
    dims = range(-max(map(len, shapes)), 0)
    return tuple(max(shape[dim] for shape in shapes if len(shape) >= -dim) for dim in dims)


def _alike(tensors: list[torch.Tensor], shape: tuple[int, ...]) -> bool:
    """Whether they have this shape and one layout, with no gaps and no overlaps."""
    layouts = {(tensor.shape, tensor.stride()) for tensor in tensors}
    return len(layouts) == 1 and tensors[0].shape == shape and is_dense(tensors[0])


def _keeping_tails(count: int, tiles: int) -> list[int]:
    """Cuts so that the same elements fall to the scalar code as in the whole operator.

    In the whole operator each thread takes an equal share and finishes it with scalar code, whose
    last bits may differ. So a tile either gives every thread whole vectors, or is the end of a
    share and small enough to run on one thread.
    """
    threads = torch.get_num_threads()
    share, unit = -(-count // min(threads, -(-count // GRAIN))), LANES * threads
    least = threads * GRAIN  # a smaller tile would be divided among fewer threads
    bounds = {count}
    for start in range(0, count, share):
        length = min(share, count - start)
        whole = start + length - length % unit
        if whole - start >= least:
            stride = max(count // tiles, least) // unit * unit
            bounds |= {*range(start, whole - least + 1, stride), whole}
        else:
            bounds |= {*range(start, whole, max(GRAIN // 2 // unit, 1) * unit), whole}
    return sorted(bounds)
