"""From the budget's options to a runtime, and from that to what a command says of it."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from snugfit.cli.options import BudgetOptions, Device
from snugfit.cli.pulse import pulse
from snugfit.errors import OptionError
from snugfit.stats import Stats
from snugfit.units import format_size

if TYPE_CHECKING:
    from snugfit.ranks import Ranks
    from snugfit.recipes.host import Host
    from snugfit.runtime import Runtime


def make_runtime(budget: BudgetOptions, device: str = "cpu") -> "Runtime":
    from snugfit.runtime import Runtime

    return Runtime(
        budget.memory,
        swap_dir=budget.swap_dir,
        write_limit=budget.write_limit,
        compute=budget.compute,
        optimize=budget.optimize,
        gpu_memory=(budget.gpu_memory or "auto") if device == "cuda" else None,
    )


@contextlib.contextmanager
def hosting(
    budget: BudgetOptions, ranks: "Ranks | None" = None, *, spares_drive: bool = False
) -> Iterator[tuple["Runtime", "Host"]]:
    pulse.begin("starting")
    device = choose_device(budget)
    runtime = make_runtime(budget, device)  # a bad size is refused before the slow import
    runtime._tuning = dataclasses.replace(
        runtime._tuning, spares_drive=spares_drive, advises_optimizer=False
    )
    # A budget that cannot hold the libraries is then refused at entry, and not overrun by them.
    importlib.import_module("transformers.modeling_utils")
    from snugfit.recipes.host import Host

    pulse.begin("working")
    with runtime:
        yield runtime, Host(runtime, device, ranks)


def choose_device(budget: BudgetOptions) -> str:
    from snugfit.memory.cuda.device import cuda_problem

    if budget.device is Device.CPU:
        if budget.gpu_memory:
            raise OptionError("--gpu-memory does not apply with --device cpu.")
        return "cpu"
    if budget.device is Device.AUTO and not budget.gpu_memory:
        return "cpu" if budget.compute != "cpu" or cuda_problem() else "cuda"
    if problem := cuda_problem():
        option = "--gpu-memory" if budget.device is Device.AUTO else "--device cuda"
        raise OptionError(f"{option} needs a CUDA GPU, and {problem}.")
    return "cuda"


def memory_rows(stats: Stats) -> dict[str, str]:
    rows = {"memory": stats.describe_memory()}
    if stats.gpu:
        peak, budget = format_size(stats.gpu_peak_bytes), format_size(stats.gpu_budget_bytes)
        rows["gpu"] = f"{stats.gpu}: peak {peak}, budget {budget}"
    if stats.device:
        rows["device"] = f"{stats.device}, {stats.device_ops} operators shared"
    return rows | ({"next": stats.advice} if stats.advice else {})
