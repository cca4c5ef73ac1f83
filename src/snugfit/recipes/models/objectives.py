"""What a classifier's outputs mean: one class, several, or a score."""

import abc
import collections
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from snugfit.data.tasks import Labelling

# A row for each thing that is right or wrong: its example, what is true, and what the model says.
Marks = NDArray[np.float64]

_NOTHING = -1
_MAX_POINTS = 300


class Answer(NamedTuple):
    ranking: Sequence[tuple[int, float]] = ()  # classes and probabilities, the likeliest first
    chosen: Sequence[int] | None = None  # where there may be several
    score: float | None = None


class Objective(abc.ABC):
    labelling: ClassVar[Labelling]
    problem_type: ClassVar[str]  # as transformers calls it

    def __init__(self, outputs: int) -> None:
        self._outputs = outputs
        self.loss_unit = 1.0  # by which gradients are divided

    @abc.abstractmethod
    def targets(self, labels: Sequence[Any]) -> torch.Tensor:
        """An input to `predict` has None, and its loss is not used."""

    @abc.abstractmethod
    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def marks(self, logits: torch.Tensor, targets: torch.Tensor) -> Marks: ...

    @abc.abstractmethod
    def score(self, marks: Marks, examples: int) -> dict[str, Any]:
        """As fields of a `Score`."""

    @abc.abstractmethod
    def answers(self, logits: torch.Tensor, top: int) -> list[Answer]: ...

    def lossless(self, marks: Marks) -> NDArray[np.intp]:
        """The examples that have no loss."""
        return np.zeros(0, np.intp)


class OneClass(Objective):
    labelling, problem_type = Labelling.CLASSES, "single_label_classification"

    def targets(self, labels: Sequence[Any]) -> torch.Tensor:
        return torch.tensor([label or 0 for label in labels])

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(
            logits, targets, reduction="none", ignore_index=self._outputs
        )

    def marks(self, logits: torch.Tensor, targets: torch.Tensor) -> Marks:
        return _marks(torch.arange(len(targets)), targets, logits.argmax(-1))

    def score(self, marks: Marks, examples: int) -> dict[str, Any]:
        _, true, said = marks.T
        cells = collections.Counter(zip(map(int, true), map(int, said), strict=True))
        confusion = tuple((*pair, count) for pair, count in sorted(cells.items()))
        return {"accuracy": float((true == said).mean()), "confusion": confusion}

    def answers(self, logits: torch.Tensor, top: int) -> list[Answer]:
        return list(map(Answer, _rankings(logits.softmax(-1), top)))

    def lossless(self, marks: Marks) -> NDArray[np.intp]:
        """Those of a class that the model lacks."""
        return np.asarray(marks[marks[:, 1] == self._outputs, 0], np.intp)


class SeveralClasses(Objective):
    """A class is chosen if it is likelier than not."""

    labelling, problem_type = Labelling.SEVERAL, "multi_label_classification"

    def targets(self, labels: Sequence[Any]) -> torch.Tensor:
        """A last column is for the classes that the model lacks."""
        flags = np.zeros((len(labels), self._outputs + 1), np.float32)
        for row, classes in zip(flags, labels, strict=True):
            row[list(classes or ())] = 1
        return torch.tensor(flags)

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        each = functional.binary_cross_entropy_with_logits(
            logits, targets[:, :-1], reduction="none"
        )
        return each.mean(1)

    def marks(self, logits: torch.Tensor, targets: torch.Tensor) -> Marks:
        is_true, is_said = targets > 0, functional.pad(logits > 0, (0, 1))
        rows, classes = places = (is_true | is_said).nonzero(as_tuple=True)
        true, said = (classes.where(flags[places], _NOTHING) for flags in (is_true, is_said))
        return _marks(rows, true, said)

    def score(self, marks: Marks, examples: int) -> dict[str, Any]:
        rows, true, said = marks.T.astype(np.intp)
        hits, missed, extra = (
            np.bincount(classes, minlength=self._outputs + 1)
            for classes in (true[true == said], true[said == _NOTHING], said[true == _NOTHING])
        )
        sizes = 2 * hits + missed + extra
        seen = np.flatnonzero(sizes)
        return {
            "accuracy": 1 - len(np.unique(rows[true != said])) / examples,
            "f1": float(2 * hits.sum() / sizes.sum()) if len(seen) else 1.0,
            "macro_f1": float((2 * hits[seen] / sizes[seen]).mean()) if len(seen) else 1.0,
            "tallies": tuple(
                map(tuple, np.c_[seen, hits[seen], missed[seen], extra[seen]].tolist())
            ),
        }

    def answers(self, logits: torch.Tensor, top: int) -> list[Answer]:
        counts = (logits > 0).sum(1).tolist()
        rankings = _rankings(logits.sigmoid(), max(top, *counts))
        return [
            Answer(ranking[:top], [number for number, _ in ranking[:count]])
            for ranking, count in zip(rankings, counts, strict=True)
        ]


class Regression(Objective):
    """In training, the network gives a score's distance from `mean`, in deviations."""

    labelling, problem_type = Labelling.SCORES, "regression"
    mean, deviation = 0.0, 1.0

    def standardize(self, mean: float, deviation: float) -> None:
        self.mean, self.deviation, self.loss_unit = mean, deviation, deviation**2

    def targets(self, labels: Sequence[Any]) -> torch.Tensor:
        return torch.tensor([float(label or 0) for label in labels])

    def losses(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return (self._scores(logits) - targets).square()

    def marks(self, logits: torch.Tensor, targets: torch.Tensor) -> Marks:
        return _marks(torch.arange(len(targets)), targets, self._scores(logits))

    def score(self, marks: Marks, examples: int) -> dict[str, Any]:
        _, true, said = marks.T
        points = marks[:: -(-len(marks) // _MAX_POINTS), 1:].tolist()
        return {
            "rmse": float(np.sqrt(np.square(said - true).mean())),
            "mae": float(np.abs(said - true).mean()),
            "pearson": _correlation(true, said),
            "spearman": _correlation(_ranks(true), _ranks(said)),
            "points": tuple(map(tuple, points)),
        }

    def answers(self, logits: torch.Tensor, top: int) -> list[Answer]:
        return [Answer(score=score) for score in self._scores(logits).tolist()]

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return logits[:, 0] * self.deviation + self.mean


OBJECTIVES = {kind.labelling: kind for kind in (OneClass, SeveralClasses, Regression)}


def objective_of(config: Any) -> Objective:
    outputs = len(config.id2label)
    if config.problem_type == SeveralClasses.problem_type:
        return SeveralClasses(outputs)
    return Regression(outputs) if outputs == 1 else OneClass(outputs)


def _marks(*columns: torch.Tensor) -> Marks:
    return np.array([column.tolist() for column in columns], float).T


def _rankings(probabilities: torch.Tensor, top: int) -> list[list[tuple[int, float]]]:
    best = probabilities.topk(min(top, probabilities.shape[-1]))
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def _ranks(values: Marks) -> Marks:
    """Equal values share the mean of theirs."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Marks = (np.cumsum(counts) - (counts - 1) / 2)[groups]
    return ranks


def _correlation(first: Marks, second: Marks) -> float | None:
    varies = np.ptp(first) > 0 and np.ptp(second) > 0
    return float(np.corrcoef(first, second)[0, 1]) if varies else None
