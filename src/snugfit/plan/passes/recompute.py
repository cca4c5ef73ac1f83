"""Chooses what to drop, and when to recompute it.

It sweeps the step from its end to its start. Wherever the load is over the room, it drops the idle
value that costs the fewest seconds a byte to recompute just before its next use. Everything later
is settled by then, so that price is the true marginal cost. An absent input that is to be
recomputed later anyway costs nothing, if there is room to recompute it sooner and keep it. Where
there is not, it is recomputed twice, and that higher price is what leaves checkpoints standing.
"""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.plan.passes.costs import Loads, measure_loads
from snugfit.plan.passes.lineage import Lineage
from snugfit.plan.passes.pruning import prune
from snugfit.plan.passes.rewriting import rewrite
from snugfit.plan.passes.timetable import Run, Timetable
from snugfit.plan.records import Recomputation
from snugfit.trace.records import Trace

# A step with more operators than this is planned in about `_GROUPS` groups of them.
_MAX_UNGROUPED = 12_000
_GROUPS = 512

# Recomputing for longer than this many steps is thrashing, so moves take over from there.
_MAX_STEPS_OF_RECOMPUTING = 3

# One drop adds or moves at most this many recomputations, which keeps planning time linear.
_MAX_RUNS_OF_DROP = 256

# In crowded slots the timetable only estimates the load. Where the exact one is over the room, the
# sweep is repeated, up to so many times.
_MAX_CORRECTIONS = 5

# A drop between two uses in the backward pass misses the peak, so it is priced this much higher.
_SHORT_GAP_FACTOR = 4.0

# Each recomputation that a drop moves raises its price by this share, for the room that it takes.
# Neither value is always the better, so a step that is not grouped is planned with both.
_MOVE_MARKUPS = (0.002, 0.0)


@dataclass(frozen=True)
class Drops:
    recomputation: Recomputation | None  # None if nothing is dropped
    loads: Loads  # of the trace that results


def max_runs(operators: int) -> int:
    """About the most recomputations in a plan, which bounds the memory that planning takes."""
    return operators + min(2 * operators, 2000)


