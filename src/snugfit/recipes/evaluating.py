"""Scores a model, with no learning."""

import contextlib
import dataclasses
import itertools
import math
from array import array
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
from snugfit.recipes.models.base import Items, Model
from snugfit.recipes.models.classifier import Classifier
from snugfit.recipes.models.objectives import Marks
from snugfit.recipes.scores import Score, Scores


class Evaluation:
    """What a model makes of each item."""

    def __init__(self, model: Model, items: Items) -> None:
        self._model, self._items = model, items
        self._losses = np.zeros(len(items), np.float32)
        self._objective = model.objective if isinstance(model, Classifier) else None
        self._marks = array("d")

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
                    outcome = self._model.run(batch := batch.to(host.device))
                    if self._objective and outcome.logits is not None:
                        marks = self._objective.marks(outcome.logits, batch.targets)
                        marks[:, 0] = np.take(indexes, marks[:, 0].astype(int))
                        self._marks.frombytes(marks.tobytes())
                self._losses[indexes] = outcome.losses
                if between:
                    between()

    def gather(self, ranks: Ranks) -> None:
        """Each item is zero on all ranks but one, so the sums are exact."""
        if ranks.count == 1:
            return
        counts = ranks.share(len(self._marks))
        marks = np.pad(self._marks, (sum(counts[: ranks.rank]), sum(counts[ranks.rank + 1 :])))
        for values in (self._losses, marks) if len(marks) else [self._losses]:
            ranks.add_up(shared := torch.tensor(values))
            values[:] = shared.numpy()
        self._marks = array("d", marks.tobytes())

    def score(self, is_chosen: NDArray[np.bool_] | None = None) -> Score:
        """Of the examples that are marked, or of all."""
        is_chosen = np.ones(len(self._items.examples), np.bool_) if is_chosen is None else is_chosen
        taken, examples = is_chosen[self._items.owners], int(is_chosen.sum())
        targets, marks = int(self._targets()[taken].sum()), self._ordered_marks()
        marks = marks[taken[marks[:, 0].astype(int)]]
        return Score(
            examples=examples,
            loss=math.fsum(self._losses[taken]) / targets if targets else math.nan,
            **self._objective.score(marks, examples) if self._objective else {},
        )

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

    def _ordered_marks(self) -> Marks:
        marks = np.asarray(self._marks).reshape(-1, 3)
        return marks[np.argsort(marks[:, 0], kind="stable")]

    def _targets(self) -> NDArray[np.uint32]:
        targets = self._items.targets.copy()
        if self._objective:
            targets[self._objective.lossless(self._ordered_marks())] = 0
        return targets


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
