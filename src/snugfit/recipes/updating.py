"""One optimizer step after another: the optimizer, its schedule, and accumulation."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from snugfit.errors import OptionError
from snugfit.optim import Adafactor
from snugfit.optim.compact import stored_values
from snugfit.recipes.batching import Prefetcher, Step, longest_first, training_steps
from snugfit.recipes.fitting import MAX_FUSED_BYTES, sparse_embeddings
from snugfit.recipes.job import Optimizer
from snugfit.recipes.models.base import Batch
from snugfit.recipes.passes import Rows
from snugfit.recipes.preparing import Setup
from snugfit.recipes.replicas import add_gradients

_WARM_UP_SHARE = 0.1
_MAX_GRADIENT_NORM = 1.0

# In a run of fewer steps, batch norm's running statistics trail far behind the weights.
_MIN_STEPS_TO_SETTLE, _MAX_SETTLING_BATCHES = 100, 4


class Update(NamedTuple):
    loss: float
    examples: int
    tokens: int
    learning_rate: float


class _Order(NamedTuple):
    step: Step
    rows: Rows  # an epoch's last step may have none for this rank
    is_last: bool  # in its step


class Updater:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._network = setup, setup.model.network
        trained = {n: p for n, p in self._network.named_parameters() if p.requires_grad}
        self.weights = {name: stored_values(weight) for name, weight in trained.items()}
        self._trained = list(trained.values())
        self.optimizer = _make_optimizer(setup, self._trained)
        self._prefetcher = Prefetcher(self._prepare)

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        saved = self._network.state_dict().keys()
        return {name: buffer for name, buffer in self._network.named_buffers() if name in saved}

    @property
    def changing(self) -> dict[str, torch.Tensor]:
        """What a snapshot needs of the model. Frozen weights come from its own files again."""
        return self.buffers | self.weights

    @functools.cached_property
    def snapshot_bytes(self) -> int:
        """After a step, and before any coding."""
        state = (value for one in self.optimizer.state.values() for value in one.values())
        tensors = (value for value in state if isinstance(value, torch.Tensor))
        return sum(tensor.nbytes for tensor in (*self.changing.values(), *tensors))

    @property
    def data_seconds(self) -> float:
        return self._prefetcher.seconds

    def updates(self, done: int) -> Generator[Update, None, None]:
        """Makes the remaining steps, one for each item that is taken."""
        steps = itertools.islice(self._steps(done), self._setup.steps - done)
        orders = (order for step in steps for order in self._orders(step))
        loss = 0.0
        with contextlib.closing(self._prefetcher(orders)) as batches:
            for (step, _, is_last), batch in batches:
                if not self._network.training:
                    self._start_training()
                rate = self._rate(done)
                targets = sum(int(self._setup.train.targets[b].sum()) for b in step.batches)
                loss += self._learn(batch, 1 / targets, rate if is_last else None) / targets
                if is_last:
                    loss = sum(self._setup.host.ranks.share(loss))
                    tokens = sum(int(self._setup.train.tokens[b].sum()) for b in step.batches)
                    yield Update(loss, sum(map(len, step.batches)), tokens, rate)
                    done, loss = done + 1, 0.0

    def rehearse(self, count: int) -> None:
        """Steps on the largest pass."""
        self._start_training()
        setup, items = self._setup, self._setup.train
        fitting = (setup.origin.pass_tokens or 0) // max(int(items.tokens.max()), 1)
        size = max(min(fitting, setup.batch_size * setup.job.accumulate), setup.batch_size)
        batch = items.batch(next(longest_first(items.tokens, size)))
        for _ in range(count):
            self._learn(batch, 1, self._setup.learning_rate)

    @contextlib.contextmanager
    def settled(self, done: int) -> Iterator[None]:
        """Early on, batch norm's statistics are measured afresh while this lasts."""
        setup = self._setup
        layers = [
            layer
            for layer in self._network.modules()
            if isinstance(layer, nn.BatchNorm2d)
            and layer.track_running_stats
            and not (setup.frozen and layer in setup.frozen.modules)
        ]
        if done >= _MIN_STEPS_TO_SETTLE or not layers:
            yield
            return
        self._network.eval()
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.callback(setattr, layer, "momentum", layer.momentum)
                for buffer in layer.buffers():
                    stack.callback(buffer.copy_, buffer.clone())
                layer.reset_running_stats()
                layer.train().momentum = None  # a plain average
            chosen = itertools.chain.from_iterable(step.batches for step in self._steps(0))
            for indexes in itertools.islice(chosen, min(done, _MAX_SETTLING_BATCHES)):
                batch = setup.train.batch(indexes)
                with setup.host.step(), torch.no_grad():
                    setup.model.logits(batch.to(setup.host.device))
            yield

    def _steps(self, done: int) -> Iterator[Step]:
        setup, seed = self._setup, self._setup.job.seed
        return training_steps(setup.train.tokens, setup.batch_size, setup.step_batches, seed, done)

    def _orders(self, step: Step) -> list[_Order]:
        ranks = self._setup.host.ranks
        own = self._setup.passes.of(step.batches[ranks.rank :: ranks.count]) or [[]]
        return [_Order(step, rows, rows is own[-1]) for rows in own]

    def _prepare(self, order: _Order) -> Batch | None:
        items, indexes = self._setup.train, [index for row in order.rows for index in row]
        if len(indexes) > len(order.rows):
            return items.packed(order.rows)
        return (
            items.batch(indexes, f"{self._setup.job.seed}/{order.step.epoch}") if indexes else None
        )

    def _start_training(self) -> None:
        self._network.train()
        if self._setup.frozen:
            self._setup.frozen.hold_still()

    def _rate(self, done: int) -> float:
        """Up in a line, and down in another. A run that has been made longer does so again."""
        first = self._setup.origin.rising_from
        done, steps = done - first, self._setup.steps - first
        warm_up = math.ceil(steps * _WARM_UP_SHARE)
        share = min((done + 1) / warm_up, (steps - done) / (steps - warm_up + 1))
        return self._setup.learning_rate * share

    def _learn(self, batch: Batch | None, scale: float, rate: float | None) -> float:
        """With no rate, it only accumulates."""
        host = self._setup.host
        for group in self.optimizer.param_groups if rate is not None else ():
            group["lr"] = rate
        with _explaining_batch_norm(), host.step():
            loss = self._setup.model.run(batch.to(host.device), scale).loss if batch else 0.0
            if rate is not None:
                add_gradients(host.ranks, self._trained)
                if self._setup.optimizer is Optimizer.ADAMW:  # Adafactor limits its own updates
                    nn.utils.clip_grad_norm_(self._trained, _MAX_GRADIENT_NORM)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return loss


@contextlib.contextmanager
def _explaining_batch_norm() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise OptionError(
            "This model's batch norm cannot learn from a batch of one image at this size. Raise "
            "--batch-size to 3 or more, or raise --image-size."
        ) from error


def _make_optimizer(setup: Setup, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    if setup.optimizer is Optimizer.ADAMW:
        return torch.optim.AdamW(_groups(weights), setup.learning_rate)
    is_alone_on_cpu = setup.host.ranks.count == 1 and setup.host.device.type == "cpu"
    for table in sparse_embeddings(setup.model.network) if is_alone_on_cpu else ():
        table.sparse = True
    is_whole = setup.model.give_gradients_once() and setup.step_batches == 1
    return Adafactor(weights, setup.learning_rate, in_backward=is_whole)


def _groups(weights: list[nn.Parameter]) -> list[dict[str, Any]]:
    groups: dict[bool, list[nn.Parameter]] = {}
    for weight in weights:
        groups.setdefault(weight.is_cuda or weight.nbytes <= MAX_FUSED_BYTES, []).append(weight)
    return [{"params": group, "fused": is_fused} for is_fused, group in groups.items()]
