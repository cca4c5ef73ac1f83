"""`snugfit train`."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli.output import JsonFlag, SwapDirOption, prepare_recipes, reporting_problems, show
from snugfit.cli.progress import progress_display
from snugfit.recipes.job import Job, Stopped
from snugfit.units import format_size


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a positive number")
    return value


def train(
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_DIR", help="A Hugging Face model, or its folder.")
    ],
    data: Annotated[Path, typer.Option(metavar="DIR", help="A folder of class folders.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model is saved in DIR/model.")],
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="The budget, such as 900MiB, 2g or 60%.")
    ] = "auto",
    epochs: Annotated[
        int | None, typer.Option(min=1, help="[default: 3, or as --max-steps needs]")
    ] = None,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The most images in a step.")] = 16,
    lr: Annotated[
        float | None,
        typer.Option(callback=_positive, help="[default: 1e-3 with batch norm, else 1e-4]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    image_size: Annotated[
        int | None, typer.Option(min=8, help="Pixels a side. [default: the model's own]")
    ] = None,
    save_minutes: Annotated[
        float, typer.Option(callback=_positive, help="Save a snapshot this often.")
    ] = 10,
    save_steps: Annotated[int | None, typer.Option(min=1, help="Save every so many too.")] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Start over, though DIR has snapshots.")
    ] = False,
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune an image classifier under a memory budget.

    Ctrl-C and SIGTERM save a snapshot and stop. The same command then goes on from there.

    \b
    Example:
      snugfit train --model microsoft/resnet-50 --data pets --out run --memory 1GiB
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
        resumable=True,
        restart=restart,
        save_steps=save_steps,
        save_seconds=60 * save_minutes,
    )
    with reporting_problems(as_json):
        prepare_recipes()
        try:
            show(as_json, *run_job(job, memory, swap_dir))
        except Stopped as stop:
            command = "the command without --restart" if restart else "the same command"
            advice = f"after step {stop.step}, which is saved. Run {command} to go on."
            show(as_json, {"steps": stop.step, "stopped": True}, {"stopped": advice})
            raise typer.Exit(128 + stop.signal) from None


def run_job(
    job: Job, memory: int | str, swap_dir: Path | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Trains with a progress display. Returns the outcome as `show` takes it."""
    from snugfit.runtime import Runtime

    runtime = Runtime(memory, swap_dir=swap_dir)  # a bad size is refused before the slow import
    from snugfit.recipes import image_classification

    with runtime, progress_display(runtime.stats) as report:
        result = image_classification.train(job, runtime.step, report)
    stats = runtime.stats()
    rows = {
        "trained": f"{result.steps} steps on {result.train_examples} images in "
        f"{len(result.classes)} classes, in {result.train_seconds:.0f} s",
        "accuracy": f"{result.eval_accuracy:.1%} on {result.eval_examples} held-out images",
        "model": result.model_dir,
        "swap": f"{format_size(stats.swap_written_bytes)} written",
        "memory": f"peak {format_size(stats.peak_bytes)}, budget {format_size(stats.budget_bytes)}",
    }
    return dataclasses.asdict(stats) | dataclasses.asdict(result), rows
