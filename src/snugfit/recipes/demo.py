"""The demo's job: scikit-learn's digits, and what plain PyTorch needs to train on them."""

import contextlib
import dataclasses
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from snugfit.errors import SnugfitError
from snugfit.recipes.job import Augmentation, Job, Observer, Optimizer, Progress, Source
from snugfit.system.limits import peak_bytes

PRETRAINED = "microsoft/resnet-50"
PLAIN_STEPS = 3  # the peak comes once the optimizer has its state

_BATCH_SIZE, _STEPS = 184, 27  # eight full batches make an epoch
_PLANNED_SECONDS, _MAX_SECONDS = 130, 160


@dataclasses.dataclass(frozen=True)
class PlainRun:
    peak_bytes: int
    step_seconds: float


class _Speeds(Observer):
    step_seconds = 0.0  # of the last

    def stepped(self, progress: Progress) -> None:
        self.step_seconds = progress.step_seconds


def prepare(out: Path) -> tuple[Job, str | None]:
    """Writes the images and finds a model, in another process so that this one stays small.

    Also returns why that model is not the pretrained one, if it is not.
    """
    with _fresh_process() as process:
        return process.submit(_prepare, out).result()


def measure_plain(job: Job) -> PlainRun | None:
    """Runs the start of the job without snugfit. None if that process was killed."""
    with _fresh_process() as process, contextlib.suppress(BrokenProcessPool):
        return process.submit(_measure_plain, job).result()
    return None


def fit_to_time(job: Job, plain: PlainRun | None) -> Job:
    """Fewer steps on a slow machine, so that the learning rate still winds down in time."""
    steps = job.max_steps
    if plain and steps:
        steps = min(max(int(_PLANNED_SECONDS / plain.step_seconds), PLAIN_STEPS), steps)
    return dataclasses.replace(job, max_steps=steps, eval_steps=steps, max_seconds=_MAX_SECONDS)


def _fresh_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _prepare(out: Path) -> tuple[Job, str | None]:
    write_digits(out / "digits")
    job = Job(
        model=Source(PRETRAINED),
        data=out / "digits",
        out=out,
        max_steps=_STEPS,
        batch_size=_BATCH_SIZE,
        learning_rate=3e-3,
        optimizer=Optimizer.ADAMW,  # as plain PyTorch has
        image_pixels=64,
        augmentation=Augmentation.NONE,
    )
    if not (failure := _download(job.model)):
        return job, None
    _write_small_network(out / "small-network")
    small = dataclasses.replace(
        job,
        model=Source(str(out / "small-network")),
        max_steps=24,  # two epochs
        batch_size=128,
        image_pixels=96,
        learning_rate=5e-3,
    )
    return small, failure


def write_digits(folder: Path) -> None:
    from PIL import Image
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (ink, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((ink * (255 / 16)).round().astype("uint8"))
        image.save(folder / str(digit) / f"{index}.png")


def _download(source: Source) -> str | None:
    """Returns why it failed, without the advice, which is about --model."""
    from snugfit.recipes.models import failures, weights

    try:
        with failures.explaining(source, "an image classifier"):
            weights.list_stored(source, weights.MODEL_FILES)
    except SnugfitError as error:
        return str(error).partition(". ")[0]
    return None


def _write_small_network(folder: Path) -> None:
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    config = ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 32, 64, 128], depths=[12, 1, 1, 1], layer_type="basic"
    )
    ResNetForImageClassification(config).save_pretrained(folder)


def _measure_plain(job: Job) -> PlainRun:
    from snugfit.recipes.host import Host
    from snugfit.recipes.training import train

    # If memory runs out, the kernel should kill this process and not another.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    speeds = _Speeds()
    with tempfile.TemporaryDirectory(dir=job.out) as out:
        short = dataclasses.replace(job, out=Path(out), max_steps=PLAIN_STEPS)
        train(short, Host(), speeds)
    return PlainRun(peak_bytes(), speeds.step_seconds)
