"""Fine-tunes a model on a user's files: steps, evaluations, the best model, and snapshots."""

import contextlib
import dataclasses
import functools
import gc
import json
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

from snugfit.data.summary import in_short
from snugfit.data.tasks import Task
from snugfit.errors import SnugfitError, warn
from snugfit.recipes.best import Best
from snugfit.recipes.caching import FeatureCache, NotCachedError
from snugfit.recipes.concluding import conclude
from snugfit.recipes.determinism import deterministic
from snugfit.recipes.evaluating import Evaluation
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job, Observer, Progress, Result, Stopped
from snugfit.recipes.origin import find_origin
from snugfit.recipes.outputs import prepare_out, require_apart_from_inputs
from snugfit.recipes.pacing import Pacing
from snugfit.recipes.preparing import Setup, open_data
from snugfit.recipes.replicas import copy_from_first
from snugfit.recipes.resuming import (
    Checkpoints,
    digest_identity,
    require_same_job,
    set_aside,
)
from snugfit.recipes.scores import Score
from snugfit.recipes.updating import Update, Updater
from snugfit.report.metrics import Metrics
from snugfit.report.records import Row
from snugfit.snapshots.snapshots import Snapshots
from snugfit.system.limits import peak_bytes
from snugfit.units import format_size

_KEPT_SNAPSHOTS = 2
_MAX_EVALUATIONS = 10  # each may save the model, which wears flash
_MAX_AVERAGED_STEPS = 1000
_STOPPING = "finishing this step, to save it. A second Ctrl-C stops at once"


class _DivergedError(SnugfitError):
    """A loss is not finite."""


def train(job: Job, host: Host, observer: Observer) -> Result:
    deadline = time.monotonic() + job.max_seconds
    require_apart_from_inputs(job)
    origin = find_origin(job, host.ranks)
    observer.begin("reading the data")
    dataset = open_data(job, host, origin)
    if host.ranks.is_first:
        for note in dataset.notes:
            warn(note)
    prepare_out(job, dataset if host.ranks.is_first else None)
    observer.begin("loading and checking the model")
    setup = Setup(job, dataset, host, origin)
    observer.say(in_short(dataset))
    if precision := setup.model.precision:
        observer.say(f"Frozen weights stay in their file, and are multiplied in {precision.value}.")
    if setup.optimizer_reason:
        observer.say(setup.optimizer_reason)
    result = _fit(setup, observer, deadline)
    if host.ranks.is_first and (dataset.test or dataset.task is Task.LANGUAGE):
        seen, model = setup.seen, setup.model if setup.model.reload(job.model_directory) else None
        del setup
        gc.collect()  # or cycles would keep the optimizer and the last weights in the budget
        result = conclude(job, dataset, seen, model, result, host, observer)
    host.ranks.meet()  # the test may outlast the timeout of any other message
    return result


def _fit(setup: Setup, observer: Observer, deadline: float) -> Result:
    job, ranks = setup.job, setup.host.ranks
    pacing = {"--eval-steps": job.eval_steps, "--patience": job.patience, "--epochs": setup.steps}
    require_same_job(ranks, setup.identity() | pacing)
    if job.restart and ranks.is_first:
        set_aside(job.snapshot_directory)
    with contextlib.ExitStack() as stack:
        snapshots = Snapshots(job.snapshot_directory, keep=_KEPT_SNAPSHOTS, group=ranks.group)
        if throttle := setup.host.throttle:
            stack.enter_context(throttle.polled())
        stack.enter_context(snapshots)
        stack.enter_context(deterministic(setup.host.device))
        return _Run(setup, snapshots, observer, stack).fit(deadline)


