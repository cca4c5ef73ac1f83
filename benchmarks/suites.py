"""What is raced against what."""

import functools
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks import gpu
from benchmarks.architectures import ARCHITECTURES
from benchmarks.cards import simulated_cards
from benchmarks.contender import Contender
from benchmarks.forecasts import forecast_errors
from benchmarks.kernels import kernel_seconds
from benchmarks.planning import planning_seconds
from benchmarks.race import ContenderFailedError, race
from benchmarks.tensors import measure_tensors
from snugfit.units import MIB

NO_WRITE_BUDGETS_MIB = {"R": 1300, "D": 1750, "S": 950}
LEAN_BUDGETS_MIB = {"R": 1000, "D": 1400, "S": 600}  # also with no writes
TIGHT_BUDGETS = {  # in MiB, with the write limit
    "R": (650, "unlimited"),
    "D": (650, "unlimited"),
    "S": (650, "unlimited"),
    "B": (900, "0"),
}
# S and GPT-2 get less room than the three copies of their logits that the loss's backward holds.
SLOW_DRIVE_BUDGETS_MIB = {"R": 1000, "D": 1000, "S": 700, "GPT-2": 800}
SLOW_DRIVE_MB_PER_SECOND = 250
AMPLE_MIB = 8000

PLAIN = Contender("plain", "plain")
TUNED = Contender("tuned plain", "plain", tuned_after=0)
AMPLE = Contender("snugfit, ample", "snugfit", AMPLE_MIB)

# Where a peak sets a budget, it is taken in two steps. Two more let the tuned heap settle.
_UNTUNED_STEPS, _LONG_WARM_UP_STEPS = 2, 4


def _snugfit(budget_mib: int, write_limit: str = "unlimited", **options) -> Contender:
    label = "snugfit, no writes" if write_limit == "0" else "snugfit"
    return Contender(label, "snugfit", budget_mib, write_limit=write_limit, **options)


def headline(workload: str, turns: int) -> list[dict]:
    budgeted = _snugfit(NO_WRITE_BUDGETS_MIB[workload], "0")
    return race(workload, [PLAIN, budgeted, TUNED, AMPLE], turns)


def lean(workload: str, turns: int) -> list[dict]:
    return race(workload, [PLAIN, _snugfit(LEAN_BUDGETS_MIB[workload], "0"), TUNED], turns)


def tight(workload: str, turns: int) -> list[dict]:
    return race(workload, [PLAIN, _snugfit(*TIGHT_BUDGETS[workload]), TUNED], turns)


