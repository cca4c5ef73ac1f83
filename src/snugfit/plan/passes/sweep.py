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
from typing import NamedTuple

from snugfit.plan.passes.lineage import Lineage
from snugfit.plan.passes.timetable import Run, Timetable

# One drop adds or moves at most this many recomputations, which keeps planning time linear.
_MAX_RUNS_OF_DROP = 256

# A drop between two uses in the backward pass misses the peak, so it is priced this much higher.
_SHORT_GAP_FACTOR = 4.0


class Pricing(NamedTuple):
    """What a drop's price takes into account besides seconds a byte."""

    # Each recomputation that it moves sooner raises it by this share, for the room that this takes.
    move_markup: float = 0.0
    # It is divided by this power of the slots until the value is back.
    distance_power: float = 0.0


def sweep(
    table: Timetable,
    lineage: Lineage,
    seconds: Sequence[float],
    pricing: Pricing,
    *,
    max_seconds: float,
    max_runs: int,
) -> None:
    """Leaves no excess in the table. What drops cannot free within these bounds goes to moves."""
    _Sweep(table, lineage, seconds, pricing).run(max_seconds - table.seconds(seconds), max_runs)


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
        self, table: Timetable, lineage: Lineage, seconds: Sequence[float], pricing: Pricing
    ) -> None:
        self._table, self._lineage, self._seconds, self._pricing = table, lineage, seconds, pricing
        made_bytes = sum(lineage.sizes[value] for made in lineage.outputs for value in made)
        mean = sum(seconds) / max(made_bytes, 1)
        self._ways = _Way(0), _Way(mean), _Way(math.inf), _Way(mean, True), _Way(math.inf, True)

        self._heap: list[tuple[float, int]] = []  # prices and values
        self._prices: dict[int, float] = {}  # by value: that of its one valid entry in the heap
        self._failures: dict[int, int] = {}  # by value: how many ways have not fitted
        self._waiting: list[int] = []  # to be queued in the next slot that is over the room
        self._stuck: list[tuple[int, int]] = []  # a heap of what could not be dropped, by next use
        self._swapped: set[int] = set()  # left to moves
        # By operator: the values whose price includes it, and falls once it is recomputed.
        self._dependents: defaultdict[int, list[int]] = defaultdict(list)

    def run(self, seconds_left: float, max_runs: int) -> None:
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
                may_drop = seconds_left >= 0 and table.run_count < max_runs
                if may_drop and (seconds := self._drop_cheapest(slot)) is not None:
                    seconds_left -= seconds
                elif may_drop and changes > retried_at and self._failures:
                    retried_at = changes
                    self._retry()
                    continue
                else:
                    self._give_up(slot)
                changes += 1
                if changes > retried_at * 9 // 8:
                    retried_at = changes
                    self._retry()

    def _give_up(self, slot: int) -> None:
        """Leaves the slot's excess to moves. What they write makes room wherever else it is idle.

        State goes first, since it is idle for most of the step, and then the values needed last.
        """
        table = self._table
        operands_excess = table.operands_excess(slot)
        table.swap_state(int(table.excess[slot]) - operands_excess)
        while self._stuck and table.excess[slot] > operands_excess:
            _, value = heapq.heappop(self._stuck)
            start, use = table.gap(value, slot)
            if use and slot < use and self._is_candidate(value, slot):
                self._swapped.add(value)
                table.leave_to_moves(start, use - use % 2, self._lineage.sizes[value])
        table.leave_to_moves(slot, slot + 1, max(int(table.excess[slot]), 0))

    def _retry(self) -> None:
        """What did not fit may do so in the room made since. Distances have grown, too."""
        for value in (*self._failures, *(self._prices if self._pricing.distance_power else ())):
            self._queue(value)
        self._failures.clear()

    def _is_candidate(self, value: int, slot: int) -> bool:
        is_free = self._table.free_from[value] <= slot and value not in self._swapped
        return is_free and self._table.is_resident(value, slot)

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
            if not self._is_candidate(value, slot):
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
                heapq.heappush(self._stuck, (-use, value))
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
            else:
                heapq.heappush(self._stuck, (-use, value))
        return None

    def _price(self, value: int, slot: int, drop: _Drop) -> float:
        """In seconds a byte, and above 0. The operator's other outputs are dropped with it."""
        table, (back, maker), freed_bytes = self._table, drop.added[0], 1
        for other in self._lineage.outputs[maker]:
            if other == value or table.free_from[other] <= slot < table.ends[other]:
                freed_bytes += self._lineage.sizes[other]
        price = (drop.seconds + 1e-9) / freed_bytes
        price *= 1 + self._pricing.move_markup * len(drop.removed)
        return price / math.pow(back - slot, self._pricing.distance_power)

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
