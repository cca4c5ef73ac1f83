"""Which calls can be part of a chain, and how each is cut.

A chain is cut along memory: tile i of n is the same fraction of every intermediate's storage. So
views between its operators need no attention, as long as each puts the cut dimension outermost.
Only cuts that keep every bit are offered. For a matrix product, a trial has to confirm that.

Nothing here asks for a tensor's storage. Autograd would count that object as an owner, and stop
accumulating into the tensor in place.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit.memory.backend import Launch
from snugfit.memory.operands import are_ordinary, tensors_in
from snugfit.memory.tiling.elementwise import GRAIN, LANES, is_rounded_once
from snugfit.memory.tiling.overlap import is_dense, shares_memory
from snugfit.torch_internals import OperatorInfo, read_switches, tensor_address
from snugfit.trace.records import RowCut
from snugfit.units import MIB

# Kernels choose their path by alignment, up to this.
ALIGNMENT_BYTES = 64

# An operator with no tensor this large is never worth a chain.
_MIN_BYTES = 4 * MIB

# For each tile a product packs its right operand again, which takes as long as this many rows.
_PACKING_ROWS = 48

# A multiple of what one block of a GPU's element-wise kernels takes. A short one has other code.
_GPU_BLOCK_ELEMENTS = 4096
_GPU_VECTOR_BYTES = 16

_NO_REDUCTION = 0


class View(NamedTuple):
    """An operand as tiles take it. If it is cut, that is along its first dimension."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_cut: bool
    stream_bytes: int = 0  # as in `RowCut`


class Product(NamedTuple):
    """All that the order of a product's sums may depend on."""

    info: OperatorInfo
    views: tuple[View, ...]
    alignments: tuple[int, ...]
    dtype: torch.dtype
    kwargs: tuple[tuple[str, Any], ...]
    switches: tuple[Hashable, ...]


@dataclass(frozen=True)
class Rows:
    parts: int  # as in `RowCut`
    shape: tuple[int, ...]  # of the result, which is contiguous
    views: dict[int, View]  # by the position of each tensor
    changes: dict[int, Any] = field(default_factory=dict)  # to a tile's other arguments
    min_parts: int = 1  # in a tile
    product: Product | None = None
    is_reduced: bool = False  # its tiles give one loss for each row


def cut_rows(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], device_type: str = "cpu"
) -> Rows | None:
    """None for a call that no chain can take, and for any with mismatched shapes."""
    rule = _RULES.get(info.row.tiling or "")
    if not rule or info.resizes or info.shape_only or tensors_in(list(kwargs.values())):
        return None
    tensors = {at: arg for at, arg in enumerate(args) if isinstance(arg, torch.Tensor)}
    if not (
        tensors and are_ordinary(args, device_type) and all(t.numel() for t in tensors.values())
    ):
        return None
    rows = rule(info, info.complete(args), kwargs, tensors)
    return rows if rows and rows.parts > 1 else None


def describe_cut(
    info: OperatorInfo,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    launch: Launch,
    device_type: str,
) -> RowCut | None:
    """For the trace of an operator that has run."""
    if info.row.tiling not in _RULES or not (results := tensors_in(launch.result)):
        return None
    tensors = [*results, *tensors_in(args)]
    if max(tensor.numel() * tensor.element_size() for tensor in tensors) < _MIN_BYTES:
        return None
    rows = cut_rows(info, args, kwargs, device_type)
    if not rows or info.is_autocast(device_type) or not can_be_tiles(results[0].dtype):
        return None
    stream_bytes = tuple(view.stream_bytes for view in rows.views.values())
    result_bytes = 0 if rows.is_reduced else results[0].nbytes
    share = _PACKING_ROWS / rows.shape[0] if rows.product and len(rows.shape) == 2 else 0.0
    return RowCut(rows.parts, stream_bytes, result_bytes, rows.product, share)