def plan_drops(
    trace: Trace, lineage: Lineage, seconds: Sequence[float], loads: Loads, room_bytes: int
) -> Drops:
    """Brings the trace's loads within the room, or as near to it as drops can.

    `seconds` is what it takes to recompute each operator.
    """
    count = len(trace.operators)
    stride = 1 if count <= _MAX_UNGROUPED else count // _GROUPS
    with_roots = measure_loads(trace, lineage.kept_until) if lineage.kept_until else loads
    step_seconds = max(sum(operator.seconds for operator in trace.operators), sum(seconds))

    def solve(table: Timetable, move_markup: float) -> Timetable:
        max_seconds = _MAX_STEPS_OF_RECOMPUTING * step_seconds - table.seconds(seconds)
        _Sweep(table, lineage, seconds, move_markup).run(max_seconds, max_runs(count))
        prune(table, lineage, seconds)
        return table

    def write_out(table: Timetable) -> Drops:
        runs = [(slot // 2 * stride, index) for slot, index in table.runs()]
        if not runs and not table.abandoned:
            return Drops(None, loads)
        rewritten = rewrite(trace, lineage, seconds, runs, table.abandoned)
        return Drops(rewritten, measure_loads(rewritten.trace))

    markups = _MOVE_MARKUPS if stride == 1 else _MOVE_MARKUPS[:1]
    table = min(
        (solve(Timetable(trace, lineage, with_roots, room_bytes, stride), m) for m in markups),
        key=lambda table: (table.room_bytes, table.seconds(seconds)),
    )
    for _ in range(_MAX_CORRECTIONS):
        drops = write_out(table)
        if not drops.recomputation:
            return drops
        slots = np.array(drops.recomputation.step_layers) // stride * 2 + 1
        slots[list(drops.recomputation.replays)] -= 1
        if not table.correct(slots, drops.loads.during):
            return drops
        del drops
        solve(table, markups[0])
    return write_out(table)


class _Way(NamedTuple):
    """Of recomputing a value. A drop tries them in turn, the cheapest first, until one fits."""

    # An input that costs less is recomputed again. A dearer one is moved sooner, or kept longer.
    max_seconds_per_byte: float
    is_early: bool = False  # in the slot with the most room, rather than just before its use


class _Drop(NamedTuple):
    """The changes to the timetable that take one value out of memory."""

    seconds: float
    added: list[Run]  # the first makes the value
    removed: list[Run]


class _Sweep:
    """A price may have risen, so it is worked out again when it comes to the top of the heap.

    Where it may have fallen, the value is queued again at a price of 0.
    """

    def __init__(
        self, table: Timetable, lineage: Lineage, seconds: Sequence[float], move_markup: float
    ) -> None:
        self._table, self._lineage = table, lineage
        self._seconds, self._move_markup = seconds, move_markup
        made_bytes = sum(lineage.sizes[value] for made in lineage.outputs for value in made)
        mean = sum(seconds) / max(made_bytes, 1)
        self._ways = _Way(0), _Way(mean), _Way(math.inf), _Way(mean, True), _Way(math.inf, True)

        self._heap: list[tuple[float, int]] = []  # prices and values
        self._prices: dict[int, float] = {}  # by value: that of its one valid entry in the heap
        self._failures: dict[int, int] = {}  # by value: how many ways have not fitted
        self._waiting: list[int] = []  # to be queued in the next slot that is over the room
        # By operator: the values whose price includes it, and falls once it is recomputed.
        self._dependents: defaultdict[int, list[int]] = defaultdict(list)

    def run(self, max_seconds: float, max_count: int) -> None:
        """It stops dropping once it has added `max_seconds`, or the table has `max_count` runs."""
        table, idle_before = self._table, self._idle_before()
        changes = retried_at = 0  # retries thin out as the changes add up
        for slot in reversed(range(len(table.excess))):
            self._waiting += idle_before.pop(slot + 1, ())
            if table.excess[slot] <= 0:
                continue
            for value in self._waiting:
                self._failures.pop(value, None)
                self._queue(value)
            self._waiting.clear()
            while table.excess[slot] > 0:
                may_drop = max_seconds >= 0 and table.run_count < max_count
                if may_drop and (seconds := self._drop_cheapest(slot)) is not None:
                    max_seconds -= seconds
                elif may_drop and changes > retried_at and self._failures:
                    retried_at = changes
                    self._retry()
                    continue
                else:
                    table.give_up(slot)
                changes += 1
                if changes > retried_at * 9 // 8:
                    retried_at = changes
                    self._retry()

    def _retry(self) -> None:
        """What did not fit may do so in the room that has been made since."""
        for value in self._failures:
            self._queue(value)
        self._failures.clear()

    def _idle_before(self) -> dict[int, list[int]]:
        """By slot: the values for which it ends an idle interval."""
        table = self._table
        found = defaultdict(list)
        for value, uses in table.uses.items():
            for slot in uses:
                found[slot].append(value)
        for value in self._lineage.droppable_from:
            end = min(table.ends[value], len(table.excess))
            if table.gap(value, end)[0] < end:
                found[end].append(value)
        return found

    def _queue(self, value: int, price: float = 0.0) -> None:
        self._prices[value] = price
        heapq.heappush(self._heap, (price, value))

    def _drop_cheapest(self, slot: int) -> float | None:
        """Returns the seconds that it adds, or None if nothing can be dropped."""
        table, heap, prices = self._table, self._heap, self._prices
        while heap:
            price, value = heapq.heappop(heap)
            if prices.get(value) != price:
                continue
            del prices[value]
            if slot < table.free_from[value] or not table.is_resident(value, slot):
                continue
            start, use = table.gap(value, slot)
            if use is None or slot < table.ends[value] <= use:
                table.abandon(value)
                return 0.0
            back = use - use % 2
            if back <= slot:
                self._waiting.append(value)
                continue

            failures = self._failures.get(value, 0)
            way = self._ways[failures]
            back = table.roomiest_slot(slot, back) if way.is_early else back
            drop = self._find_drop(value, back, way.max_seconds_per_byte)
            if not drop:
                self._failures.pop(value, None)
                continue
            price = self._price(value, slot, drop)
            price *= _SHORT_GAP_FACTOR if start > table.free_from[value] else 1
            if heap and (price, value) > heap[0]:
                self._queue(value, price)
                for _, index in drop.added[1:]:
                    if not table.slots[index]:
                        self._dependents[index].append(value)
            elif table.change(drop.added, drop.removed):
                self._failures.pop(value, None)
                for _, index in drop.added:
                    for other in filter(prices.get, self._dependents.pop(index, ())):
                        self._queue(other)
                return drop.seconds
            elif failures + 1 < len(self._ways):
                self._failures[value] = failures + 1
                self._queue(value)
        return None

    def _price(self, value: int, slot: int, drop: _Drop) -> float:
        """In seconds a byte, and above 0. The operator's other outputs are dropped with it."""
        table, freed_bytes = self._table, 1
        for other in self._lineage.outputs[drop.added[0][1]]:
            if other == value or table.free_from[other] <= slot < table.ends[other]:
                freed_bytes += self._lineage.sizes[other]
        return (drop.seconds + 1e-9) / freed_bytes * (1 + self._move_markup * len(drop.removed))

    def _find_drop(self, value: int, slot: int, max_seconds_per_byte: float) -> _Drop | None:
        """What it takes to make the value again in this slot. None if that is too much."""
        table, lineage, seconds = self._table, self._lineage, self._seconds
        makers, ends = lineage.makers, table.ends
        added: list[Run] = []
        removed: list[Run] = []
        total_seconds = 0.0
        seen: set[int] = set()
        pending = [value]
        while pending:
            wanted = pending.pop()
            index = makers[wanted]
            if index is None or index in seen or (added and table.is_resident(wanted, slot)):
                continue
            own_seconds = seconds[index]
            if slots := table.slots[index]:
                at = bisect_left(slots, slot)
                later = slots[at] if at < len(slots) else None
                if later == slot:
                    continue
                if own_seconds >= max_seconds_per_byte * lineage.sizes[wanted]:
                    if added and at and ends[wanted] <= slots[at - 1]:
                        continue  # a temporary, which is now kept until this slot
                    if later and not any(slot < ends[v] <= later for v in lineage.outputs[index]):
                        removed.append((later, index))
                        own_seconds = 0.0
            if len(added) == _MAX_RUNS_OF_DROP:
                return None
            seen.add(index)
            added.append((slot, index))
            total_seconds += own_seconds
            pending += lineage.inputs[index]
        return _Drop(total_seconds, added, removed) if added else None
