"""`snugfit demo`."""

from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli.options import BudgetOptions, Device
from snugfit.cli.output import (
    JsonFlag,
    SwapDirOption,
    prepare_recipes,
    reporting_problems,
    say,
    show,
)
from snugfit.cli.train import run_job
from snugfit.errors import storage_errors
from snugfit.system.limits import AutomaticBudget
from snugfit.units import MIB, format_size


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the images and the model.")] = Path(
        "runs/demo"
    ),
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune on handwritten digits, in half the memory that plain PyTorch needs."""
    with reporting_problems(as_json):
        prepare_recipes("sklearn")
        from snugfit.recipes import demo as recipe

        say(f"Writing scikit-learn's digits to {out}, and fetching {recipe.PRETRAINED}.")
        with storage_errors(f"The folder {out} cannot be written"):
            job, failure = recipe.prepare(out)
        if failure:
            say(f"{failure}. So this trains a small built-in network instead.")

        say(f"Measuring plain PyTorch on the first {recipe.PLAIN_STEPS} steps.")
        plain = recipe.measure_plain(job)
        budget_bytes = AutomaticBudget().total_bytes
        if plain:
            budget_bytes = min(budget_bytes, plain.peak_bytes // 2 // MIB * MIB)
            verdict = f"peak {format_size(plain.peak_bytes)}"
        else:
            verdict = "killed, most likely for memory"
        say(f"Plain PyTorch: {verdict}. Training with snugfit in {format_size(budget_bytes)}.")

        budget = BudgetOptions(f"{budget_bytes}B", swap_dir=swap_dir, device=Device.CPU)
        fields, rows = run_job(recipe.fit_to_time(job, plain), budget)
        fields |= {"pretrained": not failure, "plain_peak_bytes": plain and plain.peak_bytes}
        rows["snugfit"] = rows.pop("memory")
        show(as_json, fields, rows | {"plain PyTorch": verdict})
