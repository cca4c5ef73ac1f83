"""Finds the memory that an operator's arguments occupy."""

from collections.abc import Iterable
from typing import Any

import torch

from snugfit.torch_internals import (
    COMMON_TYPES,
    OperatorInfo,
    is_ordinary,
    plain_tensors,
    tensor_address,
)


def find_operands(
    info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[torch.Tensor], list[int]]:
    """The dense CPU tensors among the arguments, and for each its address, bytes and write flag."""
    pending = [(args[index], written) for index, written in info.positional if index < len(args)]
    if kwargs:
        pending += [(kwargs.get(name), written) for name, written in info.keywords]

    tensors: list[torch.Tensor] = []
    extents: list[int] = []
    for value, written in pending:  # it grows as lists are opened
        if type(value) in COMMON_TYPES:
            try:
                if value.is_cpu:
                    extents += (tensor_address(value), span_bytes(value), written)
                    tensors.append(value)
                continue
            except RuntimeError:  # it is sparse, nested or a wrapper
                pass
        if isinstance(value, torch.Tensor):
            for tensor in plain_tensors(value):
                extents += (tensor_address(tensor), span_bytes(tensor), written)
                tensors.append(tensor)
        elif isinstance(value, list | tuple):
            pending += [(item, written) for item in value]
    return tensors, extents


def describe(info: OperatorInfo, args: tuple[Any, ...], operands: list[torch.Tensor]) -> str:
    """Such as "The operator log_softmax on 1024 x 49152"."""
    shape = args[0] if args else ()
    if operands := [tensor for tensor in operands if not tensor.is_nested]:
        # The bytes of a frozen weight would tell the user nothing.
        operands = [tensor for tensor in operands if tensor.dtype != torch.uint8] or operands
        shape = max(operands, key=lambda tensor: tensor.numel() * tensor.element_size()).shape
    sizes = " x ".join(map(str, shape)) if isinstance(shape, list | tuple) else ""
    return f"The operator {info.name.lstrip('_')}" + (f" on {sizes}" if sizes else "")


def tensors_in(result: Any) -> list[torch.Tensor]:
    """Of an operator's result, which is one value or a flat sequence."""
    if isinstance(result, torch.Tensor):
        return [result]
    values = result if isinstance(result, list | tuple) else ()
    return [value for value in values if isinstance(value, torch.Tensor)]


def are_ordinary(arguments: Iterable[Any], device_type: str = "cpu") -> bool:
    """Whether every tensor among these is."""
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            if not is_ordinary(argument, device_type):
                return False
        elif type(argument) is list and not are_ordinary(argument, device_type):
            return False
    return True


def span_bytes(tensor: torch.Tensor) -> int:
    """From a view's first byte to its last. Only that much of a large storage must be resident."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = 0
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        last += (size - 1) * stride
    return (last + 1) * tensor.element_size()
