"""One call of an operator, in two parts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.compute.products import FLOAT_BYTES, Layout, Step
from snugfit.torch_internals import is_ordinary, tensor_address

# The two sides never write the same line of a cache, which not every device could merge.
_LINE_FLOATS = 64 // FLOAT_BYTES


class Job(ABC):
    """`count` is always the number of units that the device takes."""

    def __init__(
        self, operands: Sequence[Tensor], shape: Sequence[int], flops: int, settings: Hashable
    ) -> None:
        """`shape` is that of the result that is cut, along its first dimension."""
        self.operands, self.flops, self.units = operands, flops, shape[0]
        self.launch_flops = flops  # the most that the device can be given at once
        self.granule = _LINE_FLOATS // math.gcd(_LINE_FLOATS, math.prod(shape[1:]))
        self._shape, self._settings = shape, settings
        self._results: dict[str, Tensor] = {}

    @property
    def key(self) -> Hashable:
        """The same for jobs that are laid out alike, with sizes within about a fifth."""
        forms = [
            (*(round(3 * math.log2(n)) for n in t.shape), t.stride(-1) == 1) for t in self.operands
        ]
        return type(self), self._settings, self.can_split, *forms

    @property
    def can_split(self) -> bool:
        return self.units > self.granule

    @property
    def largest_bytes(self) -> int:
        spans = [len(layout_of(t).memory) // FLOAT_BYTES * t.element_size() for t in self.operands]
        return max(math.prod(self._shape) * FLOAT_BYTES, *spans)

    def count_for(self, share: float) -> int:
        """Both sides get something, unless the share is 0 or 1 or the job cannot be split."""
        if share in (0, 1) or not self.can_split:
            return round(share) * self.units
        granules = round(share * self.units / self.granule)
        return min(max(granules, 1), (self.units - 1) // self.granule) * self.granule

    def discard(self) -> None:
        """Frees what `begin` has allocated."""
        self._results.clear()

    @abstractmethod
    def begin(self, count: int) -> Sequence[Step]:
        """Allocates the results, and returns the device's work."""

    @abstractmethod
    def run_rest(self, count: int) -> None:
        """torch's work, while the device does its own."""

    @abstractmethod
    def finish(self) -> Any:
        """The operator's result, once both are done."""


def empty_result(shape: Sequence[int], order: list[int]) -> Tensor:
    """`order` has its dimensions as they lie in memory, the outermost first."""
    return torch.empty_permuted(shape, order, dtype=torch.float32, device="cpu")


def layout_of(tensor: Tensor) -> Layout:
    return Layout(tensor_address(tensor), tuple(tensor.shape), tensor.stride())


def are_floats(*tensors: Tensor) -> bool:
    return all(t.dtype is torch.float32 and is_ordinary(t) and t.numel() for t in tensors)
