"""Runs a program without its large kernels. Their results are zeros that take no memory."""

import functools
import mmap
from collections.abc import Callable
from typing import Any

import torch

from snugfit.memory.operands import are_ordinary, describe, find_operands, span_bytes, tensors_in
from snugfit.memory.tiling.rules import rule_for
from snugfit.torch_internals import BelowAutograd, OperatorInfo, bare_kernels
from snugfit.units import MIB

# Smaller operators really run, since the program's course may depend on what they give.
_SMALL_BYTES = MIB

_META = torch.device("meta")


class ShapesOnly:
    def __init__(self, report: Callable[[int, str], None]) -> None:
        """`report` hears of each operator that has no tiling, and is the largest so far."""
        self._report, self._max_bytes = report, 0

    def handle(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with BelowAutograd(self._run_kernel):
            return info.run(*args, **kwargs)

    def _run_kernel(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        originals: dict[int, torch.Tensor] = {}  # by the `id` of their twins
        operands, extents = find_operands(info, args, kwargs)
        size_bytes = sum(dict(zip(extents[::3], extents[1::3], strict=True)).values())
        with bare_kernels():
            try:
                if info.name == "set_" or not are_ordinary((*args, *kwargs.values())):
                    raise NotImplementedError
                twins = (
                    _twin([*args], originals),
                    {k: _twin(v, originals) for k, v in kwargs.items()},
                )
                outline = info.run(*twins[0], **twins[1])
            except Exception:  # its shape depends on the data, or it has no kernel for shapes
                self._note(size_bytes, info, args, operands)
                return info.run(*args, **kwargs)
            size_bytes += sum(span_bytes(t) for t in tensors_in(outline) if id(t) not in originals)
            self._note(size_bytes, info, args, operands)
            if size_bytes < _SMALL_BYTES:
                return info.run(*args, **kwargs)
            return _fill_in(outline, originals)

    def _note(
        self, size_bytes: int, info: OperatorInfo, args: tuple[Any, ...], operands: list[Any]
    ) -> None:
        if size_bytes > self._max_bytes and not (operands and rule_for(info)):
            self._max_bytes = size_bytes
            self._report(size_bytes, describe(info, args, operands))


def _twin(argument: Any, originals: dict[int, torch.Tensor]) -> Any:
    if isinstance(argument, torch.device):
        return _META
    if isinstance(argument, list):
        return list(map(functools.partial(_twin, originals=originals), argument))
    if not isinstance(argument, torch.Tensor):
        return argument
    twin = torch.empty_strided(
        argument.shape, argument.stride(), dtype=argument.dtype, device=_META
    )
    originals[id(twin)] = argument
    return twin


def _fill_in(outline: Any, originals: dict[int, torch.Tensor]) -> Any:
    if isinstance(outline, list | tuple):
        items = [_fill_in(item, originals) for item in outline]
        return items if isinstance(outline, list) else tuple(items)
    if not isinstance(outline, torch.Tensor):
        return outline
    tensor = originals.get(id(outline))
    if tensor is None:
        tensor = torch.empty(0, dtype=outline.dtype, device="cpu")
    if (tensor.shape, tensor.stride()) != (outline.shape, outline.stride()):
        zeros = mmap.mmap(-1, max(span_bytes(outline), 1), mmap.MAP_PRIVATE)
        storage = torch.frombuffer(zeros, dtype=torch.uint8).untyped_storage()
        tensor.set_(storage, 0, outline.shape, outline.stride())
    return tensor
