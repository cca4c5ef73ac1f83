"""Finds chains: runs of operators whose intermediates need never be whole.

A storage can be deferred if the operators that write and read it all stream through it. Those that
write it then do not run. Each that reads it ends a chain, and runs them a tile at a time. An end
can also write its result over an operand that is not read again, its donor.

The rewritten trace has the same indexes. In it a deferred storage takes no room, and an end reads
what its chain reads.
"""

import bisect
import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from snugfit.plan.records import Chains, Defer, Machine, ProductCut, RunTiled
from snugfit.trace.records import Operator, Phase, RowCut, Trace
from snugfit.units import MIB

# A smaller storage is not worth a chain: nor is one below this share of the room.
_MIN_BYTES, _MIN_SHARE = 8 * MIB, 1 / 24

# A tile of this size stays in the cache from one operator to the next.
_TILE_BYTES = 4 * MIB

# A product is slower in small tiles. With one, tiles take this share of the room that its chain's
# inputs and result leave.
_PRODUCT_TILE_SHARE = 0.6

# A longer chain is split. Its tiles would cost more in calls than they save in memory.
_MAX_STAGES = 32

# What a chain adds: for each operator in each tile, and to copy its result together.
_CALL_SECONDS, _COPY_SECONDS_PER_BYTE = 150e-6, 0.1e-9


class _Policy(NamedTuple):
    min_bytes: int  # of a storage that is deferred, or is a donor
    min_costly_bytes: float  # of one for which a product is cut, or work is done twice


