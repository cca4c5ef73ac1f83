"""Chooses how many bytes of each storage leave memory in each idle interval."""

import numpy as np

from snugfit.plan.graph import UNCHANGING, Column, LayeredGraph, build_graph
from snugfit.plan.passes.cover import EvictionCandidates, cover
from snugfit.plan.passes.schedule import schedule
from snugfit.plan.records import Machine, Plan
from snugfit.trace.records import Trace


def plan_moves(trace: Trace, machine: Machine, *, whole_tensors: bool = False) -> Plan:
    """Moves that fit the machine's room in every layer where any moves can.

    `whole_tensors` forbids cutting a storage, to show what vTensors are worth.
    """
    graph = build_graph(trace)
    if graph.load_bytes.max(initial=0) <= machine.room_bytes:
        return Plan()
    return schedule(graph, machine, _leaving_bytes(graph, machine, whole_tensors))


def _leaving_bytes(graph: LayeredGraph, machine: Machine, whole_tensors: bool) -> Column:
    """By interval.

    Writes cost time and wear flash, so it first chooses the fewest bytes to put on the drive. Among
    those it then chooses the fewest to take out of memory, since each has to be read again.
    """
    deficit = graph.load_bytes - machine.room_bytes
    windows, sizes = graph.all_windows(), graph.intervals.size_bytes
    units = sizes if whole_tensors else np.full_like(sizes, machine.frame_bytes)

    # What never changes is on the drive already. The rest is written once per version.
    is_unchanging = graph.intervals.version == UNCHANGING
    on_drive = sizes * is_unchanging
    _, firsts, versions = np.unique(graph.intervals.version, return_index=True, return_inverse=True)
    writable = EvictionCandidates(
        windows._replace(owner=versions[windows.owner]), (sizes - on_drive)[firsts], units[firsts]
    )
    unmet = deficit - windows.total(on_drive, graph.layers)
    on_drive += cover(unmet, writable, machine.reservation_bytes)[versions]
    return cover(deficit, EvictionCandidates(windows, on_drive, units), machine.reservation_bytes)
