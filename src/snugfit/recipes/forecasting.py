"""Predicts a job's cost across budgets, from a dry run.

The dry run makes a few steps at full size, but zeroes whatever would leave memory. So its sizes and
times are real and its numbers are not. It needs only the room of its largest operator.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from snugfit.memory.forecaster import Forecast, Forecaster
from snugfit.plan.forecast import typical
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job, Optimizer
from snugfit.runtime import Runtime
from snugfit.trace.records import Trace

# The first makes the optimizer's state, and the rest are timed.
_DRY_STEPS = 3


class JobForecast(NamedTuple):
    forecast: Forecast
    optimizer: Optimizer  # which that is for
    budgets: dict[Optimizer, int]  # from which `auto` takes each. Empty if it has no choice


def forecast(job: Job, runtime: Runtime, on_start: Callable[[], None]) -> JobForecast:
    """`runtime` has the job's budget, swap folder and write limit, and has not been entered."""
    from snugfit.recipes.origin import Origin
    from snugfit.recipes.preparing import Setup, open_data
    from snugfit.recipes.updating import Updater

    traces: list[Trace] = []
    runtime._tuning = dataclasses.replace(
        runtime._tuning, on_recording=lambda step: traces.append(step.to_trace()[0]), dry_run=True
    )
    with runtime:
        manager, host = runtime._manager, Host(runtime)
        assert manager
        setup = Setup(job, open_data(job, host), host, Origin.new(job))
        on_start()
        Updater(setup).rehearse(_DRY_STEPS)
        batches, optimizer, budgets = setup.steps * job.accumulate, setup.optimizer, setup.budgets
        fixed_bytes = manager.counters().max_fixed_bytes
        del setup
    forecaster = Forecaster(typical(traces[1:]), fixed_bytes, manager.budget, manager.meter.limit)
    return JobForecast(forecaster.forecast(batches), optimizer, budgets)
