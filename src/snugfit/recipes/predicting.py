"""A classifier's answers for new inputs."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit.data.opening import open_inputs
from snugfit.data.records import Examples, Picture, Text
from snugfit.data.tasks import Columns, Task
from snugfit.errors import OptionError, warn
from snugfit.recipes.batching import Prefetcher
from snugfit.recipes.host import Host
from snugfit.recipes.models.base import Classifier


class Prediction(NamedTuple):
    input: str  # a text, or an image's path
    ranking: list[tuple[str, float]]  # labels and their probabilities, the likeliest first


class _TypedTexts:
    """`Examples` from the command line."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = [text.encode(errors="replace").decode() for text in texts]

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Text:
        return Text(self._texts[index], None)

    def place(self, index: int) -> str:
        return f"--text number {index + 1}"


def open_all(
    model: Classifier, paths: Sequence[Path], texts: Sequence[str], columns: Columns, host: Host
) -> list[Examples]:
    if texts and model.task is not Task.TEXT:
        raise OptionError("--text needs a text classifier, and this model classifies images.")
    typed: list[Examples] = [_TypedTexts(texts)] if texts else []
    return typed + [open_inputs(p, model.task, columns, make_room=host.make_room) for p in paths]


def predict(
    model: Classifier, examples: Examples, top: int, batch_size: int | None, host: Host
) -> Iterator[Prediction]:
    """In the order of the inputs."""
    items, classes, size = (
        model.index(examples),
        model.classes,
        batch_size or model.forward_batch_size,
    )
    for note in items.notes:
        warn(note)
    orders = (range(start, min(start + size, len(items))) for start in range(0, len(items), size))
    with contextlib.closing(Prefetcher(items.batch)(orders)) as batches:
        for indexes, batch in batches:
            with host.step(), torch.no_grad():
                best = model.logits(batch.to(host.device)).softmax(-1).topk(min(top, len(classes)))
                rows = zip(indexes, best.indices.tolist(), best.values.tolist(), strict=True)
            for index, numbers, probabilities in rows:
                example = examples[index]
                shown = str(example.path) if isinstance(example, Picture) else example.text
                labels = (classes[number] for number in numbers)
                yield Prediction(shown, list(zip(labels, probabilities, strict=True)))
