"""Operators that write memory which they also reach by another way, as `a += a.T` does.

Their result depends on the order of the elements, so they cannot be tiled. torch raises an error
for the cases that it can detect cheaply, but it would not detect them in a tile.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.torch_internals import OperatorInfo, storage_address, tensor_address

_MAX_WORK = 10_000  # for NumPy's exact search


def has_overlap(written: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    """True if in doubt. An operand that is the written tensor itself does not count."""
    return overlaps_itself(written) or any(_aliases(written, other) for other in operands)


def shares_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    """True if in doubt."""
    if not (one.numel() and other.numel()):
        return False
    if one.is_cuda:  # where an evicted tensor has no address
        return one.untyped_storage() is other.untyped_storage()
    try:
        return bool(np.shares_memory(_addresses(one), _addresses(other), _MAX_WORK))  # type: ignore[arg-type]
    except RuntimeError:  # the search gave up
        return True


def raise_as_torch_would(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], written: torch.Tensor
) -> None:
    """Runs an element-wise operator on two elements with the same kind of overlap."""
    memory = written.new_ones(3)
    is_expanded = any(stride == 0 for stride, _ in _axes(written))
    first = memory[:1].expand(2) if is_expanded else memory[:2]

    def miniature(argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.is_set_to(written):
            return first
        if _aliases(written, argument) and _torch_detects(written, argument):
            return memory[1:]
        return argument.new_ones([2] if argument.dim() else [])

    info.run(*map(miniature, args), **{name: miniature(value) for name, value in kwargs.items()})


def is_dense(tensor: torch.Tensor) -> bool:
    """With no gaps and no overlaps, in any order of its dimensions."""
    expected = 1
    for stride, size in _axes(tensor):
        if stride != expected:
            return False
        expected *= size
    return True


def _torch_detects(one: torch.Tensor, other: torch.Tensor) -> bool:
    addresses = {storage_address(tensor.untyped_storage()) for tensor in (one, other)}
    return len(addresses) == 1 and is_dense(one) and is_dense(other)


def _axes(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """The stride and size of each dimension that is longer than 1, innermost first."""
    return sorted(axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    last = 0
    for stride, size in _axes(tensor):
        if stride <= last:
            return True
        last += (size - 1) * stride
    return False


def _aliases(written: torch.Tensor, other: torch.Tensor) -> bool:
    ours, theirs = _addresses(written), _addresses(other.expand(written.shape))
    if ours.__array_interface__ == theirs.__array_interface__:
        return written.stride() != other.stride() and _torch_detects(written, other)
    return shares_memory(written, other)


def _addresses(tensor: torch.Tensor) -> NDArray[Any]:
    """An array over its memory, which is never read."""
    tensor, item_bytes = tensor.squeeze(), tensor.element_size()
    interface = {
        "data": (tensor_address(tensor), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * item_bytes for stride in tensor.stride()),
        "typestr": f"|V{item_bytes}",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