def can_be_tiles(dtype: torch.dtype) -> bool:
    """Integer arithmetic can fail on its data, and a deferred operator would fail too late."""
    return dtype.is_floating_point or dtype is torch.bool


def _default_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


_Tensors = dict[int, torch.Tensor]


def _elementwise(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: _Tensors
) -> Rows | None:
    device = next(iter(tensors.values())).device
    is_plain = (
        kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
        and torch.device(kwargs.get("device") or device) == device
        and kwargs.get("layout") in (None, torch.strided)
        and not kwargs.get("pin_memory")
    )
    shaped = [tensor for tensor in tensors.values() if tensor.dim()]
    if not (is_plain and shaped):
        return None
    rank = max(tensor.dim() for tensor in shaped)
    padded = [(1,) * (rank - tensor.dim()) + tuple(tensor.shape) for tensor in shaped]
    shape = tuple(map(max, zip(*padded, strict=True)))
    if any(
        size not in (1, full) for own in padded for size, full in zip(own, shape, strict=True)
    ) or (info.writes and not _can_write(args[0], shape, tensors)):
        return None
    if not _gives_default_strides(shaped, shape):
        return None
    rounds_once = is_rounded_once(info.name, info.row, dict(enumerate(args)) | kwargs)
    views = {at: _whole(tensor) for at, tensor in tensors.items()}

    if all(tensor.shape == shape and tensor.is_contiguous() for tensor in shaped):
        views |= {at: _cut(t, (t.numel(),), (1,)) for at, t in tensors.items() if t.dim()}
        if rounds_once:
            return Rows(math.prod(shape), shape, views)
        # Scalar code may give other bits, so every thread must get whole vectors, in every tile.
        lanes = LANES * torch.get_num_threads() if device.type == "cpu" else _GPU_BLOCK_ELEMENTS
        parts, tail = divmod(math.prod(shape), lanes)
        return (
            None
            if tail
            else Rows(parts, shape, views, min_parts=GRAIN // LANES if device.type == "cpu" else 1)
        )

    # In 16 bits, a kernel skips one rounding if an operand is a scalar within the tile.
    if not rounds_once or any(t.dtype in (torch.bfloat16, torch.float16) for t in shaped):
        return None
    first = next((dim - rank for dim, size in enumerate(shape) if size > 1), -1)
    for at, tensor in tensors.items():
        own = tuple(tensor.shape)[first:], tensor.stride()[first:]
        is_cut = len(own[0]) == -first and own[0][0] > 1
        views[at] = _cut(tensor, *own) if is_cut else View(*own, is_cut=False)
    return Rows(shape[first], shape, views)


def _softmax(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: _Tensors
) -> Rows | None:
    shape, dim_at = tuple(args[0].shape), len(tensors)
    is_alike = all(t.shape == shape and t.is_contiguous() for t in tensors.values())
    if not (shape and is_alike) or args[dim_at] not in (-1, len(shape) - 1):
        return None
    parts = math.prod(shape[:-1])
    views = {at: _cut(t, (parts, shape[-1]), (shape[-1], 1)) for at, t in tensors.items()}
    # A GPU sums a row in an order that depends on its alignment, in the operands and in the result.
    row_bytes = shape[-1] * min(tensor.element_size() for tensor in tensors.values())
    together = _GPU_VECTOR_BYTES // math.gcd(_GPU_VECTOR_BYTES, row_bytes)
    parts, tail = divmod(parts, together if args[0].is_cuda else 1)
    return None if tail else Rows(parts, shape, views, {dim_at: 1})


def _loss(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: _Tensors
) -> Rows | None:
    scores, targets, weights, reduction = args[:4]
    is_matrix = scores.dim() == 2 and targets.shape == scores.shape[:1]
    if not is_matrix or weights is not None or reduction == _NO_REDUCTION:
        return None
    views = {at: _by_rows(tensor) for at, tensor in tensors.items()}
    return Rows(len(scores), (len(scores),), views, {3: _NO_REDUCTION}, is_reduced=True)


def _loss_backward(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: _Tensors
) -> Rows | None:
    gradient, scores, targets, _, reduction = args[:5]
    if scores.dim() != 2 or targets.shape != scores.shape[:1] or not scores.is_contiguous():
        return None
    if gradient.shape != (targets.shape if reduction == _NO_REDUCTION else ()):
        return None
    views = {at: _by_rows(t) if at < 3 and t.dim() else _whole(t) for at, t in tensors.items()}
    return Rows(len(scores), tuple(scores.shape), views)


def _product(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: _Tensors
) -> Rows | None:
    """By row, or by batch. In 16 bits the last rounding could hide a difference from a trial."""
    *bias, left, right = tensors.values()
    rank = 3 if "bmm" in info.name else 2
    if len(args) != len(tensors) or (left.dim(), right.dim()) != (rank, rank):
        return None
    if {t.dtype for t in tensors.values()} not in ({torch.float32}, {torch.float64}):
        return None
    shape = (*left.shape[:-1], right.shape[-1])
    if right.shape[:-1] != (*left.shape[:-2], left.shape[-1]) or any(
        t.dim() > rank
        or any(
            size not in (1, full) for size, full in zip(t.shape[::-1], shape[::-1], strict=False)
        )
        for t in bias
    ):
        return None
    cut = [*(t.dim() == rank and len(t) > 1 for t in bias), True, rank == 3]
    pairs = zip(tensors.items(), cut, strict=True)
    views = {at: _by_rows(t) if is_cut else _whole(t) for (at, t), is_cut in pairs}
    # A tile of an operand is then aligned as the operand is, wherever that tile is kept.
    strides = [view.strides[0] * left.element_size() for view in views.values() if view.is_cut]
    parts, tail = divmod(shape[0], ALIGNMENT_BYTES // math.gcd(ALIGNMENT_BYTES, *strides))
    product = Product(
        info,
        tuple(view._replace(stream_bytes=0) for view in views.values()),
        tuple(tensor_address(tensor) % ALIGNMENT_BYTES for tensor in tensors.values()),
        left.dtype,
        tuple(kwargs.items()),
        tuple(read_switches(left.device.type)),
    )
    return None if tail else Rows(parts, shape, views, product=product)


_RULES: dict[str, Callable[..., Rows | None]] = {
    "elementwise": _elementwise,
    "softmax": _softmax,
    "loss": _loss,
    "loss_backward": _loss_backward,
    "product": _product,
}


def _whole(tensor: torch.Tensor) -> View:
    return View(tuple(tensor.shape), tensor.stride(), is_cut=False)


def _by_rows(tensor: torch.Tensor) -> View:
    return _cut(tensor, tuple(tensor.shape), tensor.stride())


def _cut(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
    is_outermost = shape[0] * strides[0] == tensor.numel()
    streams = is_outermost and is_dense(tensor) and not tensor.storage_offset()
    return View(shape, strides, is_cut=True, stream_bytes=tensor.nbytes if streams else 0)


def _gives_default_strides(tensors: list[torch.Tensor], shape: tuple[int, ...]) -> bool:
    """The first operand orders the result's dimensions. The others decide what it leaves open."""
    first = tensors[0]
    decides = (first.shape, first.stride()) == (shape, _default_strides(shape))
    return (decides and 1 not in shape[1:]) or all(map(_is_in_order, tensors))


def _is_in_order(tensor: torch.Tensor) -> bool:
    """Contiguous, or expanded from that."""
    stored = tuple(
        size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    pairs = zip(tensor.stride(), _default_strides(stored), strict=True)
    return all(stride in (0, default) for stride, default in pairs)


def _can_write(written: torch.Tensor, shape: tuple[int, ...], tensors: _Tensors) -> bool:
    is_shared = any(shares_memory(written, tensor) for at, tensor in tensors.items() if at)
    return written.shape == shape and written.is_contiguous() and not is_shared