def propose_chains(trace: Trace, machine: Machine) -> Iterator[Chains]:
    """A few alternatives, from those that cost least time to those that save most room."""
    largest = max((op.cut.result_bytes for op in trace.operators if op.cut), default=0)
    small = max(_MIN_BYTES, int(_MIN_SHARE * machine.room_bytes))
    if largest < small:
        return
    large = max(largest // 2, small)
    seen: list[object] = [{}]
    for policy in (
        (large, math.inf),
        (small, math.inf),
        (large, large),
        (small, large),
        (small, small),
    ):
        chains = find_chains(trace, machine, *policy)
        if chains.links not in seen:
            seen.append(chains.links)
            yield chains


def find_chains(trace: Trace, machine: Machine, min_bytes: int, min_costly_bytes: float) -> Chains:
    return _Finder(trace, machine, _Policy(min_bytes, min_costly_bytes)).find()


def without_products(trace: Trace, products: Collection[object]) -> Trace:
    """These products can then be part of no chain."""
    operators = (
        dataclasses.replace(op, cut=None) if op.cut and op.cut.product in products else op
        for op in trace.operators
    )
    return dataclasses.replace(trace, operators=tuple(operators))


class _Finder:
    def __init__(self, trace: Trace, machine: Machine, policy: _Policy) -> None:
        self._trace, self._machine, self._policy = trace, machine, policy
        self._operators, self._storages = _apart_from_accumulation(trace), trace.storages
        self._readers: defaultdict[int, list[int]] = defaultdict(list)  # by storage, in order
        self._writers: defaultdict[int, list[int]] = defaultdict(list)
        for index, operator in enumerate(trace.operators):
            for storage in dict.fromkeys(operator.reads):
                self._readers[storage].append(index)
            for storage in dict.fromkeys(operator.writes):
                self._writers[storage].append(index)
        # A trial of a product must not push out state that would have to be written.
        self._trial_room_bytes = machine.room_bytes
        if machine.allowed_bytes_per_second < math.inf:
            self._trial_room_bytes -= sum(
                storage.size_bytes
                for index, storage in enumerate(trace.storages)
                if storage.last_index is None and (storage.changing or index in self._writers)
            )
        # A step's first result shows its size, and only then is its program chosen.
        self._first = next((at for at, op in enumerate(trace.operators) if op.writes), 0)
        self._deferred: set[int] = set()  # storages
        self._needed_until: dict[int, int] = {}  # by storage: how long a dropped one depends on it

    def find(self) -> Chains:
        made = {s for op in self._operators if op.cut for s in op.writes}
        self._deferred = set(filter(self._can_defer, made))
        for storage in sorted(self._deferred, key=lambda s: self._writers[s][-1]):
            if len(self._recipe(self._writers[storage][-1])) >= _MAX_STAGES:
                self._deferred.remove(storage)
        while unfit := self._unfit():
            self._deferred -= unfit
        ends = {
            reader: self._recipe(reader)
            for storage in self._deferred
            for reader in self._readers[storage]
            if not self._is_deferred(reader)
        }
        donors = self._choose_donors(ends)
        return self._rewrite({index: [index] for index in donors} | ends, donors)

    # Which storages are deferred

    def _can_defer(self, storage: int) -> bool:
        record, readers = self._storages[storage], self._readers[storage]
        writers = self._writers[storage]
        if record.first_index is None or record.last_index is None or not readers:
            return False
        if writers[0] <= self._first or writers[0] != record.first_index:
            return False
        size_bytes = self._bytes(storage)
        is_costly = len(readers) > 1 or any(
            (cut := self._operators[index].cut) and cut.product for index in (*writers, *readers)
        )
        return (
            size_bytes >= (self._policy.min_costly_bytes if is_costly else self._policy.min_bytes)
            and all(self._makes_only(index, storage) for index in writers)
            and all(self._streams(index, storage, size_bytes) for index in (*writers, *readers))
        )

    def _makes_only(self, index: int, storage: int) -> bool:
        operator = self._operators[index]
        return bool(operator.cut and operator.cut.result_bytes and operator.writes == (storage,))

    def _streams(self, index: int, storage: int, size_bytes: int) -> bool:
        operator = self._operators[index]
        if not operator.cut or (operator.cut.product and not self._may_cut_product(operator)):
            return False
        pairs = zip(operator.operands, operator.cut.stream_bytes, strict=True)
        return all(size == size_bytes for operand, size in pairs if operand == storage)

    def _may_cut_product(self, operator: Operator) -> bool:
        """If it does not fit whole it is tiled anyway. Otherwise its trial has to fit."""
        size_bytes = sum(self._bytes(s) for s in {*operator.reads, *operator.writes})
        tile_bytes = sum(map(self._bytes, operator.writes)) // 2
        return operator.tiled or size_bytes + tile_bytes <= self._trial_room_bytes

    def _unfit(self) -> set[int]:
        """Deferred storages that would keep more alive than they save, or whose inputs change."""
        unfit: set[int] = set()
        self._needed_until = {}
        for storage in sorted(self._deferred, key=lambda s: -self._writers[s][-1]):
            until = self._last_index(storage)
            kept_bytes = 0
            for index in self._writers[storage]:
                for operand in set(self._operators[index].reads):
                    if operand not in self._deferred:
                        if self._is_written(operand, index, until):
                            unfit.add(storage)
                        if self._own_last_index(operand) < until:
                            kept_bytes += self._bytes(operand)
                    self._need(operand, until)
            is_saved = len(self._readers[storage]) > 1
            if kept_bytes + is_saved > self._bytes(storage):
                unfit.add(storage)
            for reader in self._readers[storage]:
                if not self._is_deferred(reader) and self._parts(self._recipe(reader)) < 2:
                    unfit.add(storage)
        return unfit

    def _is_deferred(self, index: int) -> bool:
        return not self._deferred.isdisjoint(self._operators[index].writes)

    def _recipe(self, end: int) -> list[int]:
        """The deferred operators that an end runs, and the end itself."""
        found, pending = {end}, [end]
        while pending:
            index = pending.pop()
            operator = self._operators[index]
            for storage in self._deferred.intersection((*operator.reads, *operator.writes)):
                earlier = {writer for writer in self._writers[storage] if writer < index} - found
                found |= earlier
                pending += earlier
        return sorted(found)

    def _inputs(self, recipe: list[int]) -> list[int]:
        reads = (storage for index in recipe for storage in self._operators[index].reads)
        return [storage for storage in dict.fromkeys(reads) if storage not in self._deferred]

    # Which ends have a donor

    def _choose_donors(self, ends: dict[int, list[int]]) -> dict[int, int]:
        """By operator. A donor is dropped, so what it was made from must stay while it lives."""
        last_reads = {s: readers[-1] for s, readers in self._readers.items() if readers}
        for end, recipe in ends.items():
            for storage in self._inputs(recipe):
                last_reads[storage] = max(last_reads[storage], end)
        donors: dict[int, int] = {}
        sources: dict[int, list[int]] = {}  # by donor: the storages that would restore it
        for index, operator in enumerate(self._operators):
            cut, recipe = operator.cut, ends.get(index, [index])
            if not cut or cut.result_bytes < self._policy.min_bytes or self._is_deferred(index):
                continue
            is_new = len(operator.writes) == 1 and self._writers[operator.writes[0]][0] == index
            if index <= self._first or not is_new or (cut.product and index not in ends):
                continue
            for donor in operator.reads:
                if last_reads[donor] != index or not self._can_donate(donor, cut, recipe):
                    continue
                maker = self._writers[donor][0]
                inputs = self._inputs(ends.get(maker, [maker]))
                inputs = [root for storage in inputs for root in sources.get(storage, [storage])]
                until = self._own_last_index(donor)
                kept_bytes = sum(self._bytes(s) for s in inputs if self._last_index(s) < until)
                changes = any(self._is_written(storage, maker, until) for storage in inputs)
                if not changes and 4 * kept_bytes <= cut.result_bytes:
                    donors[index], sources[donor] = donor, inputs
                    for storage in inputs:
                        self._need(storage, until)
                    break
        return donors

    def _can_donate(self, donor: int, cut: RowCut, recipe: list[int]) -> bool:
        record, writers = self._storages[donor], self._writers[donor]
        if donor in self._deferred or record.last_index is None or len(writers) != 1:
            return False
        maker, (result,) = self._operators[writers[0]], self._operators[recipe[-1]].writes
        is_recomputable = donor in maker.results or bool(maker.cut and maker.cut.result_bytes)
        return (
            is_recomputable
            and record.first_index == writers[0] > self._first
            and record.size_bytes == self._storages[result].size_bytes
            and all(self._streams(index, donor, cut.result_bytes) for index in recipe)
        )

    # The rewritten trace

    def _rewrite(self, ends: dict[int, list[int]], donors: dict[int, int]) -> Chains:
        operators, storages = list(self._operators), list(self._storages)
        links: dict[int, Defer | RunTiled] = {}
        cuts: set[ProductCut] = set()
        for storage in self._deferred:
            first = storages[storage].first_index
            until = self._last_index(storage)
            storages[storage] = dataclasses.replace(
                storages[storage], size_bytes=1, last_index=first, saved_only_from=None
            )
            for index in self._writers[storage]:
                operator = operators[index]
                holds = (
                    slot
                    for slot, operand in enumerate(operator.operands)
                    if operand in self._inputs([index]) and self._own_last_index(operand) < until
                )
                links[index] = Defer(tuple(holds))
                seconds = operator.seconds - _kernel_seconds(operator) + _CALL_SECONDS
                operators[index] = Operator(operator.name, seconds, phase=operator.phase)

        for end, recipe in ends.items():
            operators[end], tiles = self._fuse(recipe, has_donor=end in donors)
            slot = self._operators[end].operands.index(donors[end]) if end in donors else None
            links[end] = RunTiled(tiles, slot)
            for operator in map(self._operators.__getitem__, recipe):
                if operator.cut and operator.cut.product and not operator.tiled:
                    cuts.add(ProductCut(operator.cut.product, self._parts(recipe), tiles))

        for storage, until in self._needed_until.items():
            if storage not in self._deferred and self._own_last_index(storage) < until:
                storages[storage] = dataclasses.replace(
                    storages[storage], last_index=until, saved_only_from=None
                )
        for end, donor in donors.items():
            storages[donor] = dataclasses.replace(storages[donor], last_index=end)
        trace = dataclasses.replace(
            self._trace, operators=tuple(operators), storages=tuple(storages)
        )
        recorded = frozenset(self._writers[donor][0] for donor in donors.values())
        return Chains(trace, dict(sorted(links.items())), recorded, frozenset(cuts))

    def _fuse(self, recipe: list[int], *, has_donor: bool) -> tuple[Operator, int]:
        """The chain as one operator, and its number of tiles."""
        stages = [self._operators[index] for index in recipe]
        end, cuts = stages[-1], [stage.cut for stage in stages if stage.cut]
        live_bytes = self._live_bytes(recipe)
        tiles = max(cut.result_bytes for cut in cuts) // _TILE_BYTES
        if any(cut.tile_share for cut in cuts):
            whole_bytes = sum(map(self._bytes, (*self._inputs(recipe), *end.writes)))
            spare_bytes = _PRODUCT_TILE_SHARE * (self._machine.room_bytes - whole_bytes)
            tiles = min(tiles, math.ceil(live_bytes / max(spare_bytes, 1)))
        tiles = min(max(tiles, 2), self._parts(recipe))

        seconds = (
            _CALL_SECONDS * tiles * len(stages) + _COPY_SECONDS_PER_BYTE * cuts[-1].result_bytes
        )
        for stage, cut in zip(stages, cuts, strict=True):
            seconds += _kernel_seconds(stage) * (1 + (tiles - 1) * cut.tile_share)
        workspace_bytes = live_bytes // tiles
        workspace_bytes -= self._storages[end.writes[0]].size_bytes if has_donor else 0
        is_new = bool(end.writes) and self._storages[end.writes[0]].first_index == recipe[-1]
        is_recomputable = is_new and end.with_grad and cuts[-1].result_bytes
        fused = dataclasses.replace(
            end,
            seconds=end.seconds - _kernel_seconds(end) + seconds,
            kernel_seconds=seconds,
            reads=tuple(self._inputs(recipe)),
            workspace_bytes=workspace_bytes,
            results=end.writes if is_recomputable else (),
            tiled=False,
            result_layouts=(),  # it no longer takes as long as others with its name and layouts
        )
        return fused, tiles

    def _live_bytes(self, recipe: list[int]) -> int:
        """The most that a chain's intermediates and its result would take at once, as one tile."""
        end = self._operators[recipe[-1]]
        live: set[int] = set()
        max_bytes = 0
        for index in reversed(recipe):
            operator = self._operators[index]
            live.update(self._deferred.intersection(operator.reads), operator.writes)
            born = [s for s in operator.writes if self._storages[s].first_index == index]
            if operator is end:
                live.difference_update(set(end.writes).difference(born))
            max_bytes = max(max_bytes, sum(map(self._bytes, live)))
            live.difference_update(born)
        return max_bytes

    # Facts about storages

    def _parts(self, recipe: list[int]) -> int:
        return math.gcd(*(cut.parts for index in recipe if (cut := self._operators[index].cut)))

    def _bytes(self, storage: int) -> int:
        """Without any rounding up, and with the pages of zeros that it has given back."""
        record = self._storages[storage]
        maker = None if record.first_index is None else self._operators[record.first_index]
        if maker and maker.cut and maker.writes == (storage,):
            return maker.cut.result_bytes
        return record.size_bytes

    def _is_written(self, storage: int, after: int, until: int) -> bool:
        writers = self._writers.get(storage, [])
        return bisect.bisect_right(writers, after) < bisect.bisect_right(writers, until)

    def _own_last_index(self, storage: int) -> int:
        last_index = self._storages[storage].last_index
        return len(self._operators) if last_index is None else last_index

    def _last_index(self, storage: int) -> int:
        return max(self._own_last_index(storage), self._needed_until.get(storage, 0))

    def _need(self, storage: int, until: int) -> None:
        self._needed_until[storage] = max(self._needed_until.get(storage, 0), until)


def _apart_from_accumulation(trace: Trace) -> list[Operator]:
    """Autograd adds to a gradient in place only if nothing else, such as the tape, has held it."""
    adding = (op for op in trace.operators if op.name == "add_" and op.phase is Phase.BACKWARD)
    sums = {storage for operator in adding for storage in operator.writes}
    return [
        op
        if not op.cut or op.phase is not Phase.BACKWARD or sums.isdisjoint(op.reads + op.writes)
        else dataclasses.replace(op, cut=None)
        for op in trace.operators
    ]


def _kernel_seconds(operator: Operator) -> float:
    return min(operator.kernel_seconds or operator.seconds, operator.seconds)
