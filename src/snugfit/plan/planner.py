"""Finds the fastest plan whose writes are within the limit.

A plan comes from two passes. The recompute pass brings the step's load down to the room plus an
allowance, and the swap pass moves the rest. An allowance of 0 needs no writes, and one as large as
the whole excess needs no recomputing. The planner starts from an estimate of the best allowance,
and tries its neighbours for as long as the simulator finds them better. It then does the same for
the step as the chains pass rewrites it.
"""

import bisect
import contextlib
import dataclasses
import gc
import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from snugfit.plan.passes.chains import propose_chains
from snugfit.plan.passes.costs import measure_loads, recompute_seconds
from snugfit.plan.passes.lineage import Lineage, trace_lineage
from snugfit.plan.passes.recompute import Drops, max_runs, plan_drops
from snugfit.plan.passes.swap import plan_moves
from snugfit.plan.records import Chains, Machine, Plan, Simulation
from snugfit.plan.simulator import simulate
from snugfit.trace.records import Trace
from snugfit.units import MIB

# The allowances to try, as shares of the excess.
_SHARES = (1, 0.85, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12, 0)

# Where reads stall the step for more than this share of it, it can pay to leave room for
# prefetching unchanging storages. That is a negative allowance.
_STALL_SHARE = 0.02
_PREFETCH_BYTES = (16 * MIB, 48 * MIB, 128 * MIB)

# The first allowance keeps the drive busy for at most this share of the step.
_BUSY_SHARE = 0.6

# A drive is less steady than a processor, and wears. So this share of the time that it spends
# writing counts against a plan, even where operators hide it.
_WRITING_PENALTY = 0.25

# Writes are predicted no better than this, so a smaller saving is worth no time.
_WRITES_TOLERANCE = 1.05

# Once a plan is within the limit, others are tried only up to this many operators in all.
_SEARCH_OPERATORS = 40_000

# Steps with chains are planned up to this many operators in all, and must be this much faster.
_CHAINED_OPERATORS, _CHAIN_MARGIN = 20_000, 1.02


class Choice(NamedTuple):
    plan: Plan
    simulation: Simulation
    within_limit: bool
    needed_bytes: int = 0  # the allowance that its drops have left to moves


def make_plan(trace: Trace, machine: Machine, *, whole_tensors: bool = False) -> Plan:
    """Where no plan is within the limit, the one that writes least."""
    best = Planner(trace, whole_tensors=whole_tensors).choose(machine)
    if whole_tensors or not (best.plan.recomputation or best.simulation.stall_seconds):
        return best.plan
    max_tries = _CHAINED_OPERATORS // len(trace.operators)
    for chains in itertools.islice(propose_chains(trace, machine), max_tries):
        best = best_of([best, _with_chains(chains, machine)], machine)
    return best.plan


def _with_chains(chains: Chains, machine: Machine) -> Choice:
    choice = Planner(chains.trace).choose(machine)
    seconds = choice.simulation.step_seconds * _CHAIN_MARGIN
    return choice._replace(
        plan=dataclasses.replace(choice.plan, chains=chains),
        simulation=dataclasses.replace(choice.simulation, step_seconds=seconds),
    )


