"""Drops activations with no plan, when an allocation would otherwise write to the drive.

The value goes that is cheapest to recompute for its size, and furthest from the operator at hand.
Its price includes its absent neighbours, which spaces the kept values out as checkpoints. The rule
is after Dynamic Tensor Rematerialization (Kirisame et al.).
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator

from snugfit.memory.recompute.calls import Call, Value
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.units import MIB

# Each request costs a search, so it frees this much more than was asked for, or this share.
_EXTRA_BYTES, _EXTRA_SHARE = 2 * MIB, 1 / 32

# A price counts at most this many absent values on each side.
_HORIZON_VALUES = 200

# Once recomputing has taken this many times the forward pass, swapping is the lesser evil.
_MAX_FORWARD_PASSES = 6

_CALL_SECONDS = 1e-4  # besides its kernel


class Greedy:
    """For one step. It runs on the fault server's thread, while the step's waits."""

    def __init__(self, tape: Tape, saved: SavedTensors) -> None:
        self.has_dropped = False
        self._tape, self._saved = tape, saved
        self._capacity_bytes = 0  # the most that the tape's values have had in memory

    def free(self, wanted_bytes: int) -> None:
        tape = self._tape
        if tape.recomputed_seconds > _MAX_FORWARD_PASSES * tape.recorded_seconds:
            return
        values = tape.resident_values()
        self._capacity_bytes = max(self._capacity_bytes, sum(v.size_bytes for v in values))
        wanted_bytes += max(_EXTRA_BYTES, int(_EXTRA_SHARE * self._capacity_bytes))
        in_use = set().union(*tape.in_use)

        # A score is a lower bound until it has been worked out since the last drop.
        drops = 0
        heap = [(self._score(v, [v]), v.block, -1, v) for v in values if v not in in_use]
        heapq.heapify(heap)
        while heap and wanted_bytes > 0:
            _, block, scored_at, value = heapq.heappop(heap)
            if scored_at == drops:
                if tape.drop(value):
                    wanted_bytes, drops = wanted_bytes - value.size_bytes, drops + 1
                    self.has_dropped = True
            elif scored_at >= 0 or self._saved.is_saved_only(block):
                run = [value, *_absent(value, _parents), *_absent(value, _children)]
                # A longer run could not be restored in one pass, and would be recomputed often.
                if sum(v.size_bytes for v in run if v.dropped) < self._capacity_bytes:
                    heapq.heappush(heap, (self._score(value, run), block, drops, value))

    def _score(self, value: Value, run: list[Value]) -> float:
        if value.call is None:
            return math.inf
        seconds = sum(call.seconds + _CALL_SECONDS for call in {v.call for v in run} if call)
        distance = abs(self._tape.clock - value.call.order) + 1
        return seconds / value.size_bytes / math.sqrt(distance)


def _parents(value: Value) -> Iterable[Value]:
    return value.call.inputs if value.call else ()


def _children(value: Value) -> Iterator[Value]:
    calls: Iterable[Call] = filter(None, [user() for user in value.users])
    return filter(None, [output() for call in calls for _, output in call.outputs])


def _absent(start: Value, neighbours: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found: set[Value] = set()
    pending = [start]
    while pending and len(found) < _HORIZON_VALUES:
        for value in neighbours(pending.pop()):
            if value not in found and value.storage() is None:
                found.add(value)
                pending.append(value)
    return found
