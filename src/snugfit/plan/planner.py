"""Finds the fastest plan whose writes are within the limit.

A plan is made in two parts. Dropping brings the step's need down to the room plus an allowance, and
moves take care of the rest. An allowance of 0 needs no writes, and one as large as the whole excess
needs no replays. The planner tries a few, and the simulator judges them.
"""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from snugfit.plan.passes.lineage import trace_lineage
from snugfit.plan.passes.recompute import DropSchedule, choose_drops, measure_loads
from snugfit.plan.passes.rewriting import rewrite
from snugfit.plan.passes.swap import plan_moves
from snugfit.plan.records import Machine, Plan
from snugfit.plan.simulator import Simulation, simulate
from snugfit.trace.records import Trace
from snugfit.units import MIB

# The allowances to try, as shares of the excess.
_SHARES = (1, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0)

# Where nothing may be written, it can pay to leave this much free for reading weights ahead.
_READ_AHEAD_BYTES = 32 * MIB

# See `choose_drops`. The first is mostly best. The others are tried where room is shortest.
_CAUTIONS = (0.25, 0.0, 1.0)

# A drive is less steady than a processor, and wears. So this share of the time that it spends
# writing counts against a plan, even where operators hide it.
_WRITING_PENALTY = 0.25

# Writes are predicted no better than this, so a smaller saving is worth no time.
_WRITES_TOLERANCE = 1.05

# The search ends once so many plans in a row are worse than the best.
_PATIENCE = 2


class Choice(NamedTuple):
    plan: Plan
    simulation: Simulation
    within_limit: bool
    needed_bytes: int = 0  # the allowance that its drops have left to moves


def make_plan(trace: Trace, machine: Machine, *, whole_tensors: bool = False) -> Plan:
    """Where no plan is within the limit, the one that writes least."""
    if all(storage.saved_only_from is None for storage in trace.storages):
        return plan_moves(trace, machine, whole_tensors=whole_tensors)
    return Planner(trace, whole_tensors=whole_tensors).choose(machine).plan


def planning_bytes(operators: int, storages: int) -> int:
    return 2 * MIB + 2000 * (operators + storages)


def is_within_limit(simulation: Simulation, machine: Machine) -> bool:
    allowed = machine.allowed_bytes_per_second
    wearing_bytes = machine.wearing_bytes(simulation.written_bytes)
    return allowed == math.inf or wearing_bytes <= allowed * simulation.step_seconds


def best_of(choices: list[Choice], machine: Machine) -> Choice:
    """The fastest of those within the limit, or else of those that write least."""

    def seconds(choice: Choice) -> float:
        wearing_bytes = machine.wearing_bytes(choice.simulation.written_bytes)
        writing_seconds = wearing_bytes / machine.write_bytes_per_second
        return choice.simulation.step_seconds + _WRITING_PENALTY * writing_seconds

    max_bytes = _WRITES_TOLERANCE * min(choice.simulation.written_bytes for choice in choices)
    frugal = [choice for choice in choices if choice.simulation.written_bytes <= max_bytes]
    return min([choice for choice in choices if choice.within_limit] or frugal, key=seconds)