def planning_bytes(operators: int, storages: int) -> int:
    """The most memory that `make_plan` takes for such a step, with the plan and without the trace.

    The factors are measured, on steps that recompute as much as a plan may and also swap.
    """
    plan_bytes = 300 * operators + 300 * storages + 700 * max_runs(operators)
    working_bytes = 300 * operators + 300 * storages + 300 * max_runs(operators)
    plans = 2 if 2 * operators <= _SEARCH_OPERATORS else 1
    plans += operators <= _CHAINED_OPERATORS  # the best so far, while chains are tried
    return MIB + working_bytes + plans * plan_bytes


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


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Planning makes many objects and no cycles. A full collection would also scan all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Planner:
    """Plans one step for any number of machines."""

    def __init__(self, trace: Trace, *, whole_tensors: bool = False) -> None:
        self._trace, self._whole_tensors = trace, whole_tensors
        self._loads = measure_loads(trace)
        self._seconds = sum(operator.seconds for operator in trace.operators)

    @property
    def peak_bytes(self) -> int:
        """The room in which the step needs no write and no recomputing."""
        return self._loads.peak_bytes

    @property
    def full_peak_bytes(self) -> int:
        """The room in which it reads no weight again either."""
        return self._loads.full_peak_bytes

    @_without_collector()
    def choose(self, machine: Machine) -> Choice:
        """Plans are large, so it holds one of a long step at a time, and two of any other."""
        max_tries = _SEARCH_OPERATORS // max(len(self._trace.operators), 1)
        ladder = self._allowances(machine)
        at = bisect.bisect_right(ladder, self._first_allowance_bytes(machine)) - 1
        tried = {at}
        best = self._try(machine, ladder[at])
        while not best.within_limit and ladder[at] > 0 and best.needed_bytes <= ladder[at]:
            tried.add(at := at - 1)
            del best
            best = self._try(machine, ladder[at])
        if not best.within_limit:
            return self._with_floor(best, machine) if max_tries > 1 else best

        for direction in (-1, 1):
            while 0 <= (other := at + direction) < len(ladder) and other not in tried:
                stalls = best.simulation.stall_seconds > _STALL_SHARE * best.simulation.step_seconds
                if len(tried) >= max_tries or (ladder[other] < 0 and not stalls):
                    break
                tried.add(other)
                # A tie moves on: with large tensors, neighbouring allowances give the same plan.
                better = best_of([self._try(machine, ladder[other]), best], machine)
                if better is not best:
                    best, at = better, other
        return best

    @_without_collector()
    def min_room_bytes(self, machine: Machine, unit_bytes: int = 4 * MIB) -> int:
        """About the least room in which a plan is within the machine's limit. One is, there."""

        def will_do(units: int) -> bool:
            other = dataclasses.replace(machine, room_bytes=units * unit_bytes)
            allowance_bytes = self._first_allowance_bytes(other)
            drops = self._drop(other.room_bytes + allowance_bytes)
            fits = drops.loads.peak_bytes <= other.room_bytes + allowance_bytes
            return fits and self._with_moves(drops, other).within_limit

        max_units = self.peak_bytes // unit_bytes + 1
        return bisect.bisect_left(range(max_units), True, key=will_do) * unit_bytes

    def _allowances(self, machine: Machine) -> list[int]:
        """In ascending order."""
        excess_bytes = self.peak_bytes - machine.room_bytes
        if not self._can_drop:
            return [0]
        shares = (max(int(share * excess_bytes), 0) for share in _SHARES)
        max_bytes = 2 * self._affordable_bytes(machine)
        found = {self._first_allowance_bytes(machine), *(a for a in shares if a <= max_bytes)}
        if self._loads.unchanging:
            found.update(-size_bytes for size_bytes in _PREFETCH_BYTES)
        return sorted(found)

    def _first_allowance_bytes(self, machine: Machine) -> int:
        speeds = machine.write_bytes_per_second, machine.read_bytes_per_second
        hidden_bytes = _BUSY_SHARE * self._seconds / sum(1 / speed for speed in speeds)
        excess_bytes = max(self.peak_bytes - machine.room_bytes, 0)
        return int(min(self._affordable_bytes(machine), hidden_bytes, excess_bytes))

    def _affordable_bytes(self, machine: Machine) -> int:
        """The allowance that the limit pays for. A byte over the room may be written twice."""
        allowed = machine.allowed_bytes_per_second
        written_bytes = allowed if allowed == math.inf else allowed * self._seconds
        written_bytes += machine.gpu.host_bytes if machine.gpu else 0
        affordable_bytes = int(min(written_bytes / 2, self.peak_bytes))
        return affordable_bytes if affordable_bytes > 2 * machine.reservation_bytes else 0

    def _with_floor(self, best: Choice, machine: Machine) -> Choice:
        """Where the limit cannot be met.

        Writes have a floor, such as the optimizer's state that does not fit. What is written anyway
        makes room too, so an allowance up to the floor may save recomputing at no cost.
        """
        floor_bytes = best.simulation.written_bytes
        if not best.plan.recomputation or floor_bytes <= best.needed_bytes:
            return best
        return best_of([best, self._try(machine, floor_bytes)], machine)

    @cached_property
    def _can_drop(self) -> bool:
        return any(storage.saved_only_from is not None for storage in self._trace.storages)

    @cached_property
    def _lineage(self) -> tuple[Lineage, list[float]]:
        lineage = trace_lineage(self._trace)
        return lineage, recompute_seconds(self._trace, lineage)

    def _try(self, machine: Machine, allowance_bytes: int) -> Choice:
        return self._with_moves(self._drop(machine.room_bytes + allowance_bytes), machine)

    def _drop(self, room_bytes: int) -> Drops:
        if room_bytes >= self.peak_bytes or not self._can_drop:
            return Drops(None, self._loads)
        return plan_drops(self._trace, *self._lineage, self._loads, room_bytes)

    def _with_moves(self, drops: Drops, machine: Machine) -> Choice:
        trace = drops.recomputation.trace if drops.recomputation else self._trace
        plan = Plan(recomputation=drops.recomputation)
        if drops.loads.full_peak_bytes <= machine.room_bytes:  # nothing moves, so nothing stalls
            seconds = sum(operator.seconds for operator in trace.operators)
            simulation = Simulation(seconds, 0.0, drops.loads.full_peak_bytes, 0, 0, 0)
        else:
            moves = plan_moves(trace, machine, whole_tensors=self._whole_tensors)
            plan = dataclasses.replace(plan, splits=moves.splits, merges=moves.merges)
            simulation = simulate(self._trace, plan, machine)
        plan = dataclasses.replace(plan, predicted=simulation)
        needed_bytes = drops.loads.peak_bytes - machine.room_bytes
        return Choice(plan, simulation, is_within_limit(simulation, machine), needed_bytes)
