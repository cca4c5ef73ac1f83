"""What a data set will teach, in words and in a few of its examples."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from snugfit.data.files import shown
from snugfit.data.findings import quoted
from snugfit.data.records import Completion, Conversation, Dataset, Passage, Picture, Turn


class Sample(NamedTuple):
    input: str
    target: str | list[str] | float  # a class or what is learned, several classes, or a score


def overview(dataset: Dataset, most_classes: int) -> dict[str, str]:
    sizes = {"train on": dataset.train, "validate": dataset.validation, "test": dataset.test}
    rows = {
        "task": dataset.task.describe(dataset.labelling) + ", of pairs" * dataset.has_pairs,
        "examples": ", ".join(f"{len(split):,} to {use}" for use, split in sizes.items())
        + (f", and {dataset.skipped_count:,} left out" if dataset.skipped_count else ""),
    }
    if classes := dataset.classes:
        counts = sorted(zip(classes, dataset.class_counts, strict=True), key=lambda c: -c[1])
        listed = ", ".join(f"{quoted(name)} {count:,}" for name, count in counts[:most_classes])
        if rest := counts[most_classes:]:
            listed += f", and {len(rest):,} more, down to {quoted(rest[-1][0])} {rest[-1][1]:,}"
        rows["classes"] = f"{len(classes):,}, with so many to train on: {listed}"
    if spread := dataset.spread:
        rows["scores"] = f"from {spread.low:g} to {spread.high:g}, with a mean of {spread.mean:.4g}"
    if ends := dataset.pixel_range:
        rows["pixels"] = f"with more than 8 bits, {ends[0]:g} is black and {ends[1]:g} is white"
    return rows


def in_short(dataset: Dataset) -> str:
    """Before training."""
    asked, target = sample_of(dataset, 0)
    learned = quoted(target) if isinstance(target, str) else str(target)[:200]
    rows = overview(dataset, most_classes=5)
    rows["such as"] = f"{quoted(asked)} -> {learned}" if asked else learned
    return "\n".join(f"{name:<8}  {value}" for name, value in rows.items())


def spaced(dataset: Dataset, count: int) -> list[int]:
    """So many of the training examples, from all over."""
    count = min(count, len(dataset.train))
    return [number * len(dataset.train) // count for number in range(count)]


def sample_of(dataset: Dataset, index: int) -> Sample:
    example: Any = dataset.train[index]
    if isinstance(example, Passage):
        return Sample("", example.text)
    if isinstance(example, Completion):
        return Sample(*example)
    if isinstance(example, Conversation):
        asked = (f"{t.role}: {_said(t)}" for t in example.turns if not t.is_learned)
        answers = (_said(turn) for turn in example.turns if turn.is_learned)
        return Sample(
            _lines([example.tools and f"tools: {example.tools}", *asked]), _lines(answers)
        )
    given = shown(example.path) if isinstance(example, Picture) else _lines(example[::2])
    if isinstance(label := example.label, tuple):
        return Sample(given, [dataset.classes[number] for number in label])
    return Sample(given, dataset.classes[label] if isinstance(label, int) else label)


def _said(turn: Turn) -> str:
    calls = (f"{call.name}({call.arguments})" for call in turn.calls)
    return _lines([turn.reasoning and f"<think>{turn.reasoning}</think>", turn.content, *calls])


def _lines(parts: Iterable[str]) -> str:
    return "\n".join(filter(None, parts))
