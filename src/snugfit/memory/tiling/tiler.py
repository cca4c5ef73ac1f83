"""Tiles an operator that has run out of memory.

An operator is first tried whole. If it runs out of memory it has changed nothing yet, and its rule
cuts it. A tile that runs out of memory is cut in turn. Results start unbacked and only the current
tile is pinned, so the core evicts the rest like any idle memory.
"""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

import torch

from snugfit.errors import warn
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, Pinner, cause_of
from snugfit.memory.cpu.zero_pages import release_zero_pages, run_zeroed
from snugfit.memory.operands import are_ordinary, find_operands, span_bytes, tensors_in
from snugfit.memory.tiling.memory import SMALLEST_TILE_BYTES, TileMemory
from snugfit.memory.tiling.outs import TiledOutVariant
from snugfit.memory.tiling.recurrent import lstm, lstm_in_pieces
from snugfit.memory.tiling.rules import rule_for
from snugfit.memory.tiling.work import TiledWork, count_tiles
from snugfit.system.signals import Uninterrupted
from snugfit.torch_internals import BelowAutograd, OperatorInfo, is_ordinary, tensor_address

_MAX_REMEMBERED = 256


class Tiler:
    def __init__(self, core: Core, pinner: Pinner, limit_bytes: int) -> None:
        self.exact = True
        self.tiled_operators = 0
        # Where the last operator left results with autograd that it did not return.
        self.saved_addresses: list[int] = []
        self.memory = memory = TileMemory(core, pinner, limit_bytes)
        self.copy, self.unbacked_storage = memory.copy, memory.unbacked_storage
        self.unbacked_allocations = memory.unbacked_allocations
        self._core, self.pinner = core, pinner
        # For each call that ran out of memory: the room that it needed, and the room there was.
        self._failures: dict[OperatorInfo, dict[Hashable, tuple[int, int]]] = {}

    def known_need(self, info: OperatorInfo, args: tuple[Any, ...]) -> int:
        """The bytes needed by a like call that ran out of memory. 0 if there is more room now."""
        if info not in self._failures:
            return 0
        needed_bytes, room_bytes = self._failures[info].get(_signature(args), (0, 0))
        return needed_bytes if self.memory.room_bytes() < room_bytes + SMALLEST_TILE_BYTES else 0

    def takes_on(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        failure: CoreOutOfMemory,
    ) -> int:
        """The bytes needed by a call that has just run out of memory. 0 if tiles cannot help."""
        room_bytes = self.memory.room_bytes()
        needed_bytes = failure.needed_bytes - (self.memory.limit_bytes - room_bytes)
        if failure.errno or min(needed_bytes, room_bytes) < SMALLEST_TILE_BYTES:
            return 0
        if not rule_for(info) or not are_ordinary((*args, *kwargs.values())):
            return 0
        device, layout = kwargs.get("device"), kwargs.get("layout")
        if kwargs.get("pin_memory") or str(device or "cpu") != "cpu":  # tiles are joined on the CPU
            return 0
        if layout not in (None, torch.strided):
            return 0
        # It may have run out of memory before it allocated its results.
        operand_bytes = sum(find_operands(info, args, kwargs)[1][1::3])
        needed_bytes = max(needed_bytes, operand_bytes * 3 // 2)
        failures = self._failures.setdefault(info, {})
        if len(failures) > _MAX_REMEMBERED:
            failures.clear()
        failures[_signature(args)] = needed_bytes, room_bytes
        return needed_bytes

    def run_below_autograd(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs the program's own operator. Autograd records it as if it had run whole."""
        self.saved_addresses = []
        if rule_for(info) is lstm and len(args[0]) > 1:
            self.give_up_exactness(info.name)
            tiles = count_tiles(self.known_need(info, args), self.memory.room_bytes())
            with BelowAutograd(self._run_piece):
                result = lstm_in_pieces(info.run, args, tiles)
        else:
            with BelowAutograd(self.run):
                result = info.run(*args, **kwargs)
        self.tiled_operators += 1
        return result

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a bare kernel, whole if it fits."""
        if not (needed_bytes := self.known_need(info, args)):
            try:
                return self.pinner.run(info, args, kwargs)
            except OUT_OF_MEMORY as error:
                if not (needed_bytes := self.takes_on(info, args, kwargs, cause_of(error))):
                    raise
        return self.run_in_tiles(info, args, kwargs, needed_bytes, self.memory.room_bytes())

    def run_in_tiles(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        needed_bytes: int,
        room_bytes: int,
    ) -> Any:
        work = TiledOutVariant if info.resizes else TiledWork
        with all_or_nothing(info):
            return work(self, info, args, kwargs, needed_bytes, room_bytes).finish()

    def give_up_exactness(self, name: str) -> None:
        if self.exact:
            self.exact = False
            warn(
                f"The operator {name.lstrip('_')} does not fit in the budget, so it runs in tiles. "
                "Its results may differ from plain PyTorch's in their last bits. More memory or a "
                "smaller batch keeps them identical."
            )

    def _run_piece(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The workspace of each piece of an LSTM is kept for the backward pass: trim it."""
        if rule_for(info) is not lstm:
            return self.run(info, args, kwargs)
        zeroed = dataclasses.replace(info, run=lambda *args: run_zeroed(self._core, info, args, {}))
        result = self.pinner.run(zeroed, args, kwargs)
        release_zero_pages(self._core, info, result, self.memory.limit_bytes)
        if result[-1] is not None:
            self.saved_addresses += map(tensor_address, tensors_in(result))
        return result


def all_or_nothing(info: OperatorInfo) -> contextlib.AbstractContextManager[None]:
    """As in plain PyTorch, Ctrl-C must not leave an operator in place half applied."""
    return Uninterrupted() if info.writes else contextlib.nullcontext()


def _signature(argument: Any) -> Hashable:
    """What a call's need for memory depends on. Rates and other real numbers do not count."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype, span_bytes(argument) if is_ordinary(argument) else 0
    if isinstance(argument, list | tuple):
        return tuple(map(_signature, argument))
    return argument if isinstance(argument, int) else None
