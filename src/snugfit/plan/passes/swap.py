"""Chooses how many bytes of each storage leave memory in each idle interval."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from snugfit.plan.graph import LayeredGraph, build_graph
from snugfit.plan.passes.cover import EvictionCandidate, cover, freed_bytes, trim
from snugfit.plan.passes.schedule import schedule
from snugfit.plan.records import Machine, Plan
from snugfit.trace.records import Trace


def plan_moves(trace: Trace, machine: Machine, *, whole_tensors: bool = False) -> Plan:
    """Moves that fit the machine's room in every layer where any moves can.

    Writes cost time and wear flash, so it first chooses the fewest bytes to put on the drive. Among
    those it then chooses the fewest to take out of memory, since each has to be read again.
    `whole_tensors` forbids cutting a storage, to show what vTensors are worth.
    """
    graph = build_graph(trace)
    deficit = graph.load_bytes - machine.room_bytes
    if deficit.max(initial=0) <= 0:
        return Plan()

    def choose(deficit: NDArray[np.int64], candidates: list[EvictionCandidate]) -> list[int]:
        amounts = cover(deficit, candidates, machine.reservation_bytes)
        return trim(deficit + machine.reservation_bytes, candidates, amounts)

    intervals = [
        EvictionCandidate(
            graph.windows(interval.start, interval.stop),
            interval.size_bytes,
            interval.size_bytes if whole_tensors else machine.frame_bytes,
        )
        for interval in graph.intervals
    ]
    # What never changes is on the drive already. The rest is written once per version.
    on_drive = [
        interval.size_bytes if interval.version is None else 0 for interval in graph.intervals
    ]
    groups = _by_version(graph)
    versions = [
        intervals[group[0]]._replace(windows=[w for i in group for w in intervals[i].windows])
        for group in groups
    ]
    written = choose(deficit - freed_bytes(intervals, on_drive, graph.layers), versions)
    for group, amount in zip(groups, written, strict=True):
        for index in group:
            on_drive[index] = amount

    backed = [
        candidate._replace(max_bytes=amount)
        for candidate, amount in zip(intervals, on_drive, strict=True)
    ]
    return schedule(graph, machine, choose(deficit, backed))


def _by_version(graph: LayeredGraph) -> list[list[int]]:
    groups: defaultdict[int, list[int]] = defaultdict(list)
    for index, interval in enumerate(graph.intervals):
        if interval.version is not None:
            groups[interval.version].append(index)
    return list(groups.values())
