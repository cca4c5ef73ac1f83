"""A chain of calls that runs a tile at a time, so that its intermediates are never whole."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from snugfit.memory.recompute.calls import Call, Operand, Value, bytes_of
from snugfit.memory.tiling.cuts import even_bounds
from snugfit.memory.tiling.memory import TileMemory
from snugfit.memory.tiling.rows import Rows, View
from snugfit.torch_internals import Handler, OperatorInfo, switched

Storages = Mapping[Value, torch.UntypedStorage]


class Stage(NamedTuple):
    """One call. A tensor among its arguments is an `Operand`, or the program's own tensor."""

    info: OperatorInfo
    args: list[Any]
    kwargs: dict[str, Any]
    switches: list[Any]
    rows: Rows
    may_round: bool = False  # it does not fit whole, so its tiles need not keep the bits


class _Earlier(NamedTuple):
    """An argument that an earlier stage of the chain gives."""

    stage: int
    operand: Operand  # with no source


class Tile(NamedTuple):
    """From one of a chain's parts up to another."""

    start: int
    stop: int
    parts: int

    def of(self, length: int) -> tuple[int, int]:
        """Its start and its length, in a dimension of this length."""
        return length * self.start // self.parts, length * (self.stop - self.start) // self.parts


def tiles_of(parts: int, count: int) -> list[Tile]:
    return [Tile(*pair, parts) for pair in itertools.pairwise(even_bounds(parts, count))]


@dataclass(frozen=True)
class Chain:
    stages: list[Stage]  # in order. The last is the chain's end
    inputs: set[Value]  # all that it reads and does not compute
    tiles: list[Tile]

    @classmethod
    def ending_in(
        cls, end: Stage, deferred: Callable[[Value], Stage | None], count: int
    ) -> "Chain":
        """`deferred` gives the stage that a value is still waiting for."""
        stages: list[Stage] = []
        _append(end, deferred, stages, {})
        sources = (arg.source for stage in stages for arg in stage.args if isinstance(arg, Operand))
        inputs = {source for source in sources if isinstance(source, Value)}
        parts = math.gcd(*(stage.rows.parts for stage in stages))
        fewest = max(-(-stage.rows.min_parts * parts // stage.rows.parts) for stage in stages)
        return cls(stages, inputs, tiles_of(parts, min(count, parts // fewest) or 1))

    def only_streams(self, value: Value) -> bool:
        """Whether each tile reads just its own bytes of an input."""
        return all(
            view.stream_bytes == value.size_bytes
            for stage in self.stages
            for at, view in stage.rows.views.items()
            if isinstance(operand := stage.args[at], Operand) and operand.source is value
        )

    def prepare(self, tile: Tile, storages: Storages, run: Handler) -> tuple[Any, ...]:
        """Runs a tile of every stage but the last, and returns the last one's arguments."""
        made: dict[int, torch.UntypedStorage] = {}
        last_uses = {earlier.stage: index for index, earlier in self._reads()}
        for index, stage in enumerate(self.stages):
            args = list(stage.info.complete(tuple(stage.args)))
            for at, view in stage.rows.views.items():
                args[at] = _tile_of(args[at], view, tile, storages, made)
            for at, argument in stage.rows.changes.items():
                args[at] = argument
            if index == len(self.stages) - 1:
                break
            if stage.info.writes:
                first = stage.args[0]
                if not isinstance(first, _Earlier) or last_uses[first.stage] > index:
                    args[0] = args[0].clone()  # it is still needed as it was
            made = {earlier: kept for earlier, kept in made.items() if last_uses[earlier] > index}
            made[index] = _run(stage, tuple(args), run).untyped_storage()
        return tuple(args)

    def finish(
        self,
        tile: Tile,
        args: tuple[Any, ...],
        run: Handler,
        into: torch.Tensor,
        memory: TileMemory,
    ) -> None:
        """Runs a tile of the last stage. Unless that works in place, it is copied to `into`."""
        part = _run(self.stages[-1], args, run)
        if not self.stages[-1].info.writes:
            target = bytes_of(into.untyped_storage()).narrow(0, *tile.of(into.nbytes))
            memory.copy(target, bytes_of(part.untyped_storage()))

    def _reads(self) -> Iterator[tuple[int, _Earlier]]:
        for index, stage in enumerate(self.stages):
            yield from ((index, arg) for arg in stage.args if isinstance(arg, _Earlier))


class ChainCall(Call):
    """A chain on the tape. It is recomputed in tiles too, from the chain's own inputs."""

    __slots__ = ("_chain", "_dtype", "_memory")

    def __init__(self, chain: Chain, dtype: torch.dtype, order: int, memory: TileMemory) -> None:
        super().__init__(chain.stages[-1].info, (), {}, {}, order)
        self._chain, self._dtype, self._memory, self.inputs = chain, dtype, memory, chain.inputs

    def run_again(
        self, storages: Storages, run: Handler, wanted: object = None
    ) -> Mapping[int, torch.Tensor]:
        chain, memory = self._chain, self._memory
        with memory.unbacked_allocations():
            result = torch.empty(chain.stages[-1].rows.shape, dtype=self._dtype, device="cpu")
        for tile in chain.tiles:
            chain.finish(tile, chain.prepare(tile, storages, run), run, result, memory)
        return {0: result}


def _append(
    stage: Stage,
    deferred: Callable[[Value], Stage | None],
    stages: list[Stage],
    indexes: dict[Value, int],
) -> int:
    """Adds a stage, after the deferred ones that it streams. Returns its index."""
    args = list(stage.args)
    for at, view in stage.rows.views.items():
        if isinstance(args[at], Operand) and isinstance(value := args[at].source, Value):
            earlier = deferred(value) if view.stream_bytes == value.size_bytes else None
            if earlier:
                if value not in indexes:
                    indexes[value] = _append(earlier, deferred, stages, indexes)
                args[at] = _Earlier(indexes[value], args[at]._replace(source=None))
    stages.append(stage._replace(args=args))
    return len(stages) - 1


def _run(stage: Stage, args: tuple[Any, ...], run: Handler) -> torch.Tensor:
    with switched("cpu", stage.switches):
        result = run(stage.info, args, stage.kwargs)
    part: torch.Tensor = result[0] if stage.rows.is_reduced else result
    return part.contiguous()


def _tile_of(
    argument: Any, view: View, tile: Tile, storages: Storages, made: dict[int, torch.UntypedStorage]
) -> torch.Tensor:
    start, shape = 0, view.shape
    if view.is_cut:
        start, length = tile.of(shape[0])
        start, shape = start * view.strides[0], (length, *shape[1:])
    if isinstance(argument, torch.Tensor):
        return argument.as_strided(shape, view.strides, argument.storage_offset() + start)
    if isinstance(argument, _Earlier):
        storage, start, argument = made[argument.stage], 0, argument.operand
    elif isinstance(argument.source, Value):
        storage, start = storages[argument.source], argument.offset + start
    else:
        storage, _ = argument.source()
    tensor = torch.empty(0, dtype=argument.dtype, device="cpu")
    return tensor.set_(storage, start, shape, view.strides)
