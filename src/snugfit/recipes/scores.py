"""How well a model does on some examples. This imports nothing heavy."""

import math
from dataclasses import dataclass
from typing import Any

Interval = tuple[float, float]  # of 95% confidence

TABLES = "confusion", "tallies", "points"  # the fields of a score that are rows of numbers


@dataclass(frozen=True, kw_only=True)
class Score:
    examples: int
    # For an example, or for a learned token. NaN if the model has none of the examples' classes.
    loss: float
    accuracy: float | None = None  # of several classes, the share of examples with all right
    confusion: tuple[tuple[int, int, int], ...] = ()  # true class, predicted class, how many
    # Where an example has several classes.
    f1: float | None = None
    macro_f1: float | None = None
    tallies: tuple[tuple[int, int, int, int], ...] = ()  # class, found, missed, wrongly given
    # Where it has a score. A correlation needs scores that vary.
    rmse: float | None = None
    mae: float | None = None
    pearson: float | None = None
    spearman: float | None = None
    points: tuple[tuple[float, float], ...] = ()  # true and predicted, of some examples
    # Only examples that had no part in the model say how it will do on others.
    accuracy_interval: Interval | None = None
    loss_interval: Interval | None = None  # which needs two examples

    @property
    def rmse_interval(self) -> Interval | None:
        interval = self.loss_interval
        return interval and (math.sqrt(interval[0]), math.sqrt(interval[1]))

    def beats(self, other: "Score") -> bool:
        def rank(score: Score) -> tuple[float, float]:
            return (score.accuracy or 0) if score.f1 is None else score.f1, -score.loss

        return rank(self) > rank(other)

    def __str__(self) -> str:
        loss = f"loss {self.loss:.3f}"
        if self.rmse is not None:
            errors = (
                f"RMSE {self.rmse:.4g}{_in_words(self.rmse_interval, '.4g')}, MAE {self.mae:.4g}"
            )
            return errors + (
                f", correlation {self.pearson:.3f}" if self.pearson is not None else ""
            )
        if self.accuracy is None:
            perplexity = math.exp(min(self.loss, 100))
            return f"{loss}{_in_words(self.loss_interval, '.3f')}, perplexity {perplexity:.4g}"
        share = f"{self.accuracy:.1%}{_in_words(self.accuracy_interval, '.1%')}"
        if self.f1 is not None:
            return (
                f"F1 {self.f1:.1%}, by class {self.macro_f1:.1%}, all labels right {share}, {loss}"
            )
        return f"accuracy {share}" + ("" if math.isnan(self.loss) else f", {loss}")


@dataclass(frozen=True, kw_only=True)
class Scores:
    """Of some examples, and of the same apart by their `Role`. None where no example has it."""

    overall: Score
    trained: Score | None = None
    validation: Score | None = None
    test: Score | None = None
    unknown: Score | None = None


def score_fields(score: Score | None, prefix: str) -> dict[str, Any]:
    """For a command's JSON, which has no NaN. What is undefined is left out."""
    fields: dict[str, Any] = {"examples": 0}
    if score:
        fields = vars(score) | dict.fromkeys(TABLES)
        fields["loss"] = None if math.isnan(score.loss) else score.loss
    return {f"{prefix}_{name}": value for name, value in fields.items() if value is not None}


def _in_words(interval: Interval | None, form: str) -> str:
    return f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
