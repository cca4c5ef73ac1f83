"""What is raced against what."""

import contextlib
import functools
import math
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.architectures import ARCHITECTURES
from benchmarks.cards import simulated_cards
from benchmarks.contender import Contender
from benchmarks.forecasts import forecast_errors
from benchmarks.kernels import kernel_seconds
from benchmarks.planning import planning_seconds
from benchmarks.race import ContenderFailedError, race
from snugfit.units import MIB

BUDGETS_MIB = {"R": 1000, "D": 1000, "S": 1100}
NO_WRITE_BUDGETS_MIB = {"R": 1300, "D": 1750, "S": 950, "B": 900}
TILING_MIB = 650
AMPLE_MIB = 8000
SLOW_DRIVE_MB_PER_SECOND = 250

PLAIN = Contender("plain", "plain")
TUNED = Contender("tuned plain", "tuned")
AMPLE = Contender("snugfit, ample", "snugfit", AMPLE_MIB)
OFFLOAD = Contender("whole-tensor offload", "offload")
CHECKPOINT = Contender("checkpointing", "checkpoint")


def _planned(label: str, budget_mib: int, **options) -> Contender:
    """snugfit as users get it. In the suites on swapping alone, it may not recompute."""
    return Contender(label, "snugfit", budget_mib, recompute=True, **options)


