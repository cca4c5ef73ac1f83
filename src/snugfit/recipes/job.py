"""What a training run is asked to do, and what it reports."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    data: Path
    out: Path
    epochs: int | None = None
    max_steps: int | None = None
    max_seconds: float = float("inf")
    batch_size: int = 16
    learning_rate: float | None = None
    seed: int = 0
    image_pixels: int | None = None


@dataclass(frozen=True, kw_only=True)
class Progress:
    step: int  # 0 before the first
    steps: int
    loss: float
    examples_per_second: float


@dataclass(frozen=True, kw_only=True)
class Result:
    steps: int
    classes: tuple[str, ...]
    train_examples: int
    eval_examples: int
    train_loss: float  # the mean over the last epoch
    train_seconds: float
    eval_loss: float
    eval_accuracy: float
    model_dir: str
