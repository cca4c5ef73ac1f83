"""What a training run is asked to do, and what it reports. This imports nothing heavy."""

import enum
import math
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.data.tasks import Columns, Task
from snugfit.recipes.scores import Score, Scores

DEFAULT_TOKENS = 512


class Augmentation(str, enum.Enum):
    NONE = "none"
    CROP = "crop"
    FLIP = "flip"  # and crop


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and what of it may run."""

    name: str
    trust_remote_code: bool = False
    allow_pickle: bool = False


@dataclass(frozen=True, kw_only=True)
class Job:
    """None leaves a choice to the task or the model."""

    model: Source
    data: Path
    out: Path
    task: Task | None = None
    columns: Columns = field(default_factory=Columns)
    epochs: int | None = None
    max_steps: int | None = None
    max_seconds: float = math.inf
    batch_size: int | None = None
    accumulate: int = 1  # batches in a step
    learning_rate: float | None = None
    seed: int = 0
    eval_steps: int | None = None
    image_pixels: int | None = None
    augmentation: Augmentation | None = None
    max_tokens: int | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    full: bool = False  # no LoRA
    trained_blocks: int | None = None  # all that comes before these last blocks is frozen
    cache: bool = True  # the frozen part's outputs
    resumable: bool = False
    restart: bool = False
    save_steps: int | None = None
    save_seconds: float = math.inf

    @property
    def model_directory(self) -> Path:
        return self.out / "model"

    @property
    def snapshot_directory(self) -> Path:
        return self.out / "snapshots"

    @property
    def metrics_path(self) -> Path:
        return self.out / "metrics.csv"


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
    step_seconds: float = 0
    examples_per_second: float = 0
    examples: int = 0  # that this process has trained on


class Observer:
    """Hears how a run goes. This one does nothing about it."""

    def stepped(self, progress: Progress) -> None:
        pass

    def say(self, message: str) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class Result:
    task: Task
    steps: int
    planned_steps: int  # more than `steps` if the time ran out
    resumed_step: int  # 0 if the run began here
    classes: tuple[str, ...]
    train_examples: int
    skipped_examples: int
    truncated_examples: int
    trained_parameters: int
    train_loss: float  # the mean over the last epoch, or its last thousand steps
    train_seconds: float  # in this process, as are the next two
    data_seconds: float  # reading and preparing training batches, on a thread of its own
    cache_seconds: float
    cached: bool
    best_step: int
    initial_eval_loss: float | None  # of a language model, before training
    validation: Score  # of the model that was kept, which these examples chose
    test_split: Scores | None = None  # None if no example could be set apart
    model_dir: str
    notes: tuple[str, ...]
    written_bytes: dict[str, int]  # by this process, apart from swap

    @property
    def test(self) -> Score | None:
        """On the test examples that are known to have had no part in the model."""
        return self.test_split.test if self.test_split else None
