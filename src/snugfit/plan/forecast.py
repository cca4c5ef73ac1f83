"""What one step would cost in other rooms than the one that it was traced in."""

import dataclasses
import statistics
from collections.abc import Sequence

from snugfit.plan.passes.costs import need_bytes
from snugfit.trace.records import Operator, Trace
from snugfit.units import MIB

# Tiles need this much room to run in, or this share of their whole operator if that is more.
_TILING_ROOM_BYTES = 64 * MIB
_TILING_SHARE = 1 / 8


def typical(traces: Sequence[Trace]) -> Trace:
    """The last of these, with each operator's mean time over those that have the same operators."""
    last = traces[-1]
    names = [operator.name for operator in last.operators]
    alike = [t.operators for t in traces if [operator.name for operator in t.operators] == names]
    operators = tuple(
        dataclasses.replace(calls[-1], seconds=statistics.fmean(call.seconds for call in calls))
        for calls in zip(*alike, strict=True)
    )
    return Trace(operators, last.storages)


def in_room(trace: Trace, room_bytes: int) -> Trace:
    """As it would be traced there: what does not fit is tiled, and so is not recomputed."""
    operators = tuple(
        dataclasses.replace(operator, results=(), tiled=True)
        if need_bytes(trace, operator) > room_bytes
        else operator
        for operator in trace.operators
    )
    return Trace(operators, trace.storages)


def untiled_room_bytes(trace: Trace) -> int:
    """The least room in which every operator runs whole."""
    return max((need_bytes(trace, operator) for operator in trace.operators), default=0)


def smallest_room_bytes(trace: Trace) -> int:
    def min_bytes(operator: Operator) -> int:
        whole_bytes = need_bytes(trace, operator)
        tiled_bytes = max(int(_TILING_SHARE * whole_bytes), _TILING_ROOM_BYTES)
        return min(whole_bytes, tiled_bytes) if operator.tileable else whole_bytes

    return max(map(min_bytes, trace.operators), default=0)
