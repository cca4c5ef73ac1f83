"""Tiling `out=` variants.

Each tile runs the same variant on new, empty outputs of the caller's types, so it computes and
fails as torch would. The tiles are then joined in the caller's outputs, which are resized first.
"""

import dataclasses
import functools
import math
from typing import Any

import torch

from snugfit.memory.operands import span_bytes, tensors_in
from snugfit.memory.tiling.elementwise import elementwise, rounds_once
from snugfit.memory.tiling.overlap import (
    has_overlap,
    overlaps_itself,
    raise_as_torch_would,
    shares_memory,
)
from snugfit.memory.tiling.rules import out_names, rule_for
from snugfit.memory.tiling.work import Runner, TiledWork
from snugfit.torch_internals import OperatorInfo, bare_kernels, operator_named, tensor_address
from snugfit.units import FRAME_BYTES


class TiledOutVariant:
    """Takes the same arguments as `TiledWork`."""

    def __init__(
        self,
        runner: Runner,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        needed_bytes: int,
        room_bytes: int,
    ) -> None:
        self._memory, self._info, self._args, self._kwargs = runner.memory, info, args, kwargs
        self._needed_bytes, self._is_elementwise = needed_bytes, rule_for(info) is elementwise
        self._outs: list[torch.Tensor] = [kwargs[name] for name in out_names(info)]
        self._dtypes = tuple(out.dtype for out in self._outs)
        options = {name: value for name, value in kwargs.items() if name not in out_names(info)}
        if info.name in ("sum", "mean"):  # they add up in the type of their output
            options["dtype"] = options.get("dtype") or self._dtypes[0]
        self._inputs = tensors_in([*args, *options.values()])
        functional = _functional(info, self._dtypes)
        self._work = TiledWork(runner, functional, args, options, needed_bytes, room_bytes)
        self._work.destination = self._destination

    def finish(self) -> Any:
        with bare_kernels():
            for out in self._outs:
                if not _has_storage(out):
                    out.resize_(0)
            empty = _empty_outs(self._info, self._dtypes)
            self._memory.check_arguments(self._info, self._args, self._kwargs | empty)
            if self._info.row.tiling == "reduction":  # its tiles do not run this variant
                corner = self._args[0][(slice(2),) * self._args[0].dim()]
                empty = _empty_outs(self._info, self._dtypes)
                self._info.run(corner, *self._args[1:], **self._kwargs | empty)
            self._check_overlap()
            for index, result in enumerate(tensors_in(self._work.finish())):
                out = self._outs[index]
                if tensor_address(result) != tensor_address(out) or not result.numel():
                    self._memory.copy(self._destination(index, result), result)
        return self._outs[0] if len(self._outs) == 1 else tuple(self._outs)

    def _destination(self, index: int, result: torch.Tensor) -> torch.Tensor:
        """The caller's output, ready to take a result that is laid out like this one."""
        out = self._outs[index]
        if out.shape != result.shape:
            self._resize(out, result)
        elif _strides(out) != _strides(result) and not rounds_once(self._work):
            self._work.give_up_exactness()  # the whole operator would take another loop
        return out

    def _resize(self, out: torch.Tensor, like: torch.Tensor) -> None:
        storage, needed_bytes = out.untyped_storage(), _end_bytes(out, like.nbytes)
        # Growing a storage copies its bytes, and those would not be pinned.
        if FRAME_BYTES < storage.nbytes() < needed_bytes or any(
            tensor.untyped_storage() is storage for tensor in self._inputs
        ):
            raise self._memory.out_of_memory(self._needed_bytes)
        stand_in = torch.empty(out.shape, device="meta")  # for torch's own warning
        operator_named("aten::_resize_output_").run(stand_in, like.shape, stand_in.device)
        with self._memory.unbacked_allocations():
            out.resize_(like.shape).as_strided_(like.shape, like.stride())

    def _check_overlap(self) -> None:
        """An output may be an input only where each tile reads just the elements that it writes."""
        for index, out in enumerate(self._outs):
            if overlaps_itself(out):
                self._fail_for_overlap(out)
            others = [*self._inputs, *self._outs[:index]]
            shared = [other for other in others if shares_memory(out, other)]
            if not shared:
                continue
            if self._is_elementwise:
                shape = torch.broadcast_tensors(*self._inputs)[0].shape
                is_safe = out.shape == shape and not has_overlap(out, shared)
            else:
                is_safe = self._is_bias(out) and len(shared) == 1 and shared[0] is self._args[0]
            if not is_safe:
                self._fail_for_overlap(out)

    def _is_bias(self, out: torch.Tensor) -> bool:
        if self._info.name not in ("addmm", "baddbmm"):
            return False
        bias, left, right = self._args[:3]
        return out.is_set_to(bias) and out.numel() == math.prod(left.shape[:-1]) * right.shape[-1]

    def _fail_for_overlap(self, out: torch.Tensor) -> None:
        shape = torch.broadcast_tensors(*self._inputs)[0].shape if self._is_elementwise else None
        if out.shape == shape:
            raise_as_torch_would(self._info, self._args, self._kwargs, out)
        raise self._memory.out_of_memory(self._needed_bytes)


@functools.cache
def _functional(info: OperatorInfo, dtypes: tuple[torch.dtype, ...]) -> OperatorInfo:
    """The variant as an operator that returns new results."""

    def run(*args: Any, **kwargs: Any) -> Any:
        return info.run(*args, **kwargs, **_empty_outs(info, dtypes))

    keywords = tuple(keyword for keyword in info.keywords if not keyword[1])
    row = dataclasses.replace(info.row, tiling=info.row.tiling or "elementwise")
    return dataclasses.replace(info, run=run, keywords=keywords, resizes=False, row=row)


def _empty_outs(info: OperatorInfo, dtypes: tuple[torch.dtype, ...]) -> dict[str, torch.Tensor]:
    pairs = zip(out_names(info), dtypes, strict=True)
    return {name: torch.empty(0, dtype=dtype, device="cpu") for name, dtype in pairs}


def _has_storage(out: torch.Tensor) -> bool:
    """torch sets an output's shape before it allocates, and leaves it so if that fails."""
    return not out.numel() or _end_bytes(out, span_bytes(out)) <= out.untyped_storage().nbytes()


def _end_bytes(out: torch.Tensor, size_bytes: int) -> int:
    return int(out.storage_offset()) * out.element_size() + size_bytes


def _strides(tensor: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