def small_operators(workload: str, turns: int, write_limit: str = "0") -> list[dict]:
    """In the imports and half of the tensors."""
    sizes = measure_tensors(workload)
    budget_mib = (sizes["import_bytes"] + sizes["tensor_bytes"] // 2) // MIB

    def run(write_limit: str) -> list[dict]:
        budgeted = _snugfit(budget_mib, write_limit)
        return race(workload, [PLAIN, budgeted, TUNED], turns, _LONG_WARM_UP_STEPS)

    try:
        records = run(write_limit)
    except ContenderFailedError:  # its row then shows what it has to write
        records = run("unlimited")
    return [record | sizes for record in records]


def breadth(architecture: str, turns: int, growth: float = 0) -> list[dict]:
    """In the imports and half of what plain PyTorch takes above them, before it is tuned."""
    contenders = [
        replace(TUNED, tuned_after=_UNTUNED_STEPS),
        lambda peak_bytes: _snugfit((_import_bytes() + peak_bytes) // 2 // MIB),
    ]
    return race(architecture, contenders, turns, _LONG_WARM_UP_STEPS, growth)


@functools.cache
def _import_bytes() -> int:
    program = (
        "import transformers.modeling_utils, snugfit.system.limits as s; print(s.peak_bytes())"
    )
    return int(subprocess.check_output([sys.executable, "-c", program]))


def against(label: str, method: str, workload: str, turns: int) -> list[dict]:
    """snugfit is given the peak that the peer reaches before it is tuned, and may not write."""
    contenders = [
        Contender(label, method, tuned_after=_UNTUNED_STEPS),
        lambda peak_bytes: _snugfit(peak_bytes // MIB, "0"),
        TUNED,
    ]
    return race(workload, contenders, turns, _LONG_WARM_UP_STEPS)


def slow_drive(workload: str, turns: int) -> list[dict]:
    """The heap stays in memory, so that each of these budgets needs swapping."""
    budget_mib = SLOW_DRIVE_BUDGETS_MIB[workload]
    free = _snugfit(budget_mib, drive_mb_per_second=SLOW_DRIVE_MB_PER_SECOND, cools=False)
    held = replace(free, label="snugfit, whole tensors", whole_tensors=True)
    return race(workload, [held, free, TUNED], turns)


def together(workload: str, turns: int) -> list[dict]:
    """torch on both cores is the limit."""
    contenders = [
        replace(TUNED, label="tuned plain, both cores"),
        replace(TUNED, label="tuned plain, one core", one_thread=True),
        Contender("snugfit, OpenCL", "snugfit", AMPLE_MIB, compute="opencl", one_thread=True),
    ]
    return race(workload, contenders, turns)


def no_help(workload: str, turns: int) -> list[dict]:
    """torch has both cores, so PoCL can only take them from it."""
    contenders = [
        Contender("snugfit, CPU", "snugfit", AMPLE_MIB),
        Contender("snugfit, OpenCL", "snugfit", AMPLE_MIB, compute="opencl"),
    ]
    return race(workload, contenders, turns)


def planning(operators: str, turns: int) -> list[dict]:
    def timed(recomputing: bool) -> dict:
        seconds = [planning_seconds(int(operators), recomputing=recomputing) for _ in range(turns)]
        return {"seconds": seconds, "recomputing": recomputing}

    return [timed(True), timed(False)]


class Suite(NamedTuple):
    run: Callable[[str, int], list[dict]]
    cases: tuple[str, ...]
    turns: int


_LARGE = "R", "D", "S"

SUITES = {
    "headline": Suite(headline, _LARGE, 5),
    "small-operators": Suite(small_operators, ("detector", "DCGAN", "mobile", "deep"), 7),
    "overhead": Suite(functools.partial(small_operators, write_limit="unlimited"), ("chain",), 30),
    "planning": Suite(planning, ("10000", "100000"), 3),
    "lean": Suite(lean, _LARGE, 5),
    "tight": Suite(tight, tuple(TIGHT_BUDGETS), 3),
    "breadth": Suite(breadth, tuple(ARCHITECTURES), 3),
    "growing": Suite(functools.partial(breadth, growth=0.01), tuple(ARCHITECTURES), 6),
    "slow-drive": Suite(slow_drive, tuple(SLOW_DRIVE_BUDGETS_MIB), 3),
    "checkpointing": Suite(functools.partial(against, "checkpointing", "checkpoint"), _LARGE, 3),
    "offloading": Suite(functools.partial(against, "whole-tensor offload", "offload"), _LARGE, 3),
    "compiled": Suite(functools.partial(against, "torch.compile", "compile"), _LARGE, 3),
    "forecast": Suite(lambda _, turns: forecast_errors("microsoft/resnet-50", turns), ("R",), 3),
    "kernels": Suite(lambda _, turns: kernel_seconds(turns), ("all",), 15),
    "together": Suite(together, ("D", "R", "ViT", "Q"), 3),
    "no-help": Suite(no_help, ("D", "R"), 20),
    "cards": Suite(lambda case, _: simulated_cards(case), _LARGE, 1),
    "cuda-mock": Suite(gpu.host_seconds, _LARGE, 7),
    "cuda": Suite(gpu.race_on_gpu, tuple(gpu.CASES), 7),
}
DEFAULT_SUITES = "headline", "small-operators", "overhead", "planning"
