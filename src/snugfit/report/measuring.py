"""Reads the managers' counters into `Stats`."""

import dataclasses

from snugfit.memory.cuda.manager import GpuManager
from snugfit.memory.manager import Manager
from snugfit.stats import Stats
from snugfit.system import limits


def before_entry(budget_bytes: int) -> Stats:
    peak_bytes = limits.peak_bytes()
    return Stats(
        steps=0,
        budget_bytes=budget_bytes,
        peak_bytes=peak_bytes,
        job_peak_bytes=peak_bytes,
        overrun_bytes=max(peak_bytes - budget_bytes, 0),
        worker_bytes=0,
        swap_written_bytes=0,
        swap_read_bytes=0,
        stall_seconds=0,
        plans=0,
    )


def measure(manager: Manager) -> Stats:
    """What the CPU's manager knows, which is not the steps, a device or the bits."""
    counters, budget, reviewer = manager.counters(), manager.budget, manager.reviewer
    pace, neighbours = manager.meter.pace, manager.neighbours
    peak_bytes = limits.peak_bytes()
    job_peak_bytes = max(peak_bytes, neighbours.job_peak_bytes)
    warm_bytes = manager.cooler.warm_fixed_bytes + reviewer.peak_live_bytes
    plain_bytes = max(reviewer.whole_bytes, warm_bytes)
    return Stats(
        steps=0,
        budget_bytes=budget.total_bytes - budget.yielded_bytes,
        yielded_bytes=budget.yielded_bytes,
        peak_bytes=peak_bytes,
        job_peak_bytes=job_peak_bytes,
        plain_peak_bytes=max(plain_bytes + neighbours.worker_bytes, job_peak_bytes),
        overrun_bytes=max(job_peak_bytes - budget.total_bytes, 0),
        worker_bytes=neighbours.worker_bytes,
        swap_written_bytes=counters.written_bytes + reviewer.mapped.written_bytes,
        swap_read_bytes=counters.read_bytes,
        parked_bytes=manager.cooler.parked_bytes,
        reread_bytes=counters.reread_bytes,
        learning_written_bytes=manager.meter.learning_bytes,
        written_bytes_per_step=int(pace.bytes_per_step),
        read_bytes_per_step=pace.read_bytes // max(pace.steps, 1),
        write_limit=str(manager.meter.limit),
        stall_seconds=counters.stall_seconds,
        recompute_seconds=manager.tape.spent_seconds,
        planning_seconds=reviewer.planning_seconds,
        plans=manager.plan_cache.plans_made,
        recomputed_ops=manager.tape.recomputed,
        tiled_ops=manager.tiler.tiled_operators,
    )


def with_gpu(stats: Stats, manager: GpuManager) -> Stats:
    tiers, budget = manager.tiers, manager.budget
    budget.sample_peak()
    job_peak_bytes = max(stats.job_peak_bytes, budget.shared_peak_bytes)
    cause = "" if manager.launcher.exact else "the GPU was refused a workspace"
    return dataclasses.replace(
        stats,
        peak_bytes=max(stats.peak_bytes, budget.shared_peak_bytes),
        job_peak_bytes=job_peak_bytes,
        plain_peak_bytes=job_peak_bytes,
        overrun_bytes=max(job_peak_bytes - stats.budget_bytes - stats.yielded_bytes, 0),
        swap_written_bytes=stats.swap_written_bytes + tiers.file.written_bytes,
        swap_read_bytes=stats.swap_read_bytes + tiers.file.read_bytes,
        stall_seconds=stats.stall_seconds + tiers.stall_seconds,
        plans=stats.plans + manager.plan_cache.plans_made,
        recomputed_ops=stats.recomputed_ops + manager.tape.recomputed,
        tiled_ops=stats.tiled_ops + manager.ground.chains,
        gpu=manager.gpu.name,
        gpu_budget_bytes=budget.total_bytes,
        gpu_peak_bytes=manager.gpu.usage().peak_reserved_bytes,
        gpu_moved_bytes=tiers.sent_bytes + tiers.fetched_bytes,
        exact=stats.exact and not cause,
        inexact_cause=", ".join(filter(None, (stats.inexact_cause, cause))),
    )
