"""Scores a model on examples that it does not learn from."""

import collections
import contextlib
from collections.abc import Callable

import torch

from snugfit.recipes.batching import Prefetcher, longest_first
from snugfit.recipes.host import Host
from snugfit.recipes.job import Score
from snugfit.recipes.models.base import Items, Model


def evaluate(
    model: Model,
    items: Items,
    batch_size: int,
    host: Host,
    between: Callable[[], None] = lambda: None,
) -> Score:
    model.network.eval()
    loss, confusion = 0.0, collections.Counter[tuple[int, int]]()
    batches = Prefetcher(items.batch)(longest_first(items.tokens, batch_size))
    with contextlib.closing(batches):
        for _, batch in batches:
            with host.step(), torch.no_grad():
                outcome = model.run(batch.to(host.device))
                if outcome.logits is not None:
                    predicted = outcome.logits.argmax(-1).tolist()
                    confusion.update(zip(batch.targets.tolist(), predicted, strict=True))
            loss += outcome.loss
            between()
    correct = sum(count for (true, predicted), count in confusion.items() if true == predicted)
    return Score(
        examples=len(items.examples),
        loss=loss / int(items.targets.sum()),
        accuracy=correct / len(items) if confusion else None,
        confusion=tuple((*pair, count) for pair, count in sorted(confusion.items())),
    )
