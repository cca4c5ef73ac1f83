"""Runs the tiles of one operator, and puts their results together."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch

from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.memory.operands import span_bytes
from snugfit.memory.tiling.cuts import Arguments, Cut, Join, even_bounds
from snugfit.memory.tiling.memory import TileMemory, empty_in_order
from snugfit.memory.tiling.overlap import has_overlap, raise_as_torch_would
from snugfit.memory.tiling.rules import rule_for
from snugfit.torch_internals import OperatorInfo, bare_kernels, operator_named
from snugfit.units import FRAME_BYTES, MIB

# A tile takes about this share of the room, so that the drive can work on those around it.
_TILE_SHARE = 1 / 4


class Runner(Protocol):
    """Runs each tile, and cuts it again if it does not fit."""

    memory: TileMemory

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def give_up_exactness(self, name: str) -> None: ...


class TiledWork:
    """The `Work` of one operator that needs `needed_bytes`, where only `room_bytes` are left."""

    def __init__(
        self,
        runner: Runner,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        needed_bytes: int,
        room_bytes: int,
    ) -> None:
        self.name, self.row = info.name, info.row
        self.arguments: Arguments = dict([*enumerate(info.complete(args)), *kwargs.items()])
        self.tiles = count_tiles(needed_bytes, room_bytes)
        self._runner, self._memory = runner, runner.memory
        self._info, self._call_arguments = info, (args, kwargs)
        self._written = [place for place, is_written in info.positional if is_written]
        self._needed_bytes, self._room_bytes = needed_bytes, room_bytes
        # Given a result's index and an unbacked tensor for it, returns the one to join tiles in.
        self.destination: Callable[[int, torch.Tensor], torch.Tensor] = lambda _, result: result

    def finish(self) -> Any:
        rule = rule_for(self._info)
        assert rule
        tensors = [value for value in self.arguments.values() if isinstance(value, torch.Tensor)]
        counts = [tensor.numel() for tensor in tensors]
        # Batch norm has empty statistics in evaluation. Any other empty operand leaves no work.
        if max(counts) <= 1 or (0 in counts and "batch_norm" not in self.name):
            raise self._out_of_memory()
        with bare_kernels():
            self._check_arguments(tensors)
            return rule(self)

    def run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self._runner.run(operator_named(f"aten::{name}"), args, kwargs)

    def unbacked(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        return self._memory.unbacked(shape, like)

    def give_up_exactness(self) -> None:
        self._runner.give_up_exactness(self.name)

    def across(self, cuts: Sequence[Cut], changes: Arguments | None = None) -> Any:
        arguments = self.arguments | (changes or {})
        usable = [cut for cut in cuts if cut.length > 1 and cut.agrees_with(arguments)]
        if not usable:
            raise self._out_of_memory()
        cut = min(usable, key=lambda cut: self._rank(cut, arguments))
        if not cut.exact:
            self.give_up_exactness()

        written = self._written
        bounds = cut.bounds(self.tiles) if cut.bounds else even_bounds(cut.length, self.tiles)
        results: list[Any] = []
        for start, stop in itertools.pairwise(bounds):
            views = {
                place: argument.narrow(cut.inputs[place], start, stop - start)
                for place, argument in arguments.items()
                if cut.applies_to(place, argument)
            }
            tile = arguments | {place: self._compact(view) for place, view in views.items()}
            returned = self._call(tile | (cut.adjust(start, stop) if cut.adjust else {}))
            for place in (*written, *self.row.hidden_writes):
                if place in views and tile[place] is not views[place]:
                    self._memory.copy(views[place], tile[place])
            is_sequence = isinstance(returned, tuple)
            if not written:
                parts = returned if is_sequence else (returned,)
                is_final = not changes or bool(cut.unflattened)
                results = results or [
                    self._new_result(index, part, cut, is_final) for index, part in enumerate(parts)
                ]
                results = [
                    self._join(result, part, join, start, stop)
                    for result, part, join in zip(results, parts, cut.outputs, strict=False)
                ]
                del parts
            del tile, returned
        if written:
            return arguments[written[0]]
        return tuple(results) if is_sequence else results[0]

    def miniature(self) -> torch.Tensor:
        def corner(argument: Any) -> Any:
            is_tensor = isinstance(argument, torch.Tensor)
            return argument[(slice(2),) * argument.dim()] if is_tensor else argument

        args, kwargs = self._call_arguments
        if self._written:
            return cast(torch.Tensor, corner(args[0]))
        return cast(torch.Tensor, self._info.run(*map(corner, args), **kwargs))

    def _check_arguments(self, tensors: list[torch.Tensor]) -> None:
        """Raises torch's own error for a mistake that no single tile would show."""
        info, (args, kwargs) = self._info, self._call_arguments
        if 0 not in self._written:
            self._memory.check_arguments(info, args, kwargs)
            return
        for tensor in tensors:
            tensor.expand(args[0].shape)
        if has_overlap(args[0], tensors):
            raise_as_torch_would(info, args, kwargs, args[0])
            raise self._out_of_memory()

    def _out_of_memory(self) -> CoreOutOfMemory:
        return self._memory.out_of_memory(self._needed_bytes)

    def _rank(self, cut: Cut, arguments: Arguments) -> tuple[bool, bool, int]:
        """Cuts whose tiles fit come first, then exact ones, then those that move least."""
        tensors = {k: v for k, v in arguments.items() if isinstance(v, torch.Tensor)}
        whole_bytes = scattered_bytes = 0
        for place, tensor in tensors.items():
            if not cut.applies_to(place, tensor):
                whole_bytes += span_bytes(tensor)
            elif _is_scattered(tensor.narrow(cut.inputs[place], 0, -(-cut.length // 4))):
                scattered_bytes += span_bytes(tensor)
        # What is not an operand is a result, or workspace.
        result_bytes = max(self._needed_bytes - sum(map(span_bytes, tensors.values())), 0)
        outermost = -max(len(tensor.shape) for tensor in tensors.values())
        if cut.outputs[0] is Join.SUM:
            whole_bytes += result_bytes
        elif cut.outputs[0] not in (0, outermost):
            scattered_bytes += result_bytes // 2
        fits = whole_bytes + self._needed_bytes // min(cut.length, self.tiles) <= self._room_bytes
        return not fits, not cut.exact, whole_bytes + 2 * scattered_bytes

    def _compact(self, view: torch.Tensor) -> torch.Tensor:
        """Copies a view with gaps, which would pin all that it spans and could change the bits."""
        if span_bytes(view) <= view.nbytes:
            return view
        if view.nbytes > _TILE_SHARE * self._room_bytes:  # it will be cut again
            gathered = self.unbacked(view.shape, view)
            self._memory.copy(gathered, view)
        else:
            gathered = empty_in_order(view.shape, view)
            self._memory.gather(gathered, view)
        return gathered

    def _call(self, arguments: Arguments) -> Any:
        args = tuple(value for place, value in arguments.items() if isinstance(place, int))
        kwargs = {place: value for place, value in arguments.items() if isinstance(place, str)}
        return self._runner.run(self._info, args, kwargs)

    def _new_result(self, index: int, part: Any, cut: Cut, is_final: bool) -> torch.Tensor | None:
        """Room for a result that is cut, given its first part. None for any other."""
        if part is None or part.numel() == 0 or isinstance(dim := cut.outputs[index], Join):
            return None
        shape = list(part.shape)
        shape[dim] = cut.length
        result = self.unbacked(shape, part if cut.layout is None else cut.layout.to(part.dtype))
        if not cut.unflattened:
            return self.destination(index, result) if is_final else result
        unflattened = result.as_strided(*cut.unflattened)
        destination = self.destination(index, unflattened)
        is_alike = destination.stride() == unflattened.stride()
        return destination.as_strided(shape, (1,)) if is_alike else result

    def _join(self, result: Any, part: Any, join: int | Join, start: int, stop: int) -> Any:
        """Adds one tile's part to a result. One that is not cut is None at first."""
        if part is None or part.numel() == 0 or join is Join.FIRST:
            return part if result is None else result
        if join is Join.SUM:
            return part if result is None else self.run("add_.Tensor", result, part)
        target = result.narrow(join, start, stop - start)
        self._memory.copy(target, part)
        if self.row.zeros:
            self._memory.release_zero_pages(target)
        return result


def count_tiles(needed_bytes: int, room_bytes: int) -> int:
    return max(math.ceil(needed_bytes / (_TILE_SHARE * max(room_bytes, MIB))), 2)


def _is_scattered(view: torch.Tensor) -> bool:
    return span_bytes(view) > max(2 * view.nbytes, FRAME_BYTES)
