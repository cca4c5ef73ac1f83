"""When each operator is recomputed, and the memory that follows from that alone.

Time is counted in slots. The operators are taken in groups of `stride`: slot `2g + 1` runs group
`g`, and slot `2g` runs the recomputations before it, in their first order. A recomputation makes
all of its operator's outputs again. So each of them is absent from its last use before that slot,
and there is no separate choice of what to drop.

Invariant: a value that is used after the program has freed it is recomputed between the two.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from operator import mul

import numpy as np

from snugfit.plan.graph import Column
from snugfit.plan.passes.costs import Loads, need_bytes
from snugfit.plan.passes.lineage import Lineage
from snugfit.trace.records import Trace

Run = tuple[int, int]  # a slot, and the operator that is recomputed in it

# Where a value's residency changes: it leaves at the first slot, is back at the second, and so on.
# A stay within one slot is left out, and counts towards that slot's scratch.
Edges = tuple[int, ...]

# A slot with more runs than this is crowded: its scratch is not worked out again at each change.
_MAX_EXACT_RUNS = 64


class Timetable:
    def __init__(
        self, trace: Trace, lineage: Lineage, loads: Loads, room_bytes: int, stride: int
    ) -> None:
        self.stride = stride
        self._room_bytes = room_bytes
        self._state_bytes = loads.state_bytes  # that is not left to moves yet
        self.slots: list[tuple[int, ...]] = [()] * len(trace.operators)  # by operator, in order
        self.run_count = 0
        self.abandoned: set[int] = set()  # values dropped after their last use
        self._trace, self._lineage, self._unchanging = trace, lineage, loads.unchanging
        self._edges: dict[int, Edges] = {}
        self._runs_in: defaultdict[int, list[int]] = defaultdict(list)  # by slot
        self._max_exact_runs = _MAX_EXACT_RUNS if stride == 1 else 0

        # By slot: the bytes over the room, and how much of that is its runs' scratch.
        starts = np.arange(0, len(trace.operators), stride)
        pairs = loads.before[starts], np.maximum.reduceat(loads.during, starts)
        self.excess: Column = np.stack(pairs, axis=1).ravel() - room_bytes
        self._scratch = [0] * len(self.excess)
        self.swapped = np.zeros_like(self.excess)  # left to moves, and so not in the excess

        # By value: the first slot in which the program has freed it, the first in which it can be
        # absent, and its uses from there on.
        numbers = list(range(len(self.excess) + 3))  # shared, which saves an object a value
        self.ends = [numbers[last // stride * 2 + 2] for last in lineage.last_indexes]
        self.free_from = self.ends.copy()
        self.uses: defaultdict[int, list[int]] = defaultdict(list)
        droppable_from = lineage.droppable_from
        for value, index in droppable_from.items():
            self.free_from[value] = numbers[-(-index // stride) * 2]
        for index, operator in enumerate(trace.operators):
            for value in operator.reads:
                if droppable_from.get(value, index + 1) <= index:
                    self.uses[value].append(numbers[index // stride * 2 + 1])

    def runs(self) -> list[Run]:
        return sorted((slot, index) for index, slots in enumerate(self.slots) for slot in slots)

    def seconds(self, recompute_seconds: Sequence[float]) -> float:
        total: float = sum(map(mul, map(len, self.slots), recompute_seconds))
        return total

    def repeats(self) -> float:
        """How many times an operator is recomputed, in the mean over those that are."""
        return self.run_count / max(len(self.slots) - self.slots.count(()), 1)

    def is_resident(self, value: int, slot: int) -> bool:
        edges = self._edges.get(value)
        return slot < self.ends[value] if edges is None else not bisect_right(edges, slot) % 2

    def gap(self, value: int, slot: int) -> tuple[int, int | None]:
        """The slot after the value's last use before this one, and its next use."""
        uses = self.uses.get(value, ())
        at = bisect_left(uses, slot)
        start = self.free_from[value]
        return max(start, uses[at - 1] + 1) if at else start, uses[at] if at < len(uses) else None

    def roomiest_slot(self, start: int, last: int) -> int:
        """The slot for recomputing with the most room, after `start` and up to `last`."""
        return last - 2 * int(self.excess[last:start:-2].argmin())

    def leave_to_moves(self, start: int, stop: int, size_bytes: int) -> None:
        """Counts on the swap pass to have so many more bytes out of memory in these slots."""
        self.excess[start:stop] -= size_bytes
        self.swapped[start:stop] += size_bytes

    def swap_state(self, size_bytes: int) -> None:
        """Leaves up to so many more bytes of the state to moves, throughout the step."""
        size_bytes = max(min(size_bytes, self._state_bytes), 0)
        self._state_bytes -= size_bytes
        self.leave_to_moves(0, len(self.excess), size_bytes)

    def operands_excess(self, slot: int) -> int:
        """By how much the largest of the slot's own operators is over the room on its own."""
        first = slot // 2 * self.stride
        operators = self._trace.operators[first : first + self.stride] if slot % 2 else ()
        needs = (need_bytes(self._trace, operator) for operator in operators)
        return max(max(needs, default=0) - self._room_bytes, 0)

    def correct(self, slots: Column, load_bytes: Column) -> bool:
        """Takes in exact loads, and the slot of each. Returns whether any is over the room."""
        np.maximum.at(self.excess, slots, load_bytes - self._room_bytes - self.swapped[slots])
        return bool(self.excess.max() > 0)

    def abandon(self, value: int) -> None:
        """Drops a value that the program holds but does not use again."""
        self.abandoned.add(value)
        self._settle([value], (), (), must_fit=False)

    def change(self, added: Sequence[Run], removed: Sequence[Run]) -> bool:
        """Adds runs, all in one slot, and removes others.

        It changes nothing if that would take a slot over the room, or further over.
        """
        values = self._edit(added, removed)
        if self._settle(values, added, removed):
            return True
        self._edit(removed, added)
        return False

    def _edit(self, added: Sequence[Run], removed: Sequence[Run]) -> set[int]:
        """Returns the values whose residency may have changed."""
        lineage, slots, uses = self._lineage, self.slots, self.uses
        makers = lineage.makers
        values: set[int] = set()
        self.run_count += len(added) - len(removed)
        for slot, index in removed:
            self._runs_in[slot].remove(index)
            slots[index] = tuple([other for other in slots[index] if other != slot])
            values.update(lineage.outputs[index])
            for value in lineage.inputs[index]:
                if makers[value] is not None:
                    uses[value].remove(slot)
                    values.add(value)
        for slot, index in added:
            self._runs_in[slot].append(index)
            slots[index] = tuple(sorted((*slots[index], slot))) if slots[index] else (slot,)
            values.update(lineage.outputs[index])
            for value in lineage.inputs[index]:
                if makers[value] is not None:
                    insort(uses[value], slot)
                    values.add(value)
        return values

    def _settle(
        self,
        values: Iterable[int],
        added: Sequence[Run],
        removed: Sequence[Run],
        *,
        must_fit: bool = True,
    ) -> bool:
        """Brings `excess` up to date with these values, if they fit."""
        sizes, excess = self._lineage.sizes, self.excess
        changed: dict[int, Edges] = {}
        steps: defaultdict[int, int] = defaultdict(int)  # by slot: how the change of load changes
        for value in values:
            old, new = self._edges.get(value) or (self.ends[value],), self._find_edges(value)
            if old != new:
                changed[value] = new
                for edges, size_bytes in ((old, sizes[value]), (new, -sizes[value])):
                    for slot in edges:
                        steps[slot] += size_bytes
                        size_bytes = -size_bytes
        scratch = self._new_scratch(added, removed, changed)
        for slot, size_bytes in scratch.items():
            steps[slot] += size_bytes - self._scratch[slot]
            steps[slot + 1] -= size_bytes - self._scratch[slot]

        spans, start, more_bytes = [], 0, 0
        for slot in sorted(steps):
            if steps[slot]:
                if more_bytes and start < len(excess):
                    if more_bytes > 0 and must_fit and excess[start:slot].max() + more_bytes > 0:
                        return False
                    spans.append((start, slot, more_bytes))
                start, more_bytes = slot, more_bytes + steps[slot]
        for start, stop, more_bytes in spans:
            excess[start:stop] += more_bytes
        self._edges.update(changed)
        for slot, size_bytes in scratch.items():
            self._scratch[slot] = size_bytes
        return True

    def _find_edges(self, value: int) -> Edges:
        maker, end = self._lineage.makers[value], self.ends[value]
        assert maker is not None
        is_abandoned = value in self.abandoned
        if not self.slots[maker] and not is_abandoned:
            return (end,)
        uses, free_from = self.uses.get(value, ()), self.free_from[value]
        edges: Edges = ()
        start = -1  # of the stay that each recomputation ends
        for slot in (*self.slots[maker], len(self._scratch) + 2):
            if slot >= free_from:
                if start < end <= slot and not is_abandoned:
                    stop = end
                else:
                    at = bisect_left(uses, slot)
                    stop = max(uses[at - 1] + 1 if at else 0, free_from)
                if start < 0:
                    edges = (stop,)
                elif stop > start + 1:
                    edges += (start, stop)
                start = slot
        return edges

    def _new_scratch(
        self, added: Sequence[Run], removed: Sequence[Run], changed: Mapping[int, Edges]
    ) -> dict[int, int]:
        """By slot. In a crowded one it is an estimate, from the added runs alone."""
        slots = {slot for slot, _ in (*added[:1], *removed)}
        if self._max_exact_runs:
            for value in changed:
                slots.update(self.slots[self._lineage.makers[value] or 0])
        scratch = {}
        for slot in slots:
            if len(self._runs_in[slot]) <= self._max_exact_runs:
                scratch[slot] = self._scratch_bytes(slot, self._runs_in[slot], changed)
            elif added and slot == added[0][0]:
                own_bytes = self._scratch_bytes(slot, [index for _, index in added], changed)
                scratch[slot] = max(own_bytes, self._scratch[slot])
        return scratch

    def _scratch_bytes(self, slot: int, indexes: list[int], changed: Mapping[int, Edges]) -> int:
        """The most that these runs need at once, besides what stays resident after their slot."""
        lineage = self._lineage
        sizes, makers, storages = lineage.sizes, lineage.makers, lineage.storages
        is_copied = bool(self._trace.restore_seconds_per_byte)
        temporaries: set[int] = set()
        held_bytes = max_bytes = 0
        for index in sorted(indexes, reverse=True):
            own_bytes = max(self._trace.operators[index].workspace_bytes, 0)
            for value in lineage.inputs[index]:
                if makers[value] is None:
                    own_bytes += sizes[value] if value in self._unchanging else 0
                elif value not in temporaries and not self._stays(value, slot, changed):
                    temporaries.add(value)
                    held_bytes += sizes[value]
                    if storages[value] != value and lineage.last_indexes[value] == index:
                        own_bytes -= sizes[value]  # it is changed in place
            need_bytes = held_bytes + own_bytes
            for value in lineage.outputs[index]:
                if value in temporaries or (
                    slot >= self.free_from[value] and self._stays(value, slot, changed)
                ):
                    held_bytes -= sizes[value]
                    need_bytes += sizes[value] if is_copied and slot < self.ends[value] else 0
                else:
                    need_bytes += sizes[value]
            max_bytes = max(max_bytes, need_bytes)
        return max_bytes

    def _stays(self, value: int, slot: int, changed: Mapping[int, Edges]) -> bool:
        edges = changed.get(value) or self._edges.get(value)
        return slot < self.ends[value] if edges is None else not bisect_right(edges, slot) % 2
