"""Cuts an operator that takes all of a model's tensors at once into groups that fit."""

from collections.abc import Iterator
from typing import Any

import torch

from snugfit.torch_internals import OperatorInfo

# Their last argument is a tensor with one number for each entry of the lists.
_WITH_SCALARS = ("_foreach_addcdiv", "_foreach_addcmul")


def in_groups(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], max_bytes: int
) -> Iterator[tuple[Any, ...]]:
    """The arguments of each group. Each tensor gets the bits that the whole call would give it."""
    lists = [arg for arg in args if type(arg) is list and arg and isinstance(arg[0], torch.Tensor)]
    is_whole = "out" in kwargs or info.name == "_foreach_mm"  # cuBLAS chooses by the whole list
    if is_whole or len(set(map(len, lists))) != 1 or not _are_alike(lists):
        yield args
        return

    def cut(argument: Any, place: int, group: slice) -> Any:
        has_scalars = info.name.startswith(_WITH_SCALARS) and place == 3
        is_cut = type(argument) is list or (has_scalars and isinstance(argument, torch.Tensor))
        return argument[group] if is_cut else argument

    start = size_bytes = 0
    for index, entry in enumerate(zip(*lists, strict=True)):
        entry_bytes = sum([tensor.nbytes for tensor in entry])
        if index > start and size_bytes + entry_bytes > max_bytes:
            yield tuple(cut(arg, place, slice(start, index)) for place, arg in enumerate(args))
            start, size_bytes = index, 0
        size_bytes += entry_bytes
    yield tuple(cut(arg, place, slice(start, None)) for place, arg in enumerate(args))


def _are_alike(lists: list[list[torch.Tensor]]) -> bool:
    """If not, torch takes a slow path, which rounds otherwise than a group's fast one might."""
    for tensors in lists:
        dtype, are_counters = tensors[0].dtype, not tensors[0].dim()  # of a fused optimizer's steps
        for tensor, first in zip(tensors, lists[0], strict=True):
            if tensor.dtype != dtype or not _is_dense(tensor):
                return False
            is_same = tensor.shape == first.shape and tensor.stride() == first.stride()
            is_counter = are_counters and not tensor.dim()
            if not (is_same or is_counter or _layout(tensor) == _layout(first)):
                return False
    return True


def _is_dense(tensor: torch.Tensor) -> bool:
    """From its strides alone, since a tensor that has left can have no view made here."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    if tensor.is_contiguous():
        return True
    count = 1
    for step, size in sorted((step, size) for size, step in _layout(tensor) if size > 1):
        if step != count:
            return False
        count *= size
    return True


def _layout(tensor: torch.Tensor) -> list[tuple[int, int]]:
    return [
        (size, step * (size > 1)) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
