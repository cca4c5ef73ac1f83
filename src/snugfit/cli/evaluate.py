"""`snugfit eval`."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli import options
from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, show
from snugfit.recipes.scores import Score, Scores, score_fields
from snugfit.weights.precision import Precision

_MAX_MISTAKES = 3


@options.grouped
def evaluate(
    model: options.ModelOptions,
    data: Annotated[Path, typer.Option(metavar="PATH", help="Laid out as for train.")],
    files: options.FileOptions,
    budget: options.BudgetOptions,
    batch_size: options.ForwardBatchSize = None,
    max_length: options.MaxLength = None,
    precision: options.Products = Precision.AUTO,
    as_json: JsonFlag = False,
) -> None:
    """Score a trained model, under a memory budget.

    It uses the data's test files, else its validation files, else all of it. Examples that
    the model was trained on are counted, and the others are scored apart.

    \b
    Example:
      snugfit eval --model run --data new-tickets.csv
    """
    with reporting_problems(as_json):
        prepare_recipes()
        with hosting(budget) as (runtime, host):
            from snugfit.recipes import reporting, using

            source = model.source
            trained = using.load_trained(source, host, max_tokens=max_length, precision=precision)
            scores = using.score_on(trained, source, data, files.hints, batch_size, host)
    classes, stats = (*getattr(trained, "classes", ()), reporting.OTHER_LABEL), runtime.stats()
    confusion = [
        {"label": classes[true], "predicted": classes[said], "count": count}
        for true, said, count in scores.overall.confusion
    ]
    by_label = [
        {"label": classes[number], "found": found, "missed": missed, "wrongly_given": extra}
        for number, found, missed, extra in scores.overall.tallies
    ]
    fields = (
        dataclasses.asdict(stats)
        | _fields(scores)
        | {"confusion": confusion, "by_label": by_label, "precision": trained.precision}
    )
    rows = reporting.describe_scores(scores, trained.task)
    if mistakes := _commonest_mistakes(scores.test or scores.overall, classes):
        rows["mistakes"] = mistakes
    show(as_json, fields, rows | memory_rows(stats))


def _fields(scores: Scores) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, score in vars(scores).items():
        fields |= score_fields(score, "eval" if name == "overall" else name)
    if scores.unknown:  # a count of none would be a claim
        fields |= {key: fields[key] or None for key in ("trained_examples", "validation_examples")}
    return fields


def _commonest_mistakes(score: Score, classes: Sequence[str]) -> str:
    counts = collections.Counter({(t, said): n for t, said, n in score.confusion if t != said})
    return "; ".join(
        f"{count} of {classes[true]} as {classes[said]}"
        for (true, said), count in counts.most_common(_MAX_MISTAKES)
    )
