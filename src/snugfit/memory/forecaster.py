"""Predicts a job's memory, time and writes across budgets, from the trace of one step."""

import dataclasses
from dataclasses import dataclass

from snugfit.memory.budget import Budget
from snugfit.memory.review import machine_for
from snugfit.memory.wear.write_limit import WriteLimit
from snugfit.plan.forecast import in_room, smallest_room_bytes, untiled_room_bytes
from snugfit.plan.planner import Planner
from snugfit.plan.records import Machine
from snugfit.system.drive import measure_speed
from snugfit.system.limits import peak_bytes
from snugfit.trace.records import Trace
from snugfit.units import MIB, SECONDS_PER_DAY, round_up

# What a job takes besides its steps: snapshots, saving the model, and kernels for other shapes.
_EXTRA_BYTES = 16 * MIB

_ROUND_BYTES = 10 * MIB


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """The job in one budget."""

    budget_bytes: int
    step_seconds: float
    written_bytes_per_day: float
    read_bytes_per_step: int
    written_bytes_per_step: int
    drive_life_days: float | None  # None if nothing is written
    within_write_limit: bool
    exact: bool  # no operator is tiled


@dataclass(frozen=True, kw_only=True)
class Forecast:
    steps: int | None  # of the whole job, if that is known
    smallest_budget_bytes: int
    smallest_exact_budget_bytes: int
    smallest_no_write_budget_bytes: int
    ample_budget_bytes: int  # nothing is recomputed or moved
    requested_budget_bytes: int
    peak_bytes: int  # of the measuring itself
    write_limit: str
    drive: str
    budgets: tuple[Prospect, ...]


class Forecaster:
    def __init__(self, trace: Trace, fixed_bytes: int, budget: Budget, limit: WriteLimit) -> None:
        """`fixed_bytes` is all that the job holds besides this process's tensors."""
        self._trace, self._fixed_bytes = trace, fixed_bytes + _EXTRA_BYTES
        self._budget = Budget(budget.total_bytes, budget.swap_directory, budget.entry_peak_bytes)
        self._limit = limit
        self._planner = Planner(trace)
        self._speed = measure_speed(budget.swap_directory)

    def forecast(self, steps: int | None) -> Forecast:
        trace, requested_bytes = self._trace, self._budget.total_bytes
        unwriting = dataclasses.replace(self._machine(requested_bytes), allowed_bytes_per_second=0)
        smallest, exact, no_writes, ample = named = [
            round_up(self._budget.total_for(self._fixed_bytes, room_bytes), _ROUND_BYTES)
            for room_bytes in (
                smallest_room_bytes(trace),
                untiled_room_bytes(trace),
                self._planner.min_room_bytes(unwriting),
                self._planner.full_peak_bytes,
            )
        ]
        between = [no_writes + (ample - no_writes) // parts for parts in (8, 3)]
        budgets = {*named, *(round_up(size_bytes, _ROUND_BYTES) for size_bytes in between)}
        if requested_bytes >= smallest:
            budgets.add(requested_bytes)
        return Forecast(
            steps=steps,
            smallest_budget_bytes=smallest,
            smallest_exact_budget_bytes=exact,
            smallest_no_write_budget_bytes=no_writes,
            ample_budget_bytes=ample,
            requested_budget_bytes=requested_bytes,
            peak_bytes=peak_bytes(),
            write_limit=str(self._limit),
            drive=str(self._limit.drive),
            budgets=tuple(self._prospect(size, size >= exact) for size in sorted(budgets)),
        )

    def _prospect(self, budget_bytes: int, exact: bool) -> Prospect:
        machine = self._machine(budget_bytes)
        planner = self._planner if exact else Planner(in_room(self._trace, machine.room_bytes))
        _, simulation, within_limit, _ = planner.choose(machine)
        bytes_per_day = simulation.written_bytes * SECONDS_PER_DAY / simulation.step_seconds
        return Prospect(
            budget_bytes=budget_bytes,
            step_seconds=simulation.step_seconds,
            written_bytes_per_day=bytes_per_day,
            read_bytes_per_step=simulation.read_bytes,
            written_bytes_per_step=simulation.written_bytes,
            drive_life_days=self._limit.drive.life_days(bytes_per_day) if bytes_per_day else None,
            within_write_limit=within_limit,
            exact=exact,
        )

    def _machine(self, budget_bytes: int) -> Machine:
        budget = dataclasses.replace(self._budget, total_bytes=budget_bytes)
        speeds = self._speed.write_bytes_per_second, self._speed.read_bytes_per_second
        allowed = self._limit.bytes_per_day / SECONDS_PER_DAY
        return machine_for(budget.room_bytes(self._fixed_bytes, traced=True), *speeds, allowed)
