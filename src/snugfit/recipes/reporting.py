"""A run's result, in words for the terminal and on its page."""

import contextlib
from pathlib import Path

from snugfit.data.tasks import Task
from snugfit.recipes.job import Job, Result
from snugfit.recipes.scores import Score, Scores
from snugfit.report.files import put_aside
from snugfit.report.markup import counted, escape
from snugfit.report.records import Training
from snugfit.runtime import Runtime

OTHER_LABEL = "(no class of the model)"

_NOUNS = {Task.IMAGES: "image", Task.TEXT: "text", Task.LANGUAGE: "example"}


def describe(result: Result, *, is_stopped: bool = False) -> dict[str, str]:
    noun, validation = _NOUNS[result.task], result.validation
    classes = f" in {len(result.classes)} classes" if result.classes else ""
    before = result.initial_eval_loss
    rows = {
        "test": _describe_test(result.test_split, noun),
        "validation": "none yet"
        if validation is None
        else f"{validation} on the {counted(validation.examples, noun)} that chose step "
        f"{result.best_step}"
        + (f" (loss {before:.3f} before training)" if before is not None else ""),
        "trained": f"{result.steps} steps on {counted(result.train_examples, noun)}{classes}, "
        f"{result.trained_parameters:,} weights, by {result.optimizer.description}",
    }
    if result.precision:
        rows["precision"] = f"{result.precision.value} products with the frozen weights"
    left = result.planned_steps - result.steps
    if is_stopped:
        rows["test"] = "none yet"
        rows["stopped"] = f"with {left} steps left. The same command goes on from there"
    elif result.stopped_early:
        rows["stopped early"] = f"with {left} steps left, since the validation score got no better"
    elif left:
        rows["time limit"] = f"reached with {left} steps left. The same command goes on from there"
    return rows


def describe_scores(scores: Scores, task: Task) -> dict[str, str]:
    """For `snugfit eval`."""

    def share(score: Score) -> str:
        return f"{score.examples:,} of {counted(scores.overall.examples, _NOUNS[task])}"

    rows = {}
    if test := scores.test:
        rows["test"] = f"{test} on the {share(test)} that had no part in the model"
    elif unknown := scores.unknown:
        rows["result"] = f"{unknown} on {share(unknown)}, which it may have been trained on"
    else:
        rows["test"] = "none, since every example had a part in the model"
    if trained := scores.trained:
        rows["trained on"] = f"{share(trained)}: {trained}"
    if validation := scores.validation:
        rows["validation"] = f"{share(validation)}, which chose the model: {validation}"
    rows.setdefault("trained on", "unknown: the model has no record" if scores.unknown else "none")
    return rows


def write_page(job: Job, result: Result, runtime: Runtime, *, is_stopped: bool = False) -> str:
    """Returns its path."""
    path, facts = job.out / "report.html", describe(result, is_stopped=is_stopped)
    # Only the process that trained knows its memory and wear, so its page is kept.
    if result.steps == result.resumed_step and _is_newer(path, job.snapshot_directory):
        with contextlib.suppress(OSError):
            if escape(facts["test"]).encode() in path.read_bytes():
                return str(path)
            put_aside(path, path.with_suffix(".previous.html"))
    test = result.test
    cells = score.confusion if (score := test or result.validation) else ()
    tallies = score.tallies if score else ()
    has_others = any(row[0] == len(result.classes) for row in (*cells, *tallies))
    training = Training(
        title=f"{result.task.describe(result.labels).capitalize()}: {job.out.resolve().name}",
        headlines=_headlines(test),
        facts={"model": job.model.name, "data": str(job.data), **facts},
        metrics=job.metrics_path,
        classes=result.classes + (OTHER_LABEL,) * has_others,
        confusion={(true, said): count for true, said, count in cells} or None,
        tallies=tallies,
        points=score.points if score else (),
        scored_split="test" if test else "validation",
        samples=result.samples,
        notes=result.notes,
        other_written_bytes=result.written_bytes,
    )
    runtime._write_page(path, training)
    return str(path)


def _describe_test(scores: Scores | None, noun: str) -> str:
    if scores and (test := scores.test):
        repeated = scores.overall.examples - test.examples
        more = f", leaving out {repeated:,} that had" if repeated else ""
        return f"{test} on {counted(test.examples, noun)} that had no part in the model{more}"
    if scores and (unknown := scores.unknown):
        return (
            f"none, since the starting model may have been trained on the test {noun}s. It has "
            f"{unknown} on {unknown.examples:,} of them"
        )
    return f"none, since every {noun} had a part in the model. Score it on others with snugfit eval"


def _headlines(test: Score | None) -> dict[str, str]:
    if not test:
        return {"Test score": "none"}
    if test.f1 is not None:
        return {
            f"Test F1, on {test.examples:,}": f"{test.f1:.1%}",
            "By class": f"{test.macro_f1:.1%}",
        }
    if test.rmse is not None:
        name, value, interval, form = "RMSE", test.rmse, test.rmse_interval, ".3g"
    elif test.accuracy is None:
        name, value, interval, form = "loss", test.loss, test.loss_interval, ".3g"
    else:
        name, value, interval, form = "accuracy", test.accuracy, test.accuracy_interval, ".1%"
    return {
        f"Test {name}, on {test.examples:,}": f"{value:{form}}",
        "95% interval": f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else "",
    }


def _is_newer(path: Path, than: Path) -> bool:
    try:
        return path.stat().st_mtime_ns >= than.stat().st_mtime_ns
    except OSError:
        return False
