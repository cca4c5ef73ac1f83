"""A chain of calls that runs a tile at a time, so that its intermediates are never whole."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from snugfit.memory.recompute.calls import Call, Operand, Value, bytes_of
from snugfit.memory.tiling.cuts import even_bounds
from snugfit.memory.tiling.ground import Ground
from snugfit.memory.tiling.rows import Rows, View
from snugfit.torch_internals import Handler, OperatorInfo, operator_named, switched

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

    def prepare(self, tile: Tile, storages: Storages, ground: Ground) -> tuple[Any, ...]:
        """Runs a tile of every stage but the last, and returns the last one's arguments."""
        made: dict[int, torch.UntypedStorage] = {}
        last_uses = {earlier.stage: index for index, earlier in self._reads()}
        for index, stage in enumerate(self.stages):
            args = list(stage.info.complete(tuple(stage.args)))
            places = {at: _place_of(args[at], storages, made) for at in stage.rows.views}
            cut = functools.partial(_tiles_of, places, stage.rows.views, tile)
            tiles = ground.reaching((place.memory for place in places.values()), cut)
            for at, argument in (*tiles.items(), *stage.rows.changes.items()):
                args[at] = argument
            del places, cut, tiles
            if index == len(self.stages) - 1:
                break
            if stage.info.writes:
                first = stage.args[0]
                if not isinstance(first, _Earlier) or last_uses[first.stage] > index:
                    # It is still needed as it was.
                    args[0] = ground.run(operator_named("aten::clone"), (args[0],), {})
            made = {earlier: kept for earlier, kept in made.items() if last_uses[earlier] > index}
            made[index] = _run(stage, tuple(args), ground).untyped_storage()
        return tuple(args)

    def finish(self, tile: Tile, args: tuple[Any, ...], into: torch.Tensor, ground: Ground) -> None:
        """Runs a tile of the last stage. Unless that works in place, it is copied to `into`."""
        part = _run(self.stages[-1], args, ground)

        def ends() -> tuple[torch.Tensor, torch.Tensor]:
            target = bytes_of(into.untyped_storage()).narrow(0, *tile.of(into.nbytes))
            return target, bytes_of(part.untyped_storage())

        if not self.stages[-1].info.writes:
            ground.copy(*ground.reaching((into, part), ends))

    def _reads(self) -> Iterator[tuple[int, _Earlier]]:
        for index, stage in enumerate(self.stages):
            yield from ((index, arg) for arg in stage.args if isinstance(arg, _Earlier))


class ChainCall(Call):
    """A chain on the tape. It is recomputed in tiles too, from the chain's own inputs."""

    __slots__ = ("_chain", "_dtype", "_ground")

    def __init__(self, chain: Chain, dtype: torch.dtype, order: int, ground: Ground) -> None:
        super().__init__(chain.stages[-1].info, (), {}, {}, order)
        self._chain, self._dtype, self._ground, self.inputs = chain, dtype, ground, chain.inputs

    def run_again(
        self, storages: Storages, run: Handler, wanted: object = None
    ) -> Mapping[int, torch.Tensor]:
        chain, ground = self._chain, self._ground
        result = ground.new_result(chain.stages[-1].rows.shape, self._dtype)
        for tile in chain.tiles:
            chain.finish(tile, chain.prepare(tile, storages, ground), result, ground)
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


def _run(stage: Stage, args: tuple[Any, ...], ground: Ground) -> torch.Tensor:
    with switched(ground.device.type, stage.switches):
        result = ground.run(stage.info, args, stage.kwargs)
    part: torch.Tensor = result[0] if stage.rows.is_reduced else result
    return part if part.is_contiguous() else ground.reaching([part], part.contiguous)


class _Place(NamedTuple):
    """Where an operand lies."""

    memory: torch.UntypedStorage | torch.Tensor  # the program's own tensor, if it is not taped
    offset: int
    dtype: torch.dtype
    is_whole: bool = True  # and not only the tile at hand


def _place_of(argument: Any, storages: Storages, made: dict[int, torch.UntypedStorage]) -> _Place:
    if isinstance(argument, torch.Tensor):
        return _Place(argument, int(argument.storage_offset()), argument.dtype)
    if isinstance(argument, _Earlier):
        return _Place(made[argument.stage], 0, argument.operand.dtype, is_whole=False)
    if isinstance(argument.source, Value):
        return _Place(storages[argument.source], argument.offset, argument.dtype)
    storage, offset = argument.source()
    return _Place(storage, offset, argument.dtype)


def _tiles_of(
    places: Mapping[int, _Place], views: Mapping[int, View], tile: Tile
) -> dict[int, torch.Tensor]:
    tiles = {}
    for at, (memory, offset, dtype, is_whole) in places.items():
        shape, strides = views[at][:2]
        if views[at].is_cut:
            start, length = tile.of(shape[0])
            offset, shape = offset + is_whole * start * strides[0], (length, *shape[1:])
        if isinstance(memory, torch.Tensor):
            tiles[at] = memory.as_strided(shape, strides, offset)
        else:
            tensor = torch.empty(0, dtype=dtype, device=memory.device)
            tiles[at] = tensor.set_(memory, offset, shape, strides)
    return tiles
