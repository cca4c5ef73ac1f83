"""`snugfit eval`."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli import options
from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, show
from snugfit.cli.train import score_fields
from snugfit.recipes.job import Score

_MOST_MISTAKES = 3


@options.grouped
def evaluate(
    model: options.ModelOptions,
    data: Annotated[Path, typer.Option(metavar="PATH", help="Laid out as for train.")],
    columns: options.ColumnOptions,
    budget: options.BudgetOptions,
    batch_size: options.ForwardBatchSize = None,
    max_length: options.MaxLength = None,
    as_json: JsonFlag = False,
) -> None:
    """Score a trained model, under a memory budget.

    It uses the data's test files, else its validation files, else all of it.

    \b
    Example:
      snugfit eval --model run --data new-tickets.csv
    """
    with reporting_problems(as_json):
        prepare_recipes()
        with hosting(budget) as (runtime, host):
            from snugfit.recipes import using

            trained = using.load_trained(model.source, host, max_tokens=max_length)
            score = using.score_on(trained, data, columns.columns, batch_size, host)
    classes, stats = getattr(trained, "classes", ()), runtime.stats()
    confusion = [
        {"label": classes[true], "predicted": classes[said], "count": count}
        for true, said, count in score.confusion
    ]
    fields = dataclasses.asdict(stats) | score_fields(score, "eval") | {"confusion": confusion}
    rows = {"result": f"{score} on {score.examples} examples"}
    if mistakes := _commonest_mistakes(score, classes):
        rows["mistakes"] = mistakes
    show(as_json, fields, rows | memory_rows(stats))


def _commonest_mistakes(score: Score, classes: Sequence[str]) -> str:
    counts = collections.Counter({(t, said): n for t, said, n in score.confusion if t != said})
    return "; ".join(
        f"{count} of {classes[true]} as {classes[said]}"
        for (true, said), count in counts.most_common(_MOST_MISTAKES)
    )
