"""Predicts a job's cost across budgets, from a dry run.

The dry run makes a few steps at full size, but zeroes whatever would leave memory. So its sizes and
times are real and its numbers are not. It needs only the room of its largest operator.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from snugfit.memory.budget import Budget
from snugfit.memory.manager import Tuning
from snugfit.memory.review import machine_for
from snugfit.memory.wear.write_limit import WriteLimit
from snugfit.plan.forecast import in_room, smallest_room_bytes, typical, untiled_room_bytes
from snugfit.plan.planner import Planner
from snugfit.plan.records import Machine
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job
from snugfit.runtime import Runtime
from snugfit.system.drive import measure_speed
from snugfit.system.limits import peak_bytes
from snugfit.trace.records import Trace
from snugfit.units import MIB, SECONDS_PER_DAY, round_up

# The first makes the optimizer's state, and the rest are timed.
_DRY_STEPS = 3

# What `train` takes besides its steps: snapshots, saving the model, and kernels for other shapes.
_EXTRA_BYTES = 16 * MIB

_ROUND_BYTES = 10 * MIB


@dataclass(frozen=True, kw_only=True)
class Prospect:
    """The job in one budget."""

    budget_bytes: int
    step_seconds: float
    written_bytes_per_day: float
    drive_life_days: float | None  # None if nothing is written
    within_write_limit: bool
    exact: bool  # no operator is tiled


@dataclass(frozen=True, kw_only=True)
class Forecast:
    steps: int
    smallest_budget_bytes: int
    smallest_exact_budget_bytes: int
    smallest_no_write_budget_bytes: int
    ample_budget_bytes: int  # nothing is recomputed or moved
    requested_budget_bytes: int
    peak_bytes: int  # of the dry run itself
    write_limit: str
    drive: str
    budgets: tuple[Prospect, ...]


def forecast(job: Job, runtime: Runtime, on_start: Callable[[], None]) -> Forecast:
    """`runtime` has the job's budget, swap folder and write limit, and has not been entered."""
    from snugfit.recipes.training import rehearse

    traces: list[Trace] = []
    runtime._tuning = Tuning(dry_run=traces.append)
    with runtime:
        manager = runtime._manager
        assert manager
        steps = rehearse(job, Host(runtime), _DRY_STEPS, on_start)
        fixed_bytes = manager.counters().max_fixed_bytes + _EXTRA_BYTES
    budget, limit = manager.budget, manager.meter.limit
    return _Forecaster(typical(traces[1:]), fixed_bytes, budget, limit).forecast(steps)


class _Forecaster:
    def __init__(self, trace: Trace, fixed_bytes: int, budget: Budget, limit: WriteLimit) -> None:
        self._trace, self._fixed_bytes = trace, fixed_bytes
        self._budget, self._limit = budget, limit
        self._planner = Planner(trace)
        self._speed = measure_speed(budget.swap_directory)

    def forecast(self, steps: int) -> Forecast:
        trace, requested_bytes = self._trace, self._budget.total_bytes
        unwriting = dataclasses.replace(self._machine(requested_bytes), allowed_bytes_per_second=0)
        smallest, exact, no_writes, ample = named = [
            round_up(self._budget.total_for(self._fixed_bytes, room_bytes), _ROUND_BYTES)
            for room_bytes in (
                smallest_room_bytes(trace),
                untiled_room_bytes(trace),
                self._planner.min_room_bytes(unwriting),
                self._planner.peak_bytes,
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
            drive_life_days=self._limit.drive.life_days(bytes_per_day) if bytes_per_day else None,
            within_write_limit=within_limit,
            exact=exact,
        )

    def _machine(self, budget_bytes: int) -> Machine:
        budget = dataclasses.replace(self._budget, total_bytes=budget_bytes)
        speeds = self._speed.write_bytes_per_second, self._speed.read_bytes_per_second
        allowed = self._limit.bytes_per_day / SECONDS_PER_DAY
        return machine_for(budget.room_bytes(self._fixed_bytes, traced=True), *speeds, allowed)
