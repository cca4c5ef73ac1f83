"""Chooses how many bytes of each storage leave memory in each idle stretch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from snugfit.plan.cover import Offer, cover, freed_bytes, trim
from snugfit.plan.graph import LayeredGraph, Window, build_graph
from snugfit.plan.records import Machine, Plan
from snugfit.plan.schedule import schedule
from snugfit.plan.simulator import simulate
from snugfit.trace.records import Trace

# Flash wears out, so a plan that writes 10% more has to be at least 1% faster.
_COST_OF_WRITES = 0.1

# How many times its own transfer time a move is given to hide behind compute.
_LEADS = (1.0, 4.0)


def make_plan(trace: Trace, machine: Machine, *, whole_tensors: bool = False) -> Plan:
    """The best plan found. It fits the machine's room in every layer where any plan can.

    `whole_tensors` forbids cutting a storage, to show what vTensors are worth.
    """
    graph = build_graph(trace)
    if graph.load_bytes.max(initial=0) <= machine.room_bytes:
        return Plan()

    def plan_with(lead: float) -> Plan:
        return schedule(graph, machine, _choose(graph, machine, lead, whole_tensors))

    best = plan_with(0.0)  # it writes the least
    frugal = simulate(trace, best, machine)
    best_cost = frugal.step_seconds
    if frugal.stall_seconds < 0.01 * frugal.step_seconds:
        return best
    for plan in map(plan_with, _LEADS):
        outcome = simulate(trace, plan, machine)
        extra = (outcome.written_bytes - frugal.written_bytes) / max(frugal.written_bytes, 1)
        cost = outcome.step_seconds * (1 + _COST_OF_WRITES * extra)
        if cost < best_cost:
            best, best_cost = plan, cost
    return best


def _choose(graph: LayeredGraph, machine: Machine, lead: float, whole_tensors: bool) -> list[int]:
    """The bytes that leave in each stretch: first the fewest writes, then the fewest reads."""
    stretches = graph.stretches
    deficit = graph.load_bytes - machine.room_bytes
    units = [s.size_bytes if whole_tensors else machine.frame_bytes for s in stretches]
    versions: defaultdict[int, list[int]] = defaultdict(list)
    for index, stretch in enumerate(stretches):
        if stretch.version is not None:
            versions[stretch.version].append(index)
    unchanging = [stretch.size_bytes if stretch.version is None else 0 for stretch in stretches]

    # Deficits are met from moves that compute can hide, and only then from moves that stall.
    rounds = [[graph.windows(stretch.start, stretch.stop) for stretch in stretches]]
    if lead:
        rounds.insert(0, _hidden_windows(graph, machine, lead))

    def per_stretch(windows: Sequence[list[Window]], most_bytes: Sequence[int]) -> list[Offer]:
        return [Offer(*fields) for fields in zip(windows, most_bytes, units, strict=True)]

    written: list[int] | None = None
    for windows in rounds:
        left = deficit - freed_bytes(per_stretch(windows, unchanging), unchanging, graph.layers)
        offers = [
            Offer(
                [w for i in group for w in windows[i]],
                stretches[group[0]].size_bytes,
                units[group[0]],
            )
            for group in versions.values()
        ]
        written = cover(left, offers, machine.reservation_bytes, written)
        if windows is rounds[0]:
            written = trim(left + machine.reservation_bytes, offers, written)

    on_drive = list(unchanging)
    for group, amount in zip(versions.values(), written or (), strict=True):
        for index in group:
            on_drive[index] = amount

    leaving: list[int] = []
    for windows in rounds:
        offers = per_stretch(windows, on_drive)
        leaving = cover(deficit, offers, machine.reservation_bytes, leaving)
        if windows is rounds[0]:
            leaving = trim(deficit + machine.reservation_bytes, offers, leaving)
    return leaving


def _hidden_windows(graph: LayeredGraph, machine: Machine, lead: float) -> list[list[Window]]:
    """What remains of each stretch once the storage has had time to leave and to return."""
    clock = graph.start_seconds
    columns = np.array(
        [
            (s.start, s.stop, s.size_bytes, s.version is not None, s.needed_again)
            for s in graph.stretches
        ],
        dtype=np.int64,
    ).reshape(-1, 5)
    start, stop, size, is_written, is_read = columns.T
    gone_at = clock[start] + lead * is_written * size / machine.write_bytes_per_second
    recalled_at = clock[stop] - lead * is_read * size / machine.read_bytes_per_second
    first = np.maximum(np.searchsorted(clock, gone_at), start)
    last = np.minimum(np.searchsorted(clock, recalled_at, side="right") - 1, stop)
    return [graph.windows(a, b) for a, b in zip(first.tolist(), last.tolist(), strict=True)]
