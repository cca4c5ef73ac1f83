"""The one change that would help a run most."""

from typing import NamedTuple

from snugfit.stats import Stats
from snugfit.units import MIB, format_size, round_up

CPU_WHEEL_ADVICE = (
    "This torch is built for CUDA, and finds no GPU. Its CPU build takes far less memory: "
    "reinstall it as https://pytorch.org/get-started/locally/ shows for the platform CPU"
)

# Less lost time than this share of the steps' is not worth a change.
_MIN_LOST_SHARE = 0.1

# Child processes are the thing to change if they take this share of the budget.
_MIN_WORKERS_SHARE = 0.25


class Options(NamedTuple):
    """What a run could have otherwise."""

    ample_bytes: int  # a budget in which nothing is recomputed or moved
    no_write_bytes: int  # one that needs no writes, or 0 if this one spares the drive
    machine_bytes: int
    is_tiled_inexactly: bool
    has_idle_cuda: bool
    no_write_change: str = ""  # of optimizer, that would need none in this budget


def advise(stats: Stats, options: Options) -> str:
    """The budget comes first, then the drive, the bits and the time."""
    lost_seconds = stats.recompute_seconds + stats.stall_seconds
    if stats.overrun_bytes:
        goal, size_bytes = "keep to the budget", stats.job_peak_bytes * 17 // 16
    elif options.no_write_change and not stats.yielded_bytes:
        return f"To stop the writes, {options.no_write_change}."
    elif options.no_write_bytes:
        goal, size_bytes = "stop the writes", options.no_write_bytes
    elif options.is_tiled_inexactly:
        return "To get plain PyTorch's bits, raise memory or use a smaller batch."
    elif stats.steps and lost_seconds > _MIN_LOST_SHARE * stats.step_seconds:
        share = min(lost_seconds / stats.step_seconds, 0.9)
        goal, size_bytes = f"save about {share:.0%} of the time", options.ample_bytes
    else:
        return ""

    if stats.yielded_bytes:
        return (
            f"To {goal}, stop other programs, which have taken {format_size(stats.yielded_bytes)}."
        )
    if options.has_idle_cuda:
        return f"{CPU_WHEEL_ADVICE}."
    size_bytes = round_up(size_bytes, 10 * MIB)
    remedy = f"raise memory to {size_bytes // MIB}MiB"
    if size_bytes > options.machine_bytes or size_bytes <= stats.budget_bytes:
        remedy = "use a smaller batch"
    if stats.worker_bytes > _MIN_WORKERS_SHARE * stats.budget_bytes:
        remedy = (
            f"use fewer loader workers, which take {format_size(stats.worker_bytes)}, or {remedy}"
        )
    return f"To {goal}, {remedy}."
