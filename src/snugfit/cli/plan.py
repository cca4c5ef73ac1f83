"""`snugfit plan`."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from snugfit.cli import options
from snugfit.cli.output import (
    JsonFlag,
    SwapDirOption,
    prepare_recipes,
    reporting_problems,
    say,
    show,
)
from snugfit.recipes.job import Job
from snugfit.units import format_days, format_size

if TYPE_CHECKING:
    from snugfit.recipes.forecasting import Forecast, Prospect


def plan(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Ignored.", show_default=False)] = Path(),
    memory: options.Memory = "auto",
    write_limit: options.WriteLimit = "auto",
    compute: options.Compute = "cpu",
    optimize: options.Optimize = "speed",
    epochs: options.Epochs = None,
    max_steps: options.MaxSteps = None,
    batch_size: options.BatchSize = 16,
    lr: options.LearningRate = None,
    seed: options.Seed = 0,
    image_size: options.ImageSize = None,
    save_minutes: options.SaveMinutes = 10,
    save_steps: options.SaveSteps = None,
    restart: options.Restart = False,
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what `train` would need: memory, time and drive life, across budgets.

    It takes the arguments of `train`, and trains nothing.

    \b
    Example:
      snugfit plan --model microsoft/resnet-50 --data pets --batch-size 32
    """
    job = Job(
        model=model,
        data=data,
        out=out,
        epochs=epochs,
        max_steps=max_steps,
        batch_size=batch_size,
        learning_rate=lr,
        seed=seed,
        image_pixels=image_size,
    )
    with reporting_problems(as_json):
        prepare_recipes()
        from snugfit.recipes.forecasting import forecast
        from snugfit.runtime import Runtime

        runtime = Runtime(
            memory, swap_dir=swap_dir, write_limit=write_limit, compute=compute, optimize=optimize
        )
        result = forecast(job, runtime, lambda: say("Timing a few steps, with no training."))
    show(as_json, dataclasses.asdict(result), _summary(result))
    if not as_json:
        print(f"\n{'budget':>10} {'step':>8} {'whole run':>10} {'swap a day':>11}  drive life")
        for prospect in result.budgets:
            print(_row(prospect, result))


def _summary(result: "Forecast") -> dict[str, str]:
    rows = {
        "smallest budget": format_size(result.smallest_budget_bytes),
        "with identical bits": format_size(result.smallest_exact_budget_bytes),
        "with no writes": format_size(result.smallest_no_write_budget_bytes),
        "at full speed": format_size(result.ample_budget_bytes),
        "steps": str(result.steps),
        "drive": result.drive,
        "write limit": result.write_limit.removesuffix(f" of {result.drive}"),
    }
    if result.requested_budget_bytes < result.smallest_budget_bytes:
        rows["--memory"] = f"{format_size(result.requested_budget_bytes)} is too little"
    return rows


def _row(prospect: "Prospect", result: "Forecast") -> str:
    minutes = prospect.step_seconds * result.steps / 60
    duration = f"{minutes:.0f} min" if minutes < 120 else format_days(minutes / 60 / 24)
    life = format_days(prospect.drive_life_days) if prospect.drive_life_days else "no wear"
    notes = {
        "--memory": prospect.budget_bytes == result.requested_budget_bytes,
        "over the write limit": not prospect.within_write_limit,
        "tiled, so last bits may differ": not prospect.exact,
    }
    return (
        f"{format_size(prospect.budget_bytes):>10} {prospect.step_seconds:>6.3g} s {duration:>10} "
        f"{format_size(prospect.written_bytes_per_day):>11}  {life:<14}  "
        + "; ".join(note for note, applies in notes.items() if applies)
    ).rstrip()
