"""Fine-tunes an image classifier on a folder of class folders."""

import itertools
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

import torch

from snugfit.data.image_folder import Example, read_image_folder
from snugfit.errors import SnugfitError, SnugfitWarning, StorageError
from snugfit.recipes.image_model import ImageModel, load_image_model
from snugfit.recipes.job import Job, Progress, Result

StepScope = Callable[[], AbstractContextManager[None]]

_DEFAULT_EPOCHS = 3
_WARM_UP_SHARE = 0.1


def train(job: Job, step: StepScope, report: Callable[[Progress], None]) -> Result:
    """Trains, evaluates and saves. `step` is `Runtime.step`, or `nullcontext` for plain PyTorch."""
    folder = read_image_folder(job.data)
    if folder.ignored:
        count, first = len(folder.ignored), folder.ignored[0]
        message = f"Ignored {count} file(s) that are not images in a class folder, such as {first}."
        warnings.warn(message, SnugfitWarning, stacklevel=1)
    try:
        job.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=job.out).close()
    except OSError as error:
        raise StorageError(
            f"The output folder {job.out} cannot be written: {error.strerror}."
        ) from error

    torch.manual_seed(job.seed)
    model = load_image_model(job.model, folder.classes, job.image_pixels)
    started = time.monotonic()
    steps, train_loss = _fit(model, folder.train, job, step, report)
    train_seconds = time.monotonic() - started
    model.save(job.out / "model")
    eval_loss, eval_accuracy = _evaluate(model, folder.held_out, job.batch_size, step)
    return Result(
        steps=steps,
        classes=folder.classes,
        train_examples=len(folder.train),
        eval_examples=len(folder.held_out),
        train_loss=train_loss,
        train_seconds=train_seconds,
        eval_loss=eval_loss,
        eval_accuracy=eval_accuracy,
        model_dir=str(job.out / "model"),
    )


def _fit(
    model: ImageModel,
    examples: Sequence[Example],
    job: Job,
    step: StepScope,
    report: Callable[[Progress], None],
) -> tuple[int, float]:
    """Returns the steps taken, and the mean loss of the last epoch's worth of them."""
    steps_per_epoch = len(_batches(examples, job.batch_size))
    epochs = job.epochs or (None if job.max_steps else _DEFAULT_EPOCHS)
    steps = min(limit for limit in (epochs and epochs * steps_per_epoch, job.max_steps) if limit)
    network = model.network.train()
    optimizer = torch.optim.AdamW(
        network.parameters(), job.learning_rate or _learning_rate(network)
    )
    warm_up = math.ceil(steps * _WARM_UP_SHARE)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1))
    )

    losses: list[float] = []
    report(Progress(step=0, steps=steps, loss=math.nan, examples_per_second=0))
    started = previous = time.monotonic()
    for pixels, labels in _load(model, itertools.islice(_epochs(examples, job), steps)):
        with step():
            loss = network(pixel_values=pixels, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        if not math.isfinite(losses[-1]):
            raise SnugfitError(f"The loss is {losses[-1]} at step {len(losses)}. Lower --lr.")
        now = time.monotonic()
        speed = len(labels) / (now - previous)
        report(Progress(step=len(losses), steps=steps, loss=losses[-1], examples_per_second=speed))
        if now + (now - previous) > started + job.max_seconds:
            break
        previous = now
    return len(losses), statistics.fmean(losses[-steps_per_epoch:])


def _evaluate(
    model: ImageModel, examples: Sequence[Example], batch_size: int, step: StepScope
) -> tuple[float, float]:
    """Returns the mean loss and the accuracy."""
    network = model.network.eval()
    loss = correct = 0.0
    for pixels, labels in _load(model, _batches(examples, batch_size)):
        with step(), torch.no_grad():
            output = network(pixel_values=pixels, labels=labels)
            loss += output.loss.item() * len(labels)
            correct += (output.logits.argmax(-1) == labels).sum().item()
    return loss / len(examples), correct / len(examples)


def _learning_rate(network: torch.nn.Module) -> float:
    """Networks with batch norm fine-tune best at about ten times the rate that transformers do."""
    normalised = any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
    return 1e-3 if normalised else 1e-4


def _epochs(examples: Sequence[Example], job: Job) -> Iterator[Sequence[Example]]:
    generator = torch.Generator().manual_seed(job.seed)
    while True:
        order = torch.randperm(len(examples), generator=generator).tolist()
        yield from _batches([examples[index] for index in order], job.batch_size)


def _batches(examples: Sequence[Example], batch_size: int) -> list[Sequence[Example]]:
    """Evenly filled, since batch norm learns nonsense from a last batch of one or two."""
    count = math.ceil(len(examples) / batch_size)
    return [examples[first::count] for first in range(count)]


def _load(
    model: ImageModel, batches: Iterable[Sequence[Example]]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Prepares the next batch on a thread, which unlike a worker process is inside the budget."""

    def prepare(batch: Sequence[Example]) -> tuple[torch.Tensor, torch.Tensor]:
        paths, labels = zip(*batch, strict=True)
        return model.prepare(paths), torch.tensor(labels)

    with ThreadPoolExecutor(1) as thread:
        ready = None
        for batch in batches:
            upcoming = thread.submit(prepare, batch)
            if ready:
                yield ready.result()
            ready = upcoming
        if ready:
            yield ready.result()
