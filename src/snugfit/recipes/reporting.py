"""A run's result, in words for the terminal and on its page."""

import contextlib

from snugfit.data.tasks import Task
from snugfit.recipes.job import Job, Result
from snugfit.report.records import Training
from snugfit.runtime import Runtime

_NOUNS = {Task.IMAGES: "images", Task.TEXT: "texts", Task.LANGUAGE: "examples"}


def describe(result: Result) -> dict[str, str]:
    noun, held_out = _NOUNS[result.task], result.held_out
    classes = f" in {len(result.classes)} classes" if result.classes else ""
    before = result.initial_eval_loss
    rows = {
        "trained": f"{result.steps} steps on {result.train_examples} {noun}{classes}, "
        f"{result.trained_parameters:,} weights",
        "held out": f"{held_out} on {held_out.examples} {noun}, at step {result.best_step}"
        + (f" (loss {before:.3f} before training)" if before is not None else ""),
    }
    if result.test:
        rows["test"] = f"{result.test} on {result.test.examples} {noun}"
    if result.steps < result.planned_steps:
        left = result.planned_steps - result.steps
        rows["time limit"] = f"reached with {left} steps left. The same command goes on from there"
    return rows


def write_page(job: Job, result: Result, runtime: Runtime) -> str:
    """Returns its path."""
    path, score = job.out / "report.html", result.held_out
    with contextlib.suppress(OSError):  # only the process that trained knows its memory and wear
        is_current = path.stat().st_mtime_ns >= job.snapshot_directory.stat().st_mtime_ns
        if is_current and result.steps == result.resumed_step:
            return str(path)
    training = Training(
        title=f"{result.task.description.capitalize()}: {job.out.resolve().name}",
        facts={"model": job.model.name, "data": str(job.data), **describe(result)},
        metrics=job.metrics_path,
        classes=result.classes,
        confusion={(true, said): count for true, said, count in score.confusion} or None,
        notes=result.notes,
        other_written_bytes=result.written_bytes,
    )
    runtime._write_page(path, training)
    return str(path)
