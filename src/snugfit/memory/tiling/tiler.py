"""Decides when an operator is tiled, and runs its tiles.

An operator is first tried whole. If it is refused, it has done nothing yet, and its rule cuts it.
A tile that is refused is cut in turn. Results start unbacked, and only the tile at hand is pinned,
so the core moves the rest as it does any idle memory.
"""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from snugfit.errors import warn
from snugfit.memory.budget import AllocatorError
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, Pinner, cause_of
from snugfit.memory.operands import are_ordinary, find_operands, span_bytes
from snugfit.memory.tiling.rules import rule_for
from snugfit.memory.tiling.work import TiledWork
from snugfit.torch_internals import (
    BelowAutograd,
    OperatorInfo,
    is_ordinary,
    operator_named,
    tensor_address,
)
from snugfit.units import FRAME_BYTES, KIB, MIB

# An operator that needs less than this is refused because there is no room for anything.
_SMALLEST_TILE_BYTES = 8 * MIB

# A drive reads this much in one request about as fast as it does whole frames.
_RUN_BYTES = 128 * KIB

_MAX_REMEMBERED = 256


class Tiler:
    def __init__(self, core: Core, pinner: Pinner, limit_bytes: int) -> None:
        self.exact = True
        self.tiled_operators = 0
        self._core, self._pinner, self.limit_bytes = core, pinner, limit_bytes
        # For each refused call: the room that it needed, and the room that there was.
        self._refused: dict[OperatorInfo, dict[Hashable, tuple[int, int]]] = {}

    def known_need(self, info: OperatorInfo, args: tuple[Any, ...]) -> int:
        """The bytes that such a call was refused, if there is no more room now. Otherwise 0."""
        if info not in self._refused:
            return 0
        needed_bytes, room_bytes = self._refused[info].get(_signature(args), (0, 0))
        return needed_bytes if self._room_bytes() < room_bytes + _SMALLEST_TILE_BYTES else 0

    def takes_on(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        failure: CoreOutOfMemory,
    ) -> int:
        """The bytes that a refused call needs, if its tiles may fit. Otherwise 0."""
        room_bytes = self._room_bytes()
        needed_bytes = failure.needed_bytes - (self.limit_bytes - room_bytes)
        if failure.errno or min(needed_bytes, room_bytes) < _SMALLEST_TILE_BYTES:
            return 0
        if not rule_for(info) or not are_ordinary((*args, *kwargs.values())):
            return 0
        device, layout = kwargs.get("device"), kwargs.get("layout")
        if kwargs.get("pin_memory") or str(device or "cpu") != "cpu":  # tiles are joined on the CPU
            return 0
        if layout not in (None, torch.strided):
            return 0
        # It may have been refused before it asked for its results.
        operand_bytes = sum(find_operands(info, args, kwargs)[1][1::3])
        needed_bytes = max(needed_bytes, operand_bytes * 3 // 2)
        refused = self._refused.setdefault(info, {})
        if len(refused) > _MAX_REMEMBERED:
            refused.clear()
        refused[_signature(args)] = needed_bytes, room_bytes
        return needed_bytes

    def run_below_autograd(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """For the program's own operator, whose place in the graph must be as ever."""
        with BelowAutograd(self.run):
            result = info.run(*args, **kwargs)
        self.tiled_operators += 1
        return result

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a bare kernel, whole if it fits."""
        if not (needed_bytes := self.known_need(info, args)):
            try:
                return self._pinner.run(info, args, kwargs)
            except OUT_OF_MEMORY as error:
                if not (needed_bytes := self.takes_on(info, args, kwargs, cause_of(error))):
                    raise
        return TiledWork(self, info, args, kwargs, needed_bytes, self._room_bytes()).finish()

    def check_arguments(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Raises what the whole operator would before it allocates its result, and stops there."""
        try:
            self._core.fail_next_allocation(True)
            with contextlib.suppress(AllocatorError):
                info.run(*args, **kwargs)
        finally:
            self._core.fail_next_allocation(False)

    def copy(self, to: torch.Tensor, source: torch.Tensor) -> None:
        """Between tensors of one shape, however large, and however far apart their elements are."""
        spans = span_bytes(to) + span_bytes(source)
        if spans <= 2 * FRAME_BYTES or spans <= min(3 * to.nbytes, _SMALLEST_TILE_BYTES):
            self._pinner.run(operator_named("aten::copy_"), (to, source), {})
            return
        dim = max(
            range(to.dim()), key=lambda d: (to.shape[d] - 1) * (to.stride(d) + source.stride(d))
        )
        for halves in zip(to.chunk(2, dim), source.chunk(2, dim), strict=True):
            self.copy(*halves)

    def gather(self, to: torch.Tensor, view: torch.Tensor) -> None:
        """Copies a view with gaps. Long runs are read from where they are, and not their frames."""
        self._core.demote(tensor_address(view), span_bytes(view))  # results are written again
        if not to.is_contiguous() or not view[0].is_contiguous() or view[0].nbytes < _RUN_BYTES:
            self.copy(to, view)
            return
        for target, run in zip(to, view, strict=True):
            self._core.read_through(tensor_address(target), tensor_address(run), run.nbytes)

    def unbacked_storage(self, size_bytes: int) -> torch.UntypedStorage:
        with self.unbacked_allocations():
            return torch.UntypedStorage(size_bytes, device="cpu")

    @contextlib.contextmanager
    def unbacked_allocations(self) -> Iterator[None]:
        try:
            self._core.allocate_unbacked(True)
            yield
        finally:
            self._core.allocate_unbacked(False)

    def finish_tile(self, info: OperatorInfo, tile: torch.Tensor) -> None:
        if info.row.zeros:
            self._core.release_zero_pages(tensor_address(tile), span_bytes(tile) - FRAME_BYTES)

    def give_up_exactness(self, name: str) -> None:
        if self.exact:
            self.exact = False
            warn(
                f"The operator {name.lstrip('_')} does not fit in the budget, so it runs in tiles. "
                "Its results may differ from plain PyTorch's in their last bits. More memory or a "
                "smaller batch keeps them identical."
            )

    def _room_bytes(self) -> int:
        return int(self.limit_bytes - self._core.counters().fixed_bytes)


def _signature(argument: Any) -> Hashable:
    """What a call's need for memory depends on. Rates and other real numbers do not count."""
    if isinstance(argument, torch.Tensor):
        return argument.shape, argument.dtype, span_bytes(argument) if is_ordinary(argument) else 0
    if isinstance(argument, list | tuple):
        return tuple(map(_signature, argument))
    return argument if isinstance(argument, int) else None
