"""Chooses what to drop and when to make it again, by playing the step through.

Whenever a layer would not fit, the value goes that frees the most bytes for the longest time per
second of replay. Its price includes the absent values that it depends on, and those that depend on
it, which is what spaces the kept values out as checkpoints. The rule is after Dynamic Tensor
Rematerialization (Kirisame et al.), but it knows each next use, where that has to guess.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snugfit.plan.passes.lineage import Lineage, Value
from snugfit.trace.records import Trace

# A plan that replays for longer than this many steps is thrashing.
_MAX_STEPS_OF_REPLAY = 3

# A price counts at most this many absent values on each side, which keeps planning time in bounds.
_HORIZON_VALUES = 100

_NEVER = 2**62


class Run(NamedTuple):
    """An operator runs: the step's own, or a replay before the step's layer."""

    layer: int
    operator: int
    made: tuple[Value, ...] = ()  # by a replay
    consumed: tuple[Value, ...] = ()

    @property
    def is_replay(self) -> bool:
        return self.layer != self.operator


@dataclass(frozen=True)
class DropSchedule:
    runs: list[Run]
    drops: dict[int, list[Value]]  # by the index of the run that they precede
    overflow_bytes: int  # the most by which a run still does not fit
    seconds: float  # of the replays


@dataclass(frozen=True)
class Loads:
    """The bytes that stay resident if nothing is dropped. Unchanging ones count while in use."""

    before: list[int]  # each layer
    during: list[int]
    unchanging: frozenset[int]


def measure_loads(trace: Trace, lineage: Lineage) -> Loads:
    layers = len(trace.operators)
    written = {index for operator in trace.operators for index in operator.writes}
    unchanging = frozenset(
        index
        for index, storage in enumerate(trace.storages)
        if storage.persistent and not storage.changing and index not in written
    )
    kept_until = {v.storage: v.needed_until for v in lineage.values if not v.recomputable}
    change, born = np.zeros((2, layers + 2), dtype=np.int64)
    for index, storage in enumerate(trace.storages):
        if index not in unchanging:
            last_index = layers if storage.last_index is None else storage.last_index
            change[storage.first_index or 0] += storage.size_bytes
            change[max(last_index, kept_until.get(index, -1)) + 1] -= storage.size_bytes
            if storage.first_index is not None:
                born[storage.first_index] += storage.size_bytes
    live = np.cumsum(change)
    during = [
        int(live[layer])
        + operator.workspace_bytes
        + sum(trace.storages[i].size_bytes for i in unchanging.intersection(operator.reads))
        * (not operator.tiled)
        for layer, operator in enumerate(trace.operators)
    ]
    return Loads((live - born).tolist(), during, unchanging)


def choose_drops(
    trace: Trace, lineage: Lineage, loads: Loads, room_bytes: int, caution: float
) -> DropSchedule | None:
    """None if it thrashes. `caution` weighs the absent values that depend on the one to drop."""
    return _Greedy(trace, lineage, loads, room_bytes, caution).play()


class _Greedy:
    def __init__(
        self, trace: Trace, lineage: Lineage, loads: Loads, room_bytes: int, caution: float
    ) -> None:
        self._trace, self._lineage, self._loads = trace, lineage, loads
        self._room_bytes, self._caution = room_bytes, caution
        self._seconds = [operator.recompute_seconds for operator in trace.operators]
        self._replay_seconds = 0.0
        self._layer = 0
        self._dropped: set[Value] = set()  # the program has them, without their bytes
        self._spare: set[Value] = set()  # a replay made them, and the program has them no more
        self._extra_bytes = 0  # the spare less the dropped

        self._runs: list[Run] = []
        self._first_runs: list[int] = []  # of each layer
        self._last_runs: dict[Value, int] = {}  # that used it
        self._drops: defaultdict[int, list[Value]] = defaultdict(list)
        self._overflow_bytes = 0

        # By value, for those that can go: seconds per byte, at least, and the next use, at most.
        self._prices = np.full(len(lineage.values), np.inf)
        self._next_uses = np.zeros(len(lineage.values))

    def play(self) -> DropSchedule | None:
        loosening, ending = defaultdict(list), defaultdict(list)
        for value in self._lineage.values:
            if value.droppable_from is not None and value.droppable_from <= value.last_index:
                loosening[value.droppable_from].append(value)
                ending[value.last_index].append(value)

        max_seconds = _MAX_STEPS_OF_REPLAY * sum(self._seconds)
        for layer, inputs in enumerate(self._lineage.inputs):
            self._layer = layer
            self._first_runs.append(len(self._runs))
            for value in loosening.get(layer, ()):
                self._add_candidate(value)
            if self._dropped and not self._dropped.isdisjoint(inputs):
                self._restore(inputs)
                if self._replay_seconds > max_seconds:
                    return None
            self._make_room(self._loads.during[layer], set(inputs))
            self._run(Run(layer, layer))
            for value in ending.get(layer, ()):
                self._prices[value.index] = np.inf
                if value in self._dropped:
                    self._dropped.remove(value)
                    self._extra_bytes += value.size_bytes
        return DropSchedule(
            self._runs, dict(self._drops), self._overflow_bytes, self._replay_seconds
        )

    def _is_absent(self, value: Value) -> bool:
        if value.last_index >= self._layer:
            return value in self._dropped
        return value.recomputable and value not in self._spare

    def _restore(self, wanted: list[Value]) -> None:
        """Replays what is missing in its first order. The values that it still needs cannot go."""
        inputs, outputs = self._lineage.inputs, self._lineage.outputs
        makers = sorted(self._missing_makers(wanted))
        waiting: defaultdict[Value, int] = defaultdict(int)
        for values in (wanted, *(inputs[maker] for maker in makers)):
            for value in values:
                waiting[value] += 1

        for maker in makers:
            operator = self._trace.operators[maker]
            made = tuple(filter(self._is_absent, outputs[maker]))
            changed = [v for v in inputs[maker] if v.storage in operator.writes]
            consumed = tuple(changed) if all(waiting[v] == 1 for v in changed) else ()
            sizes = self._trace.storages
            needed_bytes = (
                operator.workspace_bytes
                + sum(sizes[index].size_bytes for index in set(operator.writes))
                + sum(v.size_bytes for v in inputs[maker] if v.storage in self._loads.unchanging)
                - sum(value.size_bytes for value in consumed)
            )
            if self._trace.restore_seconds_per_byte:
                needed_bytes += sum(value.size_bytes for value in made if value in self._dropped)
            self._make_room(self._loads.before[self._layer] + needed_bytes, waiting)
            self._run(Run(self._layer, maker, made, consumed))
            self._replay_seconds += self._seconds[maker]

            for value in consumed:
                self._take_away(value)
            for value in made:
                self._extra_bytes += value.size_bytes
                self._dropped.remove(value) if value in self._dropped else self._spare.add(value)
                self._add_candidate(value)
            for value in inputs[maker]:
                waiting[value] -= 1
                if not waiting[value]:
                    del waiting[value]
                if self._prices[value.index] < np.inf:
                    self._add_candidate(value)  # less depends on it now
            self._discard_useless([*inputs[maker], *made], waiting)
        self._discard_useless(sorted(self._spare, key=lambda value: value.index), waiting)

    def _missing_makers(self, values: list[Value], max_values: float = math.inf) -> set[int]:
        makers: set[int] = set()
        pending = list(values)
        while pending and len(makers) < max_values:
            value = pending.pop()
            if value.maker is not None and value.maker not in makers and self._is_absent(value):
                makers.add(value.maker)
                pending += self._lineage.inputs[value.maker]
        return makers

    def _discard_useless(self, values: list[Value], locked: dict[Value, int]) -> None:
        for value in values:
            if (
                value in self._spare
                and value not in locked
                and self._dependents(value, 0)[1] == _NEVER
            ):
                self._drop(value)

    def _make_room(self, load_bytes: int, locked: set[Value] | dict[Value, int]) -> None:
        if load_bytes + self._extra_bytes <= self._room_bytes:
            return
        candidates = np.flatnonzero(self._prices < np.inf)
        scores = self._prices[candidates] / np.maximum(
            self._next_uses[candidates] - self._layer + 1, 1
        )
        appraised: set[Value] = set()
        while (short_bytes := load_bytes + self._extra_bytes - self._room_bytes) > 0:
            best = int(scores.argmin()) if len(scores) else None
            if best is None or scores[best] == np.inf:
                self._overflow_bytes = max(self._overflow_bytes, short_bytes)
                return
            value = self._lineage.values[candidates[best]]
            if value in locked:
                scores[best] = np.inf
            elif value in appraised:
                self._drop(value)
                scores[best] = np.inf
                appraised.clear()
            else:  # its price was a lower bound, and another may be cheaper after all
                scores[best] = self._appraise(value)
                appraised.add(value)

    def _add_candidate(self, value: Value) -> None:
        assert value.maker is not None
        self._prices[value.index] = self._seconds[value.maker] / value.size_bytes
        self._next_uses[value.index] = min(self._next_use(value), 2 * len(self._seconds))

    def _appraise(self, value: Value) -> float:
        assert value.maker is not None
        dependent_seconds, next_use = self._dependents(value, _HORIZON_VALUES)
        next_use = min(next_use, self._next_use(value))
        if next_use == _NEVER:
            return 0.0
        makers = self._missing_makers(self._lineage.inputs[value.maker], _HORIZON_VALUES)
        makers.add(value.maker)
        seconds = sum(self._seconds[maker] for maker in makers) + self._caution * dependent_seconds
        self._prices[value.index] = price = seconds / value.size_bytes
        self._next_uses[value.index] = next_use
        return price / (next_use - self._layer + 1)

    def _next_use(self, value: Value) -> int:
        index = bisect.bisect_left(value.uses, self._layer)
        return value.uses[index] if index < len(value.uses) else _NEVER

    def _dependents(self, value: Value, max_values: int) -> tuple[float, int]:
        """Of the absent values that are made from this one: their seconds, and their first use.

        Once it has found one that is used, it looks at no more than `max_values`.
        """
        layer, seconds, first_use = self._layer, 0.0, _NEVER
        seen, pending = {value}, [value]
        while pending:
            if len(seen) > max_values and first_use != _NEVER:
                break
            for child in pending.pop().children:
                if child.needed_until >= layer and child not in seen and self._is_absent(child):
                    seen.add(child)
                    pending.append(child)
                    seconds += self._seconds[child.maker or 0]
                    if child in self._dropped:
                        first_use = min(first_use, self._next_use(child))
        return seconds, first_use

    def _drop(self, value: Value) -> None:
        """It goes as early as it could have, which leaves more room for moves."""
        after = self._last_runs[value] + 1
        if value not in self._spare:
            after = max(after, self._first_runs[value.droppable_from or 0])
            self._dropped.add(value)
        self._drops[after].append(value)
        self._take_away(value)

    def _take_away(self, value: Value) -> None:
        self._spare.discard(value)
        self._extra_bytes -= value.size_bytes
        self._prices[value.index] = np.inf

    def _run(self, run: Run) -> None:
        made = run.made if run.is_replay else self._lineage.outputs[run.operator]
        for value in (*self._lineage.inputs[run.operator], *made):
            self._last_runs[value] = len(self._runs)
        self._runs.append(run)
        if not run.is_replay:
            for value in self._lineage.inputs[run.operator]:
                if self._prices[value.index] < np.inf:
                    self._next_uses[value.index] = 2 * len(self._seconds)