class _Run:
    def __init__(
        self,
        setup: Setup,
        snapshots: Snapshots,
        observer: Observer,
        stack: contextlib.ExitStack,
    ) -> None:
        self._setup, self._job, self._observer, self._stack = setup, setup.job, observer, stack
        self._updater, self._ranks = Updater(setup), setup.host.ranks
        self._losses: deque[float] = deque(maxlen=min(setup.steps_per_epoch, _MAX_AVERAGED_STEPS))
        self._past: dict[str, Any] = {"seconds": 0.0, "initial_loss": None, "unjudged_row": None}
        self._best = Best(
            setup.model, setup.seen, self._updater.changing, self._job, self._ranks, setup.facts()
        )
        state = {
            "model": self._updater.changing,
            "optimizer": self._updater.optimizer,
            "best": self._best.state,
            "losses": self._losses,
            "past": self._past,
        }
        identity = setup.identity()
        self._checkpoints = Checkpoints(
            self._job, self._ranks, snapshots, setup.origin, identity, state
        )
        self._checkpoints.on_signal = functools.partial(observer.begin, _STOPPING)
        self._resumed_step = self._checkpoints.resume()
        if not self._resumed_step:
            copy_from_first(self._ranks, self._updater.weights.values())
            if not self._ranks.is_first:  # each draws its own dropout
                torch.manual_seed(self._job.seed + self._ranks.rank)
        self._record: Callable[[Row], None] = lambda _: None
        if self._ranks.is_first:
            metrics = stack.enter_context(Metrics(self._job.metrics_path, self._resumed_step))
            self._record, self._checkpoints.before_saving = metrics.append, metrics.flush
        self._best.begin(digest_identity(identity), restart=self._job.restart)
        self._pacing = Pacing(setup.host.throttle, self._job.accumulate, self._job.out)
        self._cache: FeatureCache | None = None
        self._notes = list(setup.dataset.notes)
        self._train_seconds = self._cache_seconds = 0.0
        self._tokens = 0
        self._recent_seconds: deque[float] = deque(maxlen=50)
        epochs_between = math.ceil(setup.steps / setup.steps_per_epoch / _MAX_EVALUATIONS)
        self._steps_between = self._job.eval_steps or epochs_between * setup.steps_per_epoch
        for note in setup.notes if self._ranks.is_first else ():
            self._warn(note)

    def fit(self, deadline: float) -> Result:
        try:
            return self._fit(deadline)
        except Stopped as stop:
            if stop.step:
                self._best.leave_usable(stop.step)
                stop.result = self._result(stop.step)
            raise

    def _fit(self, deadline: float) -> Result:
        setup, checkpoints, done = self._setup, self._checkpoints, self._resumed_step
        self._observer.stepped(Progress(step=done, steps=setup.steps, loss=None))
        with checkpoints.stopping_on_signals():
            with self._between_batches(done) as between:
                self._fill_cache(done, between)
            if self._past["unjudged_row"]:  # a signal cut that step's evaluation short
                self._judge_row(Row(**json.loads(self._past["unjudged_row"])))
                checkpoints.finish(done)
            if done < setup.steps and not self._is_out_of_patience(done):
                if setup.dataset.task is Task.LANGUAGE and not done:
                    self._past["initial_loss"] = self._evaluate(done).loss
                try:
                    done = self._make_steps(done, deadline)
                except _DivergedError:  # resuming would only come to the same step again
                    self._best.flush()
                    raise
            elif not self._best.card.score:  # its folder has been removed
                self._judge(done)
            self._best.flush()
            if done > self._resumed_step:
                checkpoints.finish(done)
        return self._result(done)

    def _make_steps(self, done: int, deadline: float) -> int:
        setup, examples, started = self._setup, 0, time.monotonic()
        self._observer.begin(f"in step {done + 1} of {setup.steps}")
        with contextlib.closing(self._updater.updates(done)) as updates:
            for update in updates:
                done, examples = done + 1, examples + update.examples
                if not math.isfinite(update.loss):
                    raise self._divergence(f"The loss is {update.loss} at step {done}")
                seconds = time.monotonic() - started
                self._note_step(done, update, seconds, examples)
                is_late = any(self._ranks.share(time.monotonic() + seconds > deadline))
                is_last = done == setup.steps or is_late
                is_judged = is_last or done % self._steps_between == 0
                row = self._row(done, update, seconds)
                if is_judged:
                    self._judge_row(row)
                else:
                    self._record(row)
                if is_last or self._is_out_of_patience(done):
                    break
                self._checkpoints.after_step(done, self._seconds_between_saves(done))
                self._pacing.after_step(setup.steps - done, deadline - time.monotonic())
                with self._checkpoints.heeding_signals(done) as heed:
                    self._pacing.pause(heed, swap_only=False)
                self._observer.begin(f"in step {done + 1} of {setup.steps}")
                started = time.monotonic()
        return done

    def _seconds_between_saves(self, done: int) -> float:
        return self._job.save_seconds or self._pacing.seconds_between_saves(
            self._updater.snapshot_bytes, self._seconds_left(done)
        )

    def _seconds_left(self, done: int) -> float:
        return statistics.median_low(self._recent_seconds) * (self._setup.steps - done)

    def _is_out_of_patience(self, done: int) -> bool:
        best, patience = self._best.card, self._job.patience
        if not (patience and best.score and best.step):
            return False
        since = max(best.step, self._setup.origin.rising_from)  # a longer run has a new chance
        return done // self._steps_between - since // self._steps_between >= patience

    @contextlib.contextmanager
    def _between_batches(self, done: int) -> Iterator[Callable[[], object]]:
        """For a pass over the data. What it gives heeds signals, and waits for write credit."""
        with self._checkpoints.heeding_signals(done) as heed:
            yield functools.partial(self._pacing.pause, heed, swap_only=True)

    def _note_step(self, done: int, update: Update, seconds: float, examples: int) -> None:
        self._losses.append(update.loss)
        self._train_seconds += seconds
        self._past["seconds"] += seconds
        self._tokens += update.tokens
        self._recent_seconds.append(seconds)
        progress = Progress(
            step=done,
            steps=self._setup.steps,
            loss=update.loss,
            step_seconds=seconds,
            examples_per_second=update.examples / seconds,
            examples=examples,
            tokens_per_second=update.tokens / seconds,
            seconds_left=self._seconds_left(done),
        )
        self._observer.stepped(progress)

    def _judge_row(self, row: Row) -> None:
        self._past["unjudged_row"] = json.dumps(dataclasses.asdict(row))
        score = self._judge(row.step)
        self._past["unjudged_row"] = None
        judged = dataclasses.replace(row, eval_loss=score.loss, eval_accuracy=score.accuracy)
        self._record(judged)

    def _judge(self, done: int) -> Score:
        """Evaluates, and keeps the model if it is the best."""
        copy_from_first(self._ranks, self._updater.buffers.values())
        with self._updater.settled(done):
            score = self._evaluate(done)
            if not math.isfinite(score.loss):
                raise self._divergence(f"The validation loss is {score.loss} at step {done}")
            self._best.offer(done, score)
        return score

    def _divergence(self, symptom: str) -> _DivergedError:
        step = self._best.card.step
        kept = f" The model of step {step} is in {self._job.model_directory}." if step else ""
        return _DivergedError(f"{symptom}. Lower --lr.{kept}")

    def _evaluate(self, done: int) -> Score:
        setup, evaluation = self._setup, Evaluation(self._setup.model, self._setup.validation)
        self._observer.begin(f"evaluating on {len(setup.validation):,} examples")
        with self._between_batches(done) as between:
            evaluation.run(setup.batch_size, setup.host, self._ranks, between)
        evaluation.gather(self._ranks)
        score = evaluation.score()
        self._observer.say(f"step {done}/{setup.steps}  validation {score}")
        return score

    def _fill_cache(self, done: int, between: Callable[[], object]) -> None:
        setup, started = self._setup, time.monotonic()
        pays = setup.steps > setup.steps_per_epoch and done < setup.steps
        if not (setup.frozen and self._job.cache and setup.has_fixed_inputs and pays):
            return
        splits = {"train": setup.train, "held-out": setup.validation}  # by their files' names
        folder = self._job.out / ("cache" if self._ranks.is_first else f"cache-{self._ranks.rank}")
        try:
            cache = FeatureCache(setup.model, setup.frozen, setup.host, folder, splits)
        except NotCachedError as reason:
            self._warn(f"The frozen part's outputs are not cached, since {reason}.")
            return
        self._cache = self._stack.enter_context(contextlib.closing(cache))
        self._observer.say(f"Caching the frozen part's outputs in {folder}.")
        precision = {"--precision": setup.model.precision} if setup.model.precision else {}
        key = digest_identity(setup.features_identity() | precision).encode()
        setup.train, setup.validation = (
            cache.fill(name, key, setup.batch_size, between) for name in splits
        )
        self._cache_seconds = time.monotonic() - started
        added = format_size(cache.written_bytes)
        self._observer.say(
            f"The cache is ready after {self._cache_seconds:.0f} s, with {added} added."
        )

    def _warn(self, note: str) -> None:
        self._notes.append(note)
        warn(note)

    def _written_bytes(self) -> dict[str, int]:
        return {
            "snapshots": self._setup.host.snapshot_written_bytes,
            "model": self._best.written_bytes,
            "cache": self._cache.written_bytes if self._cache else 0,
        }

    def _row(self, done: int, update: Update, seconds: float) -> Row:
        host = self._setup.host
        return Row(
            step=done,
            epoch=done / self._setup.steps_per_epoch,
            seconds=self._past["seconds"],
            loss=update.loss,
            learning_rate=update.learning_rate,
            examples_per_second=update.examples / seconds,
            peak_bytes=peak_bytes(),
            written_bytes=host.swap_written_bytes + sum(self._written_bytes().values()),
        )

    def _result(self, done: int) -> Result:
        setup, dataset = self._setup, self._setup.dataset
        best = self._best.card
        return Result(
            task=dataset.task,
            labels=dataset.labelling,
            steps=done,
            planned_steps=setup.steps,
            stopped_early=done < setup.steps and self._is_out_of_patience(done),
            resumed_step=self._resumed_step,
            classes=dataset.classes,
            train_examples=len(dataset.train),
            skipped_examples=dataset.skipped_count,
            truncated_examples=setup.train.truncated + setup.validation.truncated,
            trained_parameters=sum(weight.numel() for weight in self._updater.weights.values()),
            optimizer=setup.optimizer,
            precision=setup.model.precision,
            tokens_per_second=self._tokens / self._train_seconds if self._tokens else None,
            train_loss=statistics.fmean(self._losses),
            train_seconds=self._train_seconds,
            data_seconds=self._updater.data_seconds,
            cache_seconds=self._cache_seconds,
            cached=bool(self._cache),
            best_step=best.step or 0,
            initial_eval_loss=self._past["initial_loss"],
            validation=best.score,
            model_dir=str(self._job.model_directory),
            notes=tuple(self._notes),
            written_bytes=self._written_bytes(),
        )
