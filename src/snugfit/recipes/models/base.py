"""What training needs from a model, whatever its task."""

import abc
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.nn import functional

from snugfit.data.records import Examples
from snugfit.data.tasks import Task
from snugfit.weights.precision import Precision
from snugfit.weights.tensor import FrozenWeight

Indexes = Sequence[int]


class Batch(NamedTuple):
    inputs: dict[str, torch.Tensor]
    targets: torch.Tensor
    features: torch.Tensor | None = None  # the frozen part's output, if it is known

    def to(self, device: torch.device) -> "Batch":
        inputs = {name: tensor.to(device) for name, tensor in self.inputs.items()}
        features = None if self.features is None else self.features.to(device)
        return Batch(inputs, self.targets.to(device), features)


class Outcome(NamedTuple):
    losses: list[float]  # of each item, summed over its targets
    logits: torch.Tensor | None = None  # of a classifier

    @property
    def loss(self) -> float:
        return sum(self.losses)


@dataclass(kw_only=True)
class Items(abc.ABC):
    """Examples as a model takes them. A long text may be several items."""

    examples: Examples
    tokens: NDArray[np.uint32]  # in each item, or 0
    targets: NDArray[np.uint32]  # that the loss falls on, in each item
    truncated: int = 0
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def owners(self) -> NDArray[np.uint32]:
        """Each item's example."""
        return np.arange(len(self), dtype=np.uint32)

    @abc.abstractmethod
    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        """`variation` seeds the augmentation. With None there is none."""

    def packed(self, rows: Sequence[Indexes]) -> Batch:
        """For a model that can pack. Each row has its items one after another."""
        raise NotImplementedError

    def frame(self, indexes: Indexes) -> Batch:
        """A batch for a model whose frozen part is skipped. Its inputs may be stand-ins."""
        return self.batch(indexes)


class Model(abc.ABC):
    task: ClassVar[Task]
    batch_size: ClassVar[int]  # by default
    forward_batch_size: ClassVar[int]  # where nothing is learned, a larger one only takes memory

    def __init__(self, network: Any, processor: Any, fresh_keys: frozenset[str]) -> None:
        self.network = network
        self.processor = processor  # an image processor or a tokenizer
        self.fresh_keys = fresh_keys  # of weights that were drawn at random, such as a new head
        self.has_adapter = False
        self.precision: Precision | None = None  # of products with weights that stay in their file
        # Makes the network start from known features, and skip what comes before them.
        self.starting_from: Callable[[torch.Tensor], contextlib.AbstractContextManager[None]]

    @abc.abstractmethod
    def index(self, examples: Examples) -> Items:
        """It changes nothing that is saved, since these may be test examples."""

    def adopt(self, *splits: Examples) -> tuple[str, ...]:
        """Takes on the form of the examples that it will learn from. Returns any notes."""
        return ()

    @abc.abstractmethod
    def run(self, batch: Batch, scale: float | None = None) -> Outcome:
        """With a scale, it also adds the gradients of the loss times that."""

    @property
    @abc.abstractmethod
    def learning_rate(self) -> float:
        """By default."""

    @property
    @abc.abstractmethod
    def settings(self) -> dict[str, Any]:
        """What the options came to, by their names."""

    @property
    def usage(self) -> dict[str, Any]:
        """How it takes its inputs, as fields of its `Card`."""
        return {}

    @property
    def description(self) -> str:
        return self.task.description

    def as_saved(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return state

    def can_pack(self) -> bool:
        """Whether several items can share a row, and not see each other."""
        return False

    @contextlib.contextmanager
    def in_float32(self) -> Iterator[None]:
        """For comparing two ways to one result. In int8, even padding changes the rounding."""
        owners: list[Any] = [w for w in self.network.parameters() if isinstance(w, FrozenWeight)]
        with contextlib.ExitStack() as stack:
            for owner in [*owners, self] if self.precision else ():
                stack.callback(setattr, owner, "precision", owner.precision)
                owner.precision = Precision.FLOAT32
            yield

    def merge(self) -> bool:
        """Folds any adapter into the weights. Returns whether there was one."""
        return False

    def reload(self, folder: Path) -> bool:
        """Becomes the model that it has saved there, if that is cheaper than loading it anew."""
        return False

    def logits(self, batch: Batch) -> torch.Tensor:
        features = batch.features
        with contextlib.nullcontext() if features is None else self.starting_from(features):
            logits: torch.Tensor = self.network(**batch.inputs).logits
        return logits

    def run_body(self, batch: Batch) -> None:
        """A forward pass, without what the loss takes in parts."""
        self.logits(batch)

    def trained_weights(self) -> list[torch.nn.Parameter]:
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    def thaw(self) -> None:
        """Brings into memory any trained weights that are still in their file."""
        if self.precision and not self.has_adapter:
            self.precision = None
            self.network.requires_grad_()

    def give_gradients_once(self) -> bool:
        """Asks that `run` give each weight its whole gradient at once. False if it cannot."""
        return True

    def pretrained_weights(self) -> dict[str, torch.Tensor]:
        return {k: v for k, v in self.network.state_dict().items() if k not in self.fresh_keys}

    def digest_settings(self) -> bytes:
        """Of its configuration and preprocessing, wherever it was loaded from."""
        config = self.network.config.to_dict()
        config = {k: v for k, v in config.items() if k[0] != "_" and k != "transformers_version"}
        text = json.dumps([config, self._describe_processor()], sort_keys=True, default=str)
        return xxhash.xxh3_64_digest(text.encode())

    @abc.abstractmethod
    def _describe_processor(self) -> Any: ...


def cross_entropies(
    logits: torch.Tensor, targets: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """With a scale, it also adds their gradients."""
    losses = functional.cross_entropy(logits, targets, reduction="none")
    if scale is not None:
        (losses.sum() * scale).backward()
    return losses.detach()


def has_batch_norm(network: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.BatchNorm2d) for module in network.modules())