def budgets(workload: str, turns: int) -> list[dict]:
    contenders = [_planned("snugfit, no writes", NO_WRITE_BUDGETS_MIB[workload], write_limit="0")]
    if workload in BUDGETS_MIB:
        [trial] = race(workload, [CHECKPOINT], 0)
        contenders += [
            _planned("snugfit, unlimited", BUDGETS_MIB[workload]),
            _planned("snugfit, tiling", TILING_MIB),
            _planned("snugfit at that peak", trial["peak_bytes"] // MIB, write_limit="0"),
            CHECKPOINT,
        ]
    contenders.insert(len(contenders) // 2, PLAIN)
    return race(workload, contenders, turns)


def breadth(architecture: str, turns: int) -> list[dict]:
    """With the default write limit and none, at half of what plain PyTorch takes above its imports.

    If an operator is refused there, at three quarters.
    """
    [trial] = race(architecture, [PLAIN], 0)

    def race_at(label: str, share: float) -> list[dict]:
        budget_bytes = _import_bytes() + share * (trial["peak_bytes"] - _import_bytes())
        default, unlimited = (
            _planned(label, int(budget_bytes / MIB), write_limit=limit)
            for limit in ("auto", "unlimited")
        )
        # A step that is over the write limit gets a third plan.
        return race(architecture, [default, PLAIN, unlimited], turns, warm_up_turns=4)

    try:
        return race_at("1/2", 1 / 2)
    except ContenderFailedError:
        return race_at("3/4, failed at 1/2", 3 / 4)


@functools.cache
def _import_bytes() -> int:
    program = (
        "import transformers.modeling_utils, snugfit.system.limits as s; print(s.peak_bytes())"
    )
    return int(subprocess.check_output([sys.executable, "-c", program]))


def compiled(workload: str, turns: int) -> list[dict]:
    return race(workload, [PLAIN, Contender("torch.compile", "compile")], turns)


def compiled_gradients(workload: str, turns: int) -> list[dict]:
    """In evaluation mode, where no dropout can draw other numbers."""
    contenders = [Contender(method, method, training=False) for method in ("plain", "compile")]
    return race(workload, contenders, turns, warm_up_turns=0)


def throttled(workload: str, turns: int) -> list[dict]:
    """On a slow drive, a plan's first step still pays for the step before it."""
    budget_mib, speed = BUDGETS_MIB[workload], SLOW_DRIVE_MB_PER_SECOND
    contenders = [
        Contender("whole-tensor swapping", "snugfit", budget_mib, speed, whole_tensors=True),
        _planned("snugfit", budget_mib, drive_mb_per_second=speed),
    ]
    return race(workload, contenders, turns, warm_up_turns=3)


def together(workload: str, turns: int) -> list[dict]:
    """The tuner needs five calls of each shape, and some come once a step."""
    contenders = [
        Contender("plain", "plain", one_thread=True),
        Contender("snugfit, CPU", "snugfit", AMPLE_MIB, one_thread=True),
        Contender("snugfit, OpenCL", "snugfit", AMPLE_MIB, compute="opencl", one_thread=True),
    ]
    return race(workload, contenders, turns, warm_up_turns=5)


def no_help(workload: str, turns: int) -> list[dict]:
    """torch has both cores, so PoCL can only take them from it."""
    contenders = [
        Contender("snugfit, CPU", "snugfit", AMPLE_MIB),
        Contender("snugfit, OpenCL", "snugfit", AMPLE_MIB, compute="opencl"),
    ]
    return race(workload, contenders, turns, warm_up_turns=5)


def peers(workload: str, turns: int) -> list[dict]:
    budget_mib = BUDGETS_MIB[workload]
    contenders = [
        Contender("snugfit", "snugfit", budget_mib),
        PLAIN,
        Contender("snugfit, whole tensors", "snugfit", budget_mib, whole_tensors=True),
    ]
    if workload == "R":
        contenders.append(
            Contender("snugfit, no huge pages", "snugfit", budget_mib, huge_pages=False)
        )
    if workload != "H":
        contenders += [TUNED, AMPLE]
    return race(workload, contenders, turns)


def offloading(workload: str, turns: int) -> list[dict]:
    """snugfit is given the peak that the offloader reaches, on each drive."""
    [trial] = race(workload, [OFFLOAD], 1)
    budget_mib = math.floor(trial["peak_bytes"] / MIB)
    return race(workload, [OFFLOAD, Contender("snugfit", "snugfit", budget_mib), PLAIN], turns)


def slow_drive(workload: str, turns: int) -> list[dict]:
    speed = SLOW_DRIVE_MB_PER_SECOND
    [offload] = race(workload, [Contender(OFFLOAD.label, "offload", 0, speed)], turns)
    budget_mib = math.floor(offload["peak_bytes"] / MIB)
    contenders = [
        Contender("snugfit", "snugfit", budget_mib, speed),
        Contender("snugfit, whole tensors", "snugfit", budget_mib, speed, whole_tensors=True),
    ]
    return [offload, *race(workload, contenders, turns)]


def smallest_budget(workload: str, turns: int) -> list[dict]:
    """Each planner starts at the least that the simulator allows, and goes up until it runs."""
    [trial] = race(workload, [Contender("snugfit", "snugfit", BUDGETS_MIB[workload])], 0)
    records = []
    for label, room_bytes in trial["smallest_room_bytes"].items():
        least_mib = math.ceil((trial["fixed_bytes"] + room_bytes) / MIB)
        for budget_mib in range(least_mib + 10, 2 * least_mib, 10):
            contender = Contender(label, "snugfit", budget_mib, whole_tensors="whole" in label)
            with contextlib.suppress(ContenderFailedError):
                [record] = race(workload, [contender], turns)
                if record["peak_bytes"] <= budget_mib * MIB:
                    records.append(record | {"simulated_mib": least_mib})
                    break
    return records


def cuda(workload: str, turns: int) -> list[dict]:
    """One at a time, since the card may be small. A contender that does not fit is left out."""
    if not shutil.which("nvidia-smi") and not Path("/etc/nv_tegra_release").exists():
        print("skipped: there is no CUDA GPU")
        return []

    def run(label: str, method: str, **options) -> list[dict]:
        with contextlib.suppress(ContenderFailedError):
            return race(workload, [Contender(label, method, cuda=True, **options)], turns, 1, 4)
        return []

    records = run("plain", "plain")
    if not records:
        return []
    peak_mib = records[0]["gpu_peak_bytes"] // MIB
    records += run("save_on_cpu", "save_on_cpu") + run("checkpointing", "checkpoint")
    for budget_mib in (peak_mib // 2, peak_mib // 4):
        records += run("snugfit", "snugfit", gpu_mib=budget_mib, recompute=True)
        records += run("whole-tensor swapping", "snugfit", gpu_mib=budget_mib, whole_tensors=True)
    return records


def short_steps(workload: str, turns: int) -> list[dict]:
    return race(workload, [PLAIN, TUNED, AMPLE], 4 * turns, steps_per_turn=40)


def planning(operators: str, turns: int) -> list[dict]:
    return [{"seconds": [planning_seconds(int(operators)) for _ in range(turns)]}]


# Each suite's function, the cases that it runs, and its number of steady turns.
SUITES = {
    "budgets": (budgets, ("R", "D", "S", "B"), 3),
    "breadth": (breadth, tuple(ARCHITECTURES), 5),
    "throttled": (throttled, ("R", "D", "S"), 3),
    "compiled": (compiled, ("R", "D", "S"), 2),
    "compiled-gradients": (compiled_gradients, ("R", "D"), 1),
    "forecast": (lambda _, turns: forecast_errors("microsoft/resnet-50", turns), ("R",), 3),
    "kernels": (lambda _, turns: kernel_seconds(turns), ("all",), 15),
    "together": (together, ("D", "R"), 3),
    "no-help": (no_help, ("D", "R"), 20),
    "cards": (lambda case, _: simulated_cards(case), ("R", "D", "S"), 1),
    "cuda": (cuda, ("R", "D", "S"), 10),
    "peers": (peers, ("R", "D", "S"), 5),
    "offloading": (offloading, ("R", "D", "S"), 3),
    "slow-drive": (slow_drive, ("R", "D", "S"), 2),
    "smallest": (smallest_budget, ("R", "D", "S"), 1),
    "short-steps": (short_steps, ("small",), 5),
    "planning": (planning, ("10000", "100000"), 3),
}
