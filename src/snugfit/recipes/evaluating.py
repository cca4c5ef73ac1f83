"""Scores a model, with no learning."""

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.records import SplitExamples
from snugfit.data.seen import Role, Seen
from snugfit.ranks import Ranks
from snugfit.recipes.batching import Prefetcher, longest_first
from snugfit.recipes.host import Host
from snugfit.recipes.intervals import accuracy_interval, loss_interval
from snugfit.recipes.models.base import Classifier, Items, Model
from snugfit.recipes.scores import Score, Scores


class Evaluation:
    """What a model makes of each item."""

    def __init__(self, model: Model, items: Items) -> None:
        self._model, self._items = model, items
        self._losses = np.zeros(len(items), np.float32)
        self._classes = np.zeros((len(items), 2), np.int32)  # true, and predicted

    def run(
        self, batch_size: int, host: Host, ranks: Ranks, between: Callable[[], object] | None = None
    ) -> None:
        """This rank's share of the items."""
        self._model.network.eval()
        every = longest_first(self._items.tokens, batch_size)
        own = itertools.islice(every, ranks.rank, None, ranks.count)
        with contextlib.closing(Prefetcher(self._items.batch)(own)) as batches:
            for indexes, batch in batches:
                with host.step(), torch.no_grad():
                    outcome = self._model.run(batch.to(host.device))
                    if outcome.logits is not None:
                        self._classes[indexes, 0] = batch.targets.tolist()
                        self._classes[indexes, 1] = outcome.logits.argmax(-1).tolist()
                self._losses[indexes] = outcome.losses
                if between:
                    between()

    def gather(self, ranks: Ranks) -> None:
        """Each item is zero on all ranks but one, so the sums are exact."""
        for array in (self._losses, self._classes) if ranks.count > 1 else ():
            ranks.add_up(shared := torch.tensor(array))
            array[:] = shared.numpy()

    def score(self, is_chosen: NDArray[np.bool_] | None = None) -> Score:
        """Of the examples that are marked, or of all."""
        taken = slice(None) if is_chosen is None else is_chosen[self._items.owners]
        targets = int(self._targets()[taken].sum())
        score = Score(
            examples=len(self._items.examples) if is_chosen is None else int(is_chosen.sum()),
            loss=math.fsum(self._losses[taken]) / targets if targets else math.nan,
            accuracy=None,
        )
        if not isinstance(self._model, Classifier):
            return score
        true, predicted = self._classes[taken].T
        cells = collections.Counter(zip(map(int, true), map(int, predicted), strict=True))
        confusion = tuple((*pair, count) for pair, count in sorted(cells.items()))
        accuracy = float((true == predicted).mean())
        return dataclasses.replace(score, accuracy=accuracy, confusion=confusion)

    def estimate(self, is_chosen: NDArray[np.bool_], fingerprints: NDArray[np.uint64]) -> Score:
        """The score, with its intervals."""
        score, owners = self.score(is_chosen), self._items.owners
        taken = is_chosen[owners]
        _, draws = np.unique(fingerprints[owners[taken]], return_inverse=True)
        sizes, losses, targets = (
            np.bincount(draws, weights).astype(np.float64)
            for weights in (None, self._losses[taken], self._targets()[taken])
        )
        accuracy = None if score.accuracy is None else accuracy_interval(score.accuracy, sizes)
        loss = loss_interval(losses, targets)
        return dataclasses.replace(score, accuracy_interval=accuracy, loss_interval=loss)

    def _targets(self) -> NDArray[np.uint32]:
        """An example of a class that the model lacks has no loss."""
        if not isinstance(self._model, Classifier):
            return self._items.targets
        return (self._classes[:, 0] < len(self._model.classes)).astype(np.uint32)


def score_apart(
    model: Model, seen: Seen, examples: SplitExamples, items: Items, batch_size: int, host: Host
) -> Scores:
    """On this rank alone. `items` are those of the examples."""
    evaluation, roles = Evaluation(model, items), seen.roles(examples, model.task)
    evaluation.run(batch_size, host, Ranks())
    parts = {
        role.name.lower(): evaluation.estimate(roles == role, examples.fingerprints())
        if role is Role.TEST
        else evaluation.score(roles == role)
        for role in Role
        if (roles == role).any()
    }
    return Scores(overall=evaluation.score(), **parts)
