"""Predicts a job's cost across budgets, from a dry run.

The dry run makes a few steps at full size, but zeroes whatever would leave memory. So its sizes and
times are real and its numbers are not. It needs only the room of its largest operator.
"""

import dataclasses
from collections.abc import Callable

from snugfit.memory.forecaster import Forecast, Forecaster
from snugfit.plan.forecast import typical
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job
from snugfit.runtime import Runtime
from snugfit.trace.records import Trace

# The first makes the optimizer's state, and the rest are timed.
_DRY_STEPS = 3


def forecast(job: Job, runtime: Runtime, on_start: Callable[[], None]) -> Forecast:
    """`runtime` has the job's budget, swap folder and write limit, and has not been entered."""
    from snugfit.recipes.training import rehearse

    traces: list[Trace] = []
    runtime._tuning = dataclasses.replace(
        runtime._tuning, on_recording=lambda step: traces.append(step.to_trace()[0]), dry_run=True
    )
    with runtime:
        manager = runtime._manager
        assert manager
        steps = rehearse(job, Host(runtime), _DRY_STEPS, on_start)
        fixed_bytes = manager.counters().max_fixed_bytes
    trace = typical(traces[1:])
    return Forecaster(trace, fixed_bytes, manager.budget, manager.meter.limit).forecast(steps)
