"""A classifier's answers for new inputs."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit.data.opening import open_inputs
from snugfit.data.records import Examples, Picture, Text
from snugfit.data.tasks import Hints, Task
from snugfit.errors import OptionError, warn
from snugfit.recipes.batching import Prefetcher
from snugfit.recipes.host import Host
from snugfit.recipes.models.classifier import Classifier
from snugfit.recipes.using import expecting


class Prediction(NamedTuple):
    inputs: dict[str, str]  # a text and any pair, or an image's path
    ranking: list[tuple[str, float]]  # labels and their probabilities, the likeliest first
    labels: list[str] | None  # where there may be several
    score: float | None


class _TypedTexts:
    """`Examples` from the command line."""

    def __init__(self, texts: Sequence[str], pairs: Sequence[str]) -> None:
        self._texts = list(zip(texts, pairs or [""] * len(texts), strict=True))

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> Text:
        text, pair = (part.encode(errors="replace").decode() for part in self._texts[index])
        return Text(text, None, pair)

    def place(self, index: int) -> str:
        return f"--text number {index + 1}"


def open_all(
    model: Classifier,
    paths: Sequence[Path],
    texts: Sequence[str],
    pairs: Sequence[str],
    hints: Hints,
    host: Host,
) -> list[Examples]:
    hints = expecting(model, hints)
    if texts and model.task is not Task.TEXT:
        raise OptionError("--text needs a text classifier, and this model classifies images.")
    if pairs and hints.has_pairs is False:
        raise OptionError("This model was trained on single texts, so leave out --pair.")
    if (pairs or hints.has_pairs) and len(pairs) != len(texts):
        raise OptionError("The model reads pairs of texts. Give one --pair for each --text.")
    typed: list[Examples] = [_TypedTexts(texts, pairs)] if texts else []
    return typed + [open_inputs(p, model.task, hints, resources=host.resources) for p in paths]


def predict(
    model: Classifier, examples: Examples, top: int, batch_size: int | None, host: Host
) -> Iterator[Prediction]:
    """In the order of the inputs."""
    items, classes = model.index(examples), model.classes
    size = batch_size or model.forward_batch_size
    for note in items.notes:
        warn(note)
    orders = (range(start, min(start + size, len(items))) for start in range(0, len(items), size))
    with contextlib.closing(Prefetcher(items.batch)(orders)) as batches:
        for indexes, batch in batches:
            with host.step(), torch.no_grad():
                answers = model.objective.answers(model.logits(batch.to(host.device)), top)
            for index, (ranking, chosen, score) in zip(indexes, answers, strict=True):
                labels = None if chosen is None else [classes[number] for number in chosen]
                named = [(classes[number], probability) for number, probability in ranking]
                yield Prediction(_inputs(examples[index]), named, labels, score)


def _inputs(example: Picture | Text) -> dict[str, str]:
    if isinstance(example, Picture):
        return {"input": str(example.path)}
    return {"input": example.text} | ({"pair": example.pair} if example.pair else {})
