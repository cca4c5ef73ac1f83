"""How well a model does on some examples. This imports nothing heavy."""

import math
from dataclasses import dataclass
from typing import Any

Interval = tuple[float, float]  # of 95% confidence


@dataclass(frozen=True, kw_only=True)
class Score:
    examples: int
    # For an example, or for a learned token. NaN if the model has none of the examples' classes.
    loss: float
    accuracy: float | None  # None for a language model
    confusion: tuple[tuple[int, int, int], ...] = ()  # true class, predicted class, how many
    # Only examples that had no part in the model say how it will do on others.
    accuracy_interval: Interval | None = None
    loss_interval: Interval | None = None  # which needs two examples

    def beats(self, other: "Score") -> bool:
        return (self.accuracy or 0, -self.loss) > (other.accuracy or 0, -other.loss)

    def __str__(self) -> str:
        loss = f"loss {self.loss:.3f}"
        if self.accuracy is None:
            perplexity = math.exp(min(self.loss, 100))
            return f"{loss}{_in_words(self.loss_interval, '.3f')}, perplexity {perplexity:.4g}"
        accuracy = f"accuracy {self.accuracy:.1%}{_in_words(self.accuracy_interval, '.1%')}"
        return accuracy if math.isnan(self.loss) else f"{accuracy}, {loss}"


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
        fields = vars(score) | {
            "confusion": None,
            "loss": None if math.isnan(score.loss) else score.loss,
        }
    return {f"{prefix}_{name}": value for name, value in fields.items() if value is not None}


def _in_words(interval: Interval | None, form: str) -> str:
    return f" (95% interval {interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
