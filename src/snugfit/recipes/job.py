"""What a training run is asked to do, and what it reports. This imports nothing heavy."""

import enum
import math
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.data.tasks import Hints, Labelling, Task
from snugfit.recipes.scores import Score, Scores
from snugfit.report.records import Sample
from snugfit.weights.precision import Precision

DEFAULT_TOKENS = 512


def passage_characters(max_tokens: int | None) -> int:
    """English has about four characters a token, so few such passages need cutting again."""
    return 3 * (max_tokens or DEFAULT_TOKENS)


class Augmentation(str, enum.Enum):
    NONE = "none"
    CROP = "crop"
    FLIP = "flip"  # and crop


class Optimizer(str, enum.Enum):
    """After `AUTO`, from the most faithful to the most compact."""

    AUTO = "auto"
    ADAMW = "adamw"
    ADAFACTOR = "adafactor"
    ADAFACTOR_BFLOAT16 = "adafactor-bfloat16"

    @property
    def description(self) -> str:
        return {
            Optimizer.ADAMW: "AdamW",
            Optimizer.ADAFACTOR: "Adafactor",
            Optimizer.ADAFACTOR_BFLOAT16: "Adafactor on bfloat16 weights",
        }[self]


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and what of it may run."""

    name: str
    trust_remote_code: bool = False
    allow_pickle: bool = False


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int | None = None
    alpha: int | None = None
    dropout: float = 0.0
    targets: tuple[str, ...] = ()

    @property
    def given(self) -> list[str]:
        """The options that the user has set."""
        return [f"--lora-{name}" for name, value in vars(self).items() if value]


@dataclass(frozen=True, kw_only=True)
class Job:
    """None leaves a choice to the task or the model."""

    model: Source
    data: Path
    out: Path
    task: Task | None = None
    hints: Hints = field(default_factory=Hints)
    epochs: int | None = None
    max_steps: int | None = None
    max_seconds: float = math.inf
    batch_size: int | None = None
    accumulate: int = 1  # batches in a step
    learning_rate: float | None = None
    optimizer: Optimizer = Optimizer.AUTO
    seed: int = 0
    eval_steps: int | None = None
    image_pixels: int | None = None
    augmentation: Augmentation | None = None
    max_tokens: int | None = None
    patience: int | None = None  # it stops after so many evaluations with no better model
    lora: Lora = field(default_factory=Lora)
    precision: Precision = Precision.AUTO
    full: bool = False  # no LoRA
    trained_blocks: int | None = None  # all that comes before these last blocks is frozen
    cache: bool = True  # the frozen part's outputs
    resumable: bool = False
    restart: bool = False
    save_steps: int | None = None
    save_seconds: float | None = None  # None is as often as the drive's credit allows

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
        self.result: Result | None = None  # so far, if there has been a step


@dataclass(frozen=True, kw_only=True)
class Progress:
    step: int  # how many are done
    steps: int
    loss: float | None  # None before this process's first step
    step_seconds: float = 0
    examples_per_second: float = 0
    examples: int = 0  # that this process has trained on
    tokens_per_second: float = 0
    seconds_left: float = 0  # of training steps


class Observer:
    """Hears how a run goes. This one does nothing about it."""

    def stepped(self, progress: Progress) -> None:
        pass

    def say(self, message: str) -> None:
        pass

    def begin(self, activity: str) -> None:
        """What is under way from now on, such as "evaluating". A signal handler may call it."""


@dataclass(frozen=True, kw_only=True)
class Result:
    task: Task
    labels: Labelling | None  # None for a language model
    steps: int
    planned_steps: int  # more than `steps` if it has stopped before its end
    stopped_early: bool  # since its validation score no longer improved
    resumed_step: int  # 0 if the run began here
    classes: tuple[str, ...]
    train_examples: int
    skipped_examples: int
    truncated_examples: int
    trained_parameters: int
    optimizer: Optimizer
    precision: Precision | None  # of products with frozen weights, if it has such
    tokens_per_second: float | None  # in this process's training steps, with no padding
    train_loss: float  # the mean over the last epoch, or its last thousand steps
    train_seconds: float  # in this process, as are the next two
    data_seconds: float  # reading and preparing training batches, on a thread of its own
    cache_seconds: float
    cached: bool
    best_step: int
    initial_eval_loss: float | None  # of a language model, before training
    validation: Score | None  # of the model that was kept. None if stopped before any evaluation
    samples: tuple[Sample, ...] = ()  # a language model's answers, before and after
    test_split: Scores | None = None  # None if no example could be set apart
    model_dir: str
    notes: tuple[str, ...]
    written_bytes: dict[str, int]  # by this process, apart from swap

    @property
    def test(self) -> Score | None:
        """On the test examples that are known to have had no part in the model."""
        return self.test_split.test if self.test_split else None
