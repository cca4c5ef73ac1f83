"""What a recipe tells the report about its training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True, kw_only=True)
class Row:
    """One line of `metrics.csv`. The validation figures are there only after an evaluation."""

    step: int
    epoch: float
    seconds: float  # of training, over all the processes of the run
    loss: float
    learning_rate: float
    examples_per_second: float
    peak_bytes: int
    written_bytes: int  # swap, snapshots and caches, by this process so far
    eval_loss: float | None = None
    eval_accuracy: float | None = None


class Sample(NamedTuple):
    """A held-out example, and what the model says to it."""

    prompt: str
    wanted: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Training:
    title: str
    facts: Mapping[str, str]  # a table at the top of the page, such as "model" and "accuracy"
    metrics: Path  # the run's `metrics.csv`
    headlines: Mapping[str, str] = field(default_factory=dict)  # in large type, before the rest
    classes: Sequence[str] = ()
    confusion: Mapping[tuple[int, int], int] | None = None  # (true, predicted): how many, if any
    tallies: Sequence[tuple[int, int, int, int]] = ()  # class, found, missed, wrongly given
    points: Sequence[tuple[float, float]] = ()  # true and predicted scores
    scored_split: str = "test"  # whose examples those three are of
    samples: Sequence[Sample] = ()
    notes: Sequence[str] = ()
    other_written_bytes: Mapping[str, int] | None = None  # besides swap, such as "snapshots"
