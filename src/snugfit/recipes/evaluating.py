"""Scores a model on examples that it does not learn from."""

import collections
import contextlib
from collections.abc import Callable, Iterable

import torch

from snugfit.recipes.batching import Prefetcher, longest_first
from snugfit.recipes.host import Host
from snugfit.recipes.job import Score
from snugfit.recipes.models.base import Items, Model

# The summed loss, and how often each true class was taken for each predicted one.
Tally = tuple[float, list[tuple[int, int, int]]]


def evaluate(model: Model, items: Items, batch_size: int, host: Host) -> Score:
    return add_tallies(items, [tally(model, items, longest_first(items.tokens, batch_size), host)])


def tally(
    model: Model,
    items: Items,
    chosen: Iterable[list[int]],
    host: Host,
    between: Callable[[], object] = lambda: None,
) -> Tally:
    model.network.eval()
    loss, confusion = 0.0, collections.Counter[tuple[int, int]]()
    with contextlib.closing(Prefetcher(items.batch)(chosen)) as batches:
        for _, batch in batches:
            with host.step(), torch.no_grad():
                outcome = model.run(batch.to(host.device))
                if outcome.logits is not None:
                    predicted = outcome.logits.argmax(-1).tolist()
                    confusion.update(zip(batch.targets.tolist(), predicted, strict=True))
            loss += outcome.loss
            between()
    return loss, [(*pair, count) for pair, count in confusion.items()]


def add_tallies(items: Items, tallies: list[Tally]) -> Score:
    """They cover every item once."""
    confusion = collections.Counter[tuple[int, int]]()
    for true, predicted, count in (cell for _, cells in tallies for cell in cells):
        confusion[true, predicted] += count
    correct = sum(count for (true, predicted), count in confusion.items() if true == predicted)
    return Score(
        examples=len(items.examples),
        loss=sum(loss for loss, _ in tallies) / int(items.targets.sum()),
        accuracy=correct / len(items) if confusion else None,
        confusion=tuple((*pair, count) for pair, count in sorted(confusion.items())),
    )
