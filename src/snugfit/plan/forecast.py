"""What one step would cost in other rooms than the one that it was traced in."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from snugfit.plan.passes.costs import need_bytes
from snugfit.trace.records import Operator, Phase, Trace
from snugfit.units import MIB

# Tiles need this much room to run in, or this share of their whole operator if that is more.
_TILING_ROOM_BYTES = 64 * MIB
_TILING_SHARE = 1 / 8

UPDATE_COPIES = 2  # of a weight's size, that Adam makes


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


def updated_in_backward(trace: Trace) -> Trace | None:
    """As it would be if each gradient were used and freed when it is whole.

    None for a step whose gradients are accumulated, clipped or scaled, which rules that out.
    """
    operators, storages = list(trace.operators), list(trace.storages)
    phases = [phase for phase, _ in itertools.groupby(operator.phase for operator in operators)]
    if phases.count(Phase.BACKWARD) != 1 or phases[-1] is not Phase.UPDATE:
        return None
    end = next(at for at, operator in enumerate(operators) if operator.phase is Phase.UPDATE)
    made_at = {s: at for at, operator in enumerate(operators[:end]) for s in operator.writes}
    used = {s for operator in operators[end:] for s in (*operator.reads, *operator.writes)}
    gradients = {s for s in used & made_at.keys() if operators[made_at[s]].phase is Phase.BACKWARD}
    if any(storages[gradient].first_index is None for gradient in gradients):
        return None
    for at, operator in enumerate(operators[end:], start=end):
        if not gradients.isdisjoint(operator.writes):
            return None
        reads = tuple(storage for storage in operator.reads if storage not in gradients)
        operators[at] = dataclasses.replace(operator, reads=reads, cut=None, operands=())
    last_uses = {s: at for at, operator in enumerate(operators[:end]) for s in operator.reads}
    for gradient in gradients:
        at, size_bytes = (
            max(made_at[gradient], last_uses.get(gradient, 0)),
            storages[gradient].size_bytes,
        )
        storages[gradient] = dataclasses.replace(storages[gradient], last_index=at)
        workspace_bytes = max(operators[at].workspace_bytes, UPDATE_COPIES * size_bytes)
        operators[at] = dataclasses.replace(operators[at], workspace_bytes=workspace_bytes)
    return Trace(tuple(operators), tuple(storages))


def untiled_room_bytes(trace: Trace) -> int:
    """The least room in which every operator runs whole."""
    return max((need_bytes(trace, operator) for operator in trace.operators), default=0)


def smallest_room_bytes(trace: Trace) -> int:
    def min_bytes(operator: Operator) -> int:
        whole_bytes = need_bytes(trace, operator)
        tiled_bytes = max(int(_TILING_SHARE * whole_bytes), _TILING_ROOM_BYTES)
        return min(whole_bytes, tiled_bytes) if operator.tileable else whole_bytes

    return max(map(min_bytes, trace.operators), default=0)