class Planner:
    """Plans one step for any number of machines."""

    def __init__(self, trace: Trace, *, whole_tensors: bool = False) -> None:
        self._trace, self._whole_tensors = trace, whole_tensors
        self._lineage = trace_lineage(trace)
        self._loads = measure_loads(trace, self._lineage)

    @cached_property
    def peak_bytes(self) -> int:
        """The room in which the step needs no write and no replay."""
        return max(self._loads.during, default=0)

    def choose(self, machine: Machine) -> Choice:
        choices: list[Choice] = []
        for choice in self._choices(machine):
            choices.append(choice)
            best = best_of(choices, machine)
            if best.within_limit and not any(best is other for other in choices[-_PATIENCE:]):
                break
        return best

    def min_room_bytes(self, machine: Machine, unit_bytes: int = 4 * MIB) -> int:
        """About the least room in which a plan is within the machine's limit. One is, there."""

        def will_do(units: int) -> bool:
            other = dataclasses.replace(machine, room_bytes=units * unit_bytes)
            allowance_bytes = self._affordable_bytes(other)
            choice = self._try(other, allowance_bytes, must_fit=True)
            return choice is not None and choice.within_limit

        max_units = self.peak_bytes // unit_bytes + 1
        return bisect.bisect_left(range(max_units), True, key=will_do) * unit_bytes

    def _affordable_bytes(self, machine: Machine) -> int:
        """The allowance that the limit pays for. A byte over the room is written more than once."""
        seconds = sum(operator.seconds for operator in self._trace.operators)
        free_bytes = machine.gpu.host_bytes if machine.gpu else 0
        written_bytes = machine.allowed_bytes_per_second * seconds + free_bytes
        affordable_bytes = int(min(written_bytes / 2, self.peak_bytes))
        return affordable_bytes if affordable_bytes > 2 * machine.reservation_bytes else 0

    def _choices(self, machine: Machine) -> Iterator[Choice]:
        """From the most writes to the fewest."""
        excess_bytes = self.peak_bytes - machine.room_bytes
        affordable_bytes = self._affordable_bytes(machine)
        allowances = {max(int(share * excess_bytes), 0) for share in _SHARES}
        first = {affordable_bytes} if affordable_bytes < excess_bytes else set()
        first |= {a for a in allowances if a <= 2 * affordable_bytes}
        if excess_bytes > 0 and self._loads.unchanging and not affordable_bytes:
            first.add(-_READ_AHEAD_BYTES)

        tried = []
        for allowance_bytes in sorted(first, reverse=True):
            if choice := self._try(machine, allowance_bytes):
                tried.append(choice)
                yield choice
        if not any(choice.within_limit for choice in tried):
            # Dropping goes to any length for a layer that it cannot bring into the room.
            least = sorted(choice.needed_bytes for choice in tried)[:1]
            yield from self._frugal_choices(machine, allowances.union(least) - first)

    def _frugal_choices(self, machine: Machine, allowances: set[int]) -> Iterator[Choice]:
        """Where the limit cannot be met.

        Writes have a floor, such as the optimizer's state that does not fit. What is written anyway
        makes room too, so an allowance below the floor buys nothing with its replays.
        """
        floor_bytes = None
        for allowance_bytes in sorted(allowances, reverse=True):
            if not (choice := self._try(machine, allowance_bytes)):
                break
            yield choice
            written_bytes = choice.simulation.written_bytes
            if floor_bytes is not None and written_bytes >= floor_bytes > allowance_bytes:
                break
            floor_bytes = min(written_bytes, floor_bytes or written_bytes)
        if floor_bytes and (choice := self._try(machine, floor_bytes)):
            yield choice

    def _try(
        self, machine: Machine, allowance_bytes: int, *, must_fit: bool = False
    ) -> Choice | None:
        trace, room_bytes = self._trace, machine.room_bytes + allowance_bytes
        recomputation, needed_bytes = None, allowance_bytes
        if room_bytes < self.peak_bytes:
            schedules: list[DropSchedule] = []
            for caution in _CAUTIONS:
                if schedule := choose_drops(trace, self._lineage, self._loads, room_bytes, caution):
                    schedules.append(schedule)
                    if (allowance_bytes > 0 or must_fit) and not schedule.overflow_bytes:
                        break
            if not schedules:
                return None
            schedule = min(
                schedules, key=lambda schedule: (schedule.overflow_bytes, schedule.seconds)
            )
            if must_fit and schedule.overflow_bytes:
                return None
            needed_bytes += schedule.overflow_bytes
            if schedule.drops:
                recomputation = rewrite(trace, self._lineage, schedule)
        rewritten = recomputation.trace if recomputation else trace
        moves = plan_moves(rewritten, machine, whole_tensors=self._whole_tensors)
        plan = dataclasses.replace(moves, recomputation=recomputation)
        simulation = simulate(trace, plan, machine)
        return Choice(plan, simulation, is_within_limit(simulation, machine), needed_bytes)
