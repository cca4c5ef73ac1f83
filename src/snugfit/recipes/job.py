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
    resumable: bool = False
    restart: bool = False
    save_steps: int | None = None
    save_seconds: float = float("inf")

    @property
    def snapshot_directory(self) -> Path:
        return self.out / "snapshots"


class Stopped(Exception):
    """A signal ended the run, after a snapshot of this step."""

    def __init__(self, step: int, signal: int) -> None:
        super().__init__(step, signal)
        self.step, self.signal = step, signal


@dataclass(frozen=True, kw_only=True)
class Progress:
    step: int  # how many are done
    steps: int
    loss: float | None  # None before this process's first step
    examples_per_second: float
    examples: int = 0  # that this process has trained on


@dataclass(frozen=True, kw_only=True)
class Result:
    steps: int
    resumed_step: int  # 0 if the run began here
    classes: tuple[str, ...]
    train_examples: int
    eval_examples: int
    train_loss: float  # the mean over the last epoch
    train_seconds: float
    eval_loss: float
    eval_accuracy: float
    model_dir: str
