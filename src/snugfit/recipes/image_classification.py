"""Fine-tunes an image classifier on a folder of class folders."""

import itertools
import math
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import torch

from snugfit.data.image_folder import Example, ImageFolder, read_image_folder
from snugfit.errors import SnugfitError, StorageError, warn
from snugfit.recipes.image_model import ImageModel, load_image_model
from snugfit.recipes.job import Job, Progress, Result
from snugfit.recipes.resuming import Checkpoints, digest_weights, set_aside
from snugfit.snapshots.snapshots import Snapshots

StepScope = Callable[[], AbstractContextManager[None]]

_DEFAULT_EPOCHS = 3
_WARM_UP_SHARE = 0.1
_KEPT_SNAPSHOTS = 2

# In a run of fewer steps, batch norm's running statistics trail far behind the weights.
_LEAST_STEPS_TO_SETTLE, _MOST_SETTLING_BATCHES = 100, 4


def train(job: Job, step: StepScope, report: Callable[[Progress], None]) -> Result:
    """Trains, evaluates and saves. `step` is `Runtime.step`, or `nullcontext` for plain PyTorch."""
    folder = read_image_folder(job.data)
    if folder.ignored:
        count, first = len(folder.ignored), folder.ignored[0]
        warn(f"Ignored {count} file(s) that are not images in a class folder, such as {first}.")
    try:
        job.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=job.out).close()
    except OSError as error:
        raise StorageError(
            f"The output folder {job.out} cannot be written: {error.strerror}."
        ) from error
    if job.restart:
        set_aside(job.snapshot_directory)

    torch.manual_seed(job.seed)
    model = load_image_model(job.model, folder.classes, job.image_pixels)
    training = _Training(model, folder.train, job)
    with Snapshots(job.snapshot_directory, keep=_KEPT_SNAPSHOTS) as snapshots:
        checkpoints = Checkpoints(job, snapshots, training.identity(folder), training.state)
        resumed_step = checkpoints.resume()
        started = time.monotonic()
        with checkpoints.stopping_on_signals():
            steps = training.fit(resumed_step, step, report, checkpoints.after_step)
            train_seconds = time.monotonic() - started
            # The model goes first, so a snapshot of the last step means that it has been saved.
            if steps > resumed_step or not (job.out / "model").exists():
                model.save(job.out / "model")
                checkpoints.finish(steps)
    eval_loss, eval_accuracy = _evaluate(model, folder.held_out, job.batch_size, step)
    return Result(
        steps=steps,
        resumed_step=resumed_step,
        classes=folder.classes,
        train_examples=len(folder.train),
        eval_examples=len(folder.held_out),
        train_loss=statistics.fmean(training.losses),
        train_seconds=train_seconds,
        eval_loss=eval_loss,
        eval_accuracy=eval_accuracy,
        model_dir=str(job.out / "model"),
    )


def rehearse(job: Job, step: StepScope, count: int, on_start: Callable[[], None]) -> int:
    """Makes a few steps on the largest batch, and keeps nothing. Returns the steps of the job."""
    folder = read_image_folder(job.data)
    model = load_image_model(job.model, folder.classes, job.image_pixels)
    training = _Training(model, folder.train, job)
    on_start()
    model.network.train()
    for pixels, labels in _load(model, [_batches(folder.train, job.batch_size)[0]] * count):
        with step():
            training.update(pixels, labels)
    return training.steps


class _Training:
    def __init__(self, model: ImageModel, examples: Sequence[Example], job: Job) -> None:
        self._model, self._examples, self._job = model, examples, job
        steps_per_epoch = len(_batches(examples, job.batch_size))
        epochs = job.epochs or (None if job.max_steps else _DEFAULT_EPOCHS)
        limits = (epochs and epochs * steps_per_epoch, job.max_steps)
        self.steps = steps = min(limit for limit in limits if limit)
        self._rate = job.learning_rate or _learning_rate(model.network)
        self._optimizer = torch.optim.AdamW(model.network.parameters(), self._rate)
        warm_up = math.ceil(steps * _WARM_UP_SHARE)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer,
            lambda done: min((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1)),
        )
        self.losses: deque[float] = deque(maxlen=steps_per_epoch)
        # The order of the batches follows from the seed, so the step says where the data is.
        self.state = {
            "model": model.network,
            "optimizer": self._optimizer,
            "schedule": self._schedule,
            "losses": self.losses,
        }

    def identity(self, folder: ImageFolder) -> dict[str, Any]:
        """All that the result depends on. It is taken before the first step."""
        return {
            "--batch-size": self._job.batch_size,
            "--lr": self._rate,
            "--seed": self._job.seed,
            "--image-size": " x ".join(map(str, self._model.shape[1:])),
            "the number of steps (--epochs, --max-steps)": self.steps,
            "the classes": ", ".join(folder.classes),
            "the number of images": len(folder.train) + len(folder.held_out),
            "the images (--data)": folder.digest(),
            "the model's settings (--model)": self._model.digest_settings(),
            "the model's first weights (--model)": digest_weights(self._model.pretrained_weights()),
        }

    def fit(
        self,
        done: int,
        step: StepScope,
        report: Callable[[Progress], None],
        between_steps: Callable[[int], None],
    ) -> int:
        """Goes on after the steps that are done. Returns how many are done then."""
        self._model.network.train()
        steps, started_at, examples = self.steps, done, 0
        report(Progress(step=done, steps=steps, loss=None, examples_per_second=0))
        batches = itertools.islice(_epochs(self._examples, self._job), done, steps)
        started = previous = time.monotonic()
        for pixels, labels in _load(self._model, batches):
            with step():
                loss = self.update(pixels, labels)
            self._schedule.step()
            done += 1
            self.losses.append(value := loss.item())
            if not math.isfinite(value):
                raise SnugfitError(f"The loss is {value} at step {done}. Lower --lr.")
            now = time.monotonic()
            speed, examples = len(labels) / (now - previous), examples + len(labels)
            report(
                Progress(
                    step=done, steps=steps, loss=value, examples_per_second=speed, examples=examples
                )
            )
            if done == steps or now + (now - previous) > started + self._job.max_seconds:
                break
            between_steps(done)
            previous = now
        if started_at < done < _LEAST_STEPS_TO_SETTLE:
            self._settle_batch_norm(min(done, _MOST_SETTLING_BATCHES), step)
        return done

    def update(self, pixels: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = self._model.network(pixel_values=pixels, labels=labels).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss

    def _settle_batch_norm(self, batches: int, step: StepScope) -> None:
        """Measures the statistics afresh, with the final weights."""
        network = self._model.network
        layers = _batch_norms(network)
        for layer in layers:
            layer.reset_running_stats()
            layer.momentum = None  # a plain average
        chosen = itertools.islice(_epochs(self._examples, self._job), batches if layers else 0)
        for pixels, _ in _load(self._model, chosen):
            with step(), torch.no_grad():
                network(pixel_values=pixels)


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
    return 1e-3 if _batch_norms(network) else 1e-4


def _batch_norms(network: torch.nn.Module) -> list[torch.nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, torch.nn.BatchNorm2d)]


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
