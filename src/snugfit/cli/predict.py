"""`snugfit predict`."""

import csv
import dataclasses
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli import options
from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, show
from snugfit.data.tasks import Task
from snugfit.errors import DataError, OptionError, storage_errors
from snugfit.system.durable import NewFile
from snugfit.system.terminal import printable

if TYPE_CHECKING:
    from snugfit.recipes.predicting import Prediction

# A spreadsheet runs a cell that starts so, unless it is a plain number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?(e[-+]\d+)?\Z)\s*[-+=@]")


@options.grouped
def predict(
    model: options.ModelOptions,
    files: options.FileOptions,
    budget: options.BudgetOptions,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Images, folders, tables or lines of text."),
    ] = None,
    data: Annotated[list[Path] | None, typer.Option(metavar="PATH", help="The same.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text to classify.")] = None,
    pair: Annotated[list[str] | None, typer.Option(help="The second text of a pair.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new CSV file.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Labels for each input.")] = 1,
    batch_size: options.ForwardBatchSize = None,
    as_json: JsonFlag = False,
) -> None:
    """Classify new images or texts, under a memory budget. It prints CSV.

    \b
    Examples:
      snugfit predict --model run photos/ --out labels.csv
      snugfit predict --model run --text "My card has not arrived" --top 3
    """
    with reporting_problems(as_json):
        if not (paths := [*(inputs or ()), *(data or ())]) and not text:
            raise OptionError(
                "There is nothing to classify. Name files or folders, or pass --text."
            )
        for path in paths:
            if not os.path.exists(path) and " " in str(path) and len(path.parts) == 1:
                raise DataError(f"{path} does not exist. To classify it as a text, pass --text.")
        if out and out.exists():
            raise OptionError(f"{out} exists. Remove it, or choose another --out.")
        prepare_recipes()
        with hosting(budget) as (runtime, host):
            from snugfit.recipes import predicting, using
            from snugfit.recipes.models.classifier import Classifier

            trained = using.load_trained(model.source, host, Task.IMAGES, Task.TEXT)
            assert isinstance(trained, Classifier)
            opened = predicting.open_all(trained, paths, text or (), pair or (), files.hints, host)
            predictions = itertools.chain.from_iterable(
                predicting.predict(trained, examples, top, batch_size, host) for examples in opened
            )
            fields: dict[str, Any] = {"examples": sum(map(len, opened))}
            if out:
                _write(out, _csv_lines(predictions))
            elif as_json:
                fields["predictions"] = list(map(_as_fields, predictions))
            else:
                sys.stdout.writelines(_csv_lines(predictions))
                return
    rows = {"predicted": f"{fields['examples']} inputs, in {out}", **memory_rows(runtime.stats())}
    show(as_json, dataclasses.asdict(runtime.stats()) | fields, rows)


def _as_fields(prediction: "Prediction") -> dict[str, Any]:
    inputs, ranking, labels, score = prediction
    if score is not None:
        return {**inputs, "score": score}
    best, *others = ({"label": name, "probability": p} for name, p in ranking)
    return {**inputs, **({} if labels is None else {"labels": labels}), **best, "others": others}


def _csv_lines(predictions: Iterable["Prediction"]) -> Iterator[str]:
    names: list[str] = []
    for inputs, ranking, labels, score in predictions:
        cells = inputs | ({} if labels is None else {"labels": "|".join(labels)})
        cells |= {} if score is None else {"score": f"{score:.6g}"}
        for rank, (name, probability) in enumerate(ranking, start=1):
            ending = f"_{rank}" if rank > 1 else ""
            cells |= {f"label{ending}": name, f"probability{ending}": f"{probability:.4f}"}
        if not names:
            yield _line(names := list(cells))
        yield _line([cells.get(name, "") for name in names])


def _line(cells: list[str]) -> str:
    line, texts = io.StringIO(), map(printable, cells)
    writer = csv.writer(line, lineterminator="\n")
    writer.writerow(f"'{text}" if _FORMULA.match(text) else text for text in texts)
    return line.getvalue()


def _write(path: Path, lines: Iterable[str]) -> None:
    with storage_errors(f"{path} cannot be written"), NewFile(path) as file:
        for line in lines:
            file.write(line.encode())
        file.commit()
