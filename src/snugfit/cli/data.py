"""`snugfit data`."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli import options
from snugfit.cli.output import JsonFlag, SwapDirOption, prepare_recipes, reporting_problems, show
from snugfit.recipes.job import Source, passage_characters
from snugfit.system.terminal import printable, printable_line

if TYPE_CHECKING:
    from snugfit.data.records import Dataset
    from snugfit.recipes.previewing import Preview, Run

_MAX_CLASSES, _MAX_SKIPPED, _MAX_CHARACTERS = 30, 10, 600


@options.grouped
def data(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="What train takes as --data.")],
    files: options.FileOptions,
    meaning: options.MeaningOptions,
    model: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="Show its tokens, and the lengths.")
    ] = None,
    trust_remote_code: options.Trust = False,
    max_length: options.MaxLength = None,
    samples: Annotated[int, typer.Option(min=0, metavar="N", help="Examples to show.")] = 3,
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what train would learn from your files, and what it would leave out.

    \b
    Examples:
      snugfit data reviews.xlsx
      snugfit data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    with reporting_problems(as_json):
        prepare_recipes()
        from snugfit.data import summary
        from snugfit.data.opening import open_dataset
        from snugfit.data.records import Resources

        dataset = open_dataset(
            path,
            meaning.task,
            meaning.add_to(files.hints),
            resources=Resources(swap_directory=swap_dir),
            passage_characters=passage_characters(max_length),
        )
        chosen, tokens = summary.spaced(dataset, samples), None
        if model:
            from snugfit.recipes.previewing import preview

            tokens = preview(dataset, Source(model, trust_remote_code), max_length, chosen)
    fields = _fields(dataset) | {
        "samples": [summary.sample_of(dataset, i)._asdict() for i in chosen]
    }
    rows = summary.overview(dataset, _MAX_CLASSES)
    if tokens:
        _add_tokens(fields, rows, tokens)
    show(as_json, fields, rows)
    if as_json:
        return
    unnamed = [entry for entry in dataset.skipped if entry not in " ".join(dataset.notes)]
    for line in (*fields["notes"], *(f"Left out: {entry}" for entry in unnamed[:_MAX_SKIPPED])):
        print(f"- {printable_line(line)}")
    for number, index in enumerate(chosen):
        print(f"\n{printable_line(dataset.train.place(index))}")
        parts = {name: fields["samples"][number][name] for name in ("input", "target")}
        if tokens:
            marked = "\n\n".join("".join(map(_marked, item)) for item in tokens.samples[number])
            parts = {"tokens": marked} | ({"target": parts["target"]} if dataset.labelling else {})
        for name, value in parts.items():
            text = printable(value if name == "tokens" else _shortened(str(value)))
            print(f"  {name:<6}  {textwrap.indent(text, 10 * ' ').lstrip(' ')}")


def _fields(dataset: "Dataset") -> dict[str, Any]:
    return {
        "task": dataset.task,
        "labels": dataset.labelling,
        "has_pairs": dataset.has_pairs,
        "classes": dataset.classes,
        "class_counts": dataset.class_counts,
        "scores": dataset.spread and dataset.spread._asdict(),
        "pixel_range": dataset.pixel_range,
        "train_examples": len(dataset.train),
        "validation_examples": len(dataset.validation),
        "test_examples": len(dataset.test),
        "skipped_examples": dataset.skipped_count,
        "skipped": dataset.skipped,
        "notes": dataset.notes,
    }


def _add_tokens(fields: dict[str, Any], rows: dict[str, str], preview: "Preview") -> None:
    fields |= {"lengths": preview.lengths, "notes": (*fields["notes"], *preview.notes)}
    rows["tokens"] = "{min:,} to {max:,}, typically {median:,}, and {total:,} an epoch".format_map(
        preview.lengths
    )
    if "learned" in preview.lengths:
        rows["tokens"] += f". It learns {preview.lengths['learned']:,}, shown below [[like this]]"
    for sample, items in zip(fields["samples"], preview.samples, strict=True):
        runs = [run for item in items for run in item]
        sample["tokens"] = [token for run in runs for token in run.tokens]
        if "learned" in preview.lengths:
            sample["learned"] = [run.is_learned for run in runs for _ in run.tokens]
            sample["input"] = "".join(run.text for run in runs if not run.is_learned)
            sample["target"] = "".join(run.text for run in runs if run.is_learned)


def _marked(run: "Run") -> str:
    return f"[[{_shortened(run.text)}]]" if run.is_learned else _shortened(run.text)


def _shortened(text: str) -> str:
    half = _MAX_CHARACTERS // 2
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} … {text[-half:]}"
