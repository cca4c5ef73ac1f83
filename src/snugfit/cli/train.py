"""`snugfit train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli import options
from snugfit.cli.output import JsonFlag, SwapDirOption, prepare_recipes, reporting_problems, show
from snugfit.cli.progress import progress_display
from snugfit.recipes.job import Job, Progress, Stopped
from snugfit.units import format_size

_ENERGY = "{joules_per_step:.4g} J a step, {joules_per_example:.3g} J an image"


def train(
    model: options.Model,
    data: options.Data,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The model is saved in DIR/model.")],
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
            settings = {"write_limit": write_limit, "compute": compute, "optimize": optimize}
            show(as_json, *run_job(job, memory, swap_dir, **settings))
        except Stopped as stop:
            command = "the command without --restart" if restart else "the same command"
            advice = f"after step {stop.step}, which is saved. Run {command} to go on."
            show(as_json, {"steps": stop.step, "stopped": True}, {"stopped": advice})
            raise typer.Exit(128 + stop.signal) from None


def run_job(
    job: Job, memory: int | str, swap_dir: Path | None, **settings: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """Trains with a progress display. Returns the outcome as `show` takes it.

    `settings` go to the `Runtime`.
    """
    from snugfit.runtime import Runtime

    # A bad size is refused before the slow import.
    runtime = Runtime(memory, swap_dir=swap_dir, **settings)
    from snugfit.recipes import image_classification

    energy: dict[str, float | None] = {"joules_per_step": None, "joules_per_example": None}

    def report(progress: Progress) -> None:
        """Evaluation makes steps too, so the energy is taken while training is all there is."""
        display(progress)
        now = runtime.stats()
        per_example = now.joules / progress.examples if now.joules and progress.examples else None
        energy.update(joules_per_step=now.joules_per_step, joules_per_example=per_example)

    with runtime, progress_display(runtime.stats) as display:
        result = image_classification.train(job, runtime.step, report)
    stats = runtime.stats()
    rows = {
        "trained": f"{result.steps} steps on {result.train_examples} images in "
        f"{len(result.classes)} classes, in {result.train_seconds:.0f} s",
        "accuracy": f"{result.eval_accuracy:.1%} on {result.eval_examples} held-out images",
        "model": result.model_dir,
        "energy": _ENERGY.format_map(energy) if energy["joules_per_example"] else "unavailable",
        "swap": f"{format_size(stats.swap_written_bytes)} written, "
        f"{format_size(stats.learning_written_bytes)} of it one-off",
        "memory": f"peak {format_size(stats.peak_bytes)}, budget {format_size(stats.budget_bytes)}",
    }
    if stats.device:
        rows["device"] = f"{stats.device}, {stats.device_ops} operators shared"
    return dataclasses.asdict(stats) | dataclasses.asdict(result) | energy, rows
