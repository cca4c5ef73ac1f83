"""`snugfit plan`."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli.hosting import make_runtime
from snugfit.cli.job_options import JobOptions
from snugfit.cli.options import (
    BudgetOptions,
    Device,
    FileOptions,
    MeaningOptions,
    ModelOptions,
    grouped,
)
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, say, show
from snugfit.cli.pulse import pulse
from snugfit.errors import OptionError
from snugfit.units import format_days, format_size

if TYPE_CHECKING:
    from snugfit.memory.forecaster import Forecast, Prospect


@grouped
def plan(
    model: ModelOptions,
    options: JobOptions,
    meaning: MeaningOptions,
    files: FileOptions,
    budget: BudgetOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Ignored.", show_default=False)] = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Show what `train` would need on the CPU: memory, time and drive life, across budgets.

    It takes the arguments of `train`, and trains nothing. For a script of your own, see
    `snugfit plan --script --help`.

    \b
    Examples:
      snugfit plan --model microsoft/resnet-50 --data pets --batch-size 32
      snugfit plan --script train.py --epochs 3
    """
    with reporting_problems(as_json):
        if budget.device is Device.CUDA or budget.gpu_memory:
            raise OptionError("plan forecasts only the CPU. Leave out --device and --gpu-memory.")
        prepare_recipes()
        pulse.begin("planning")
        from snugfit.recipes.forecasting import forecast

        job, runtime = options.job(model, files, meaning, out), make_runtime(budget)
        result = forecast(job, runtime, lambda: say("Timing a few steps, with no training."))
    budgets = {one.value: size_bytes for one, size_bytes in result.budgets.items()}
    *better, last = budgets or [""]
    steps = ", ".join(f"{name} from {format_size(budgets[name])}" for name in better)
    fields = {"optimizer": result.optimizer.value, "optimizer_budgets": budgets}
    rows = {"optimizer": result.optimizer.value, "auto takes": last and f"{steps}, else {last}"}
    show_forecast(result.forecast, as_json, fields, rows)


def show_forecast(
    result: "Forecast",
    as_json: bool,
    fields: Mapping[str, Any] = {},
    rows: Mapping[str, str] = {},
) -> None:
    given = {name: value for name, value in rows.items() if value}
    show(as_json, {**dataclasses.asdict(result), **fields}, given | _summary(result))
    if not as_json:
        whole_run = f"{'whole run':>10} " if result.steps else ""
        traffic = f"{'read a step':>12} {'swap a day':>11}  drive life"
        print(f"\n{'budget':>10} {'step':>8} {whole_run}{traffic}")
        for prospect in result.budgets:
            print(_row(prospect, result))


def _summary(result: "Forecast") -> dict[str, str]:
    rows = {
        "smallest budget": format_size(result.smallest_budget_bytes),
        "with identical bits": format_size(result.smallest_exact_budget_bytes),
        "with no writes": format_size(result.smallest_no_write_budget_bytes),
        "at full speed": format_size(result.ample_budget_bytes),
        "steps": str(result.steps or ""),
        "drive": result.drive,
        "write limit": result.write_limit.removesuffix(f" of {result.drive}"),
    }
    if result.requested_budget_bytes < result.smallest_budget_bytes:
        rows["--memory"] = f"{format_size(result.requested_budget_bytes)} is too little"
    return {name: value for name, value in rows.items() if value}


def _row(prospect: "Prospect", result: "Forecast") -> str:
    minutes = prospect.step_seconds * (result.steps or 0) / 60
    duration = f"{minutes:.0f} min" if minutes < 120 else format_days(minutes / 60 / 24)
    whole_run = f"{duration:>10} " if result.steps else ""
    life = format_days(prospect.drive_life_days) if prospect.drive_life_days else "no wear"
    notes = {
        "--memory": prospect.budget_bytes == result.requested_budget_bytes,
        "over the write limit": not prospect.within_write_limit,
        "tiled, so last bits may differ": not prospect.exact,
    }
    return (
        f"{format_size(prospect.budget_bytes):>10} {prospect.step_seconds:>6.3g} s {whole_run}"
        f"{format_size(prospect.read_bytes_per_step):>12} "
        f"{format_size(prospect.written_bytes_per_day):>11}  {life:<14}  "
        + "; ".join(note for note, applies in notes.items() if applies)
    ).rstrip()
