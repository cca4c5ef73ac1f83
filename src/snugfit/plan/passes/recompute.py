"""The recompute pass: brings a step's load within the room by dropping and recomputing."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from snugfit.plan.passes.costs import Loads, measure_loads
from snugfit.plan.passes.lineage import Lineage
from snugfit.plan.passes.pruning import prune
from snugfit.plan.passes.rewriting import rewrite
from snugfit.plan.passes.sweep import Pricing, sweep
from snugfit.plan.passes.timetable import Timetable
from snugfit.plan.records import Recomputation
from snugfit.trace.records import Trace

# A step with more operators than this is planned in about `_GROUPS` groups of them.
_MAX_UNGROUPED = 12_000
_GROUPS = 512

# Recomputing for longer than this many steps is thrashing, so moves take over from there.
_MAX_STEPS_OF_RECOMPUTING = 3

# No pricing is always the best. The second is tried for a step that is not grouped, and the third
# where operators are recomputed more than `_MANY_REPEATS` times each, as in a very deep chain.
_WITH_MARKUP, _PLAIN, _BY_DISTANCE = Pricing(0.002), Pricing(), Pricing(distance_power=0.5)
_MANY_REPEATS = 1.15

# One early choice can force a long recomputation to be repeated. So a short step with repeats is
# also planned with seeded noise on its prices, for about this many recomputations in all.
_NOISY_RUNS = 800
_MAX_NOISY_SWEEPS = 6
_NOISE_SIGMA = 0.3

# In crowded slots the timetable only estimates the load. Where the exact one is over the room, the
# sweep is repeated, up to so many times.
_MAX_CORRECTIONS = 5


@dataclass(frozen=True)
class Drops:
    recomputation: Recomputation | None  # None if nothing is dropped
    loads: Loads  # of the trace that results


def max_runs(operators: int) -> int:
    """About the most recomputations in a plan, which bounds the memory that planning takes."""
    return operators + min(2 * operators, 2000)


def plan_drops(
    trace: Trace, lineage: Lineage, seconds: Sequence[float], loads: Loads, room_bytes: int
) -> Drops:
    """The loads that result are within the room, or as near to it as drops can bring them.

    `seconds` is what it takes to recompute each operator.
    """
    count = len(trace.operators)
    stride = 1 if count <= _MAX_UNGROUPED else count // _GROUPS
    with_roots = measure_loads(trace, lineage.kept_until) if lineage.kept_until else loads
    step_seconds = max(sum(operator.seconds for operator in trace.operators), sum(seconds))
    max_seconds = _MAX_STEPS_OF_RECOMPUTING * step_seconds

    def solve(
        pricing: Pricing, table: Timetable | None = None, prices: Sequence[float] = seconds
    ) -> Timetable:
        table = table or Timetable(trace, lineage, with_roots, room_bytes, stride)
        sweep(table, lineage, prices, pricing, max_seconds=max_seconds, max_runs=max_runs(count))
        prune(table, lineage, seconds)
        return table

    def cost(table: Timetable) -> tuple[int, float]:
        return int(table.swapped.max()), table.seconds(seconds)

    def write_out(table: Timetable) -> Drops:
        runs = [(slot // 2 * stride, index) for slot, index in table.runs()]
        if not runs and not table.abandoned:
            return Drops(None, loads)
        rewritten = rewrite(trace, lineage, seconds, runs, table.abandoned)
        return Drops(rewritten, measure_loads(rewritten.trace))

    table = solve(_WITH_MARKUP)
    if stride == 1:
        table = min(table, solve(_PLAIN), key=cost)
    if table.repeats() > _MANY_REPEATS:
        table = min(table, solve(_BY_DISTANCE), key=cost)
    if table.repeats() > 1:
        rng = random.Random(0)
        for _ in range(min(_NOISY_RUNS // table.run_count, _MAX_NOISY_SWEEPS)):
            noisy = [own * rng.lognormvariate(0, _NOISE_SIGMA) for own in seconds]
            table = min(table, solve(_WITH_MARKUP, prices=noisy), key=cost)

    for _ in range(_MAX_CORRECTIONS):
        drops = write_out(table)
        if not drops.recomputation:
            return drops
        slots = np.array(drops.recomputation.step_layers) // stride * 2 + 1
        slots[list(drops.recomputation.recomputes)] -= 1
        if not table.correct(slots, drops.loads.during):
            return drops
        del drops
        solve(_WITH_MARKUP, table)
    return write_out(table)
