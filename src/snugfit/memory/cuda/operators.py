"""An operator's call as the GPU's backend sees it, and what has been learned of such calls."""

import functools
import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.memory.cuda.device import Event, Gpu
from snugfit.memory.operands import describe, tensors_in
from snugfit.torch_internals import (
    COMMON_TYPES,
    Facade,
    OperatorInfo,
    saved_tensors,
    storages_in,
    takes_lists,
)

_MAX_REMEMBERED = 50_000

_NO_TENSORS = frozenset((type(None), float, int, bool))
_SIZING_TYPES = frozenset((int, bool, torch.dtype, torch.device))

# The first runs of a call load its kernels, so the least of these is taken for its time.
_TIMINGS = 3
_LAUNCH_SECONDS = 5e-5  # the host cannot start operators faster than this


class Operator:
    """`storages` are its operands on the GPU, and `tensors` the argument behind each."""

    __slots__ = ("args", "info", "kwargs", "storages", "tensors", "written")

    def __init__(
        self, gpu: Gpu, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.storages: list[torch.UntypedStorage] = []
        self.tensors: list[Any] = []
        self.written: list[int] = []
        for index, written in info.positional:
            if index < len(args):
                self._add(gpu, args[index], written)
        for name, written in info.keywords:
            self._add(gpu, kwargs.get(name), written)
        if info.name == "set_" and len(args) > 1:  # it may be given a storage
            self._add(gpu, args[1], False)

    def _add(self, gpu: Gpu, value: Any, written: bool) -> None:
        for item in value if type(value) is list else (value,):
            for storage in storages_of(item):
                if gpu.owns(storage):
                    self.storages.append(storage)
                    self.tensors.append(item)
                    self.written.append(written)

    def __str__(self) -> str:
        tensors = [item for item in self.tensors if isinstance(item, torch.Tensor)]
        return describe(self.info, self.args, tensors)

    def is_on(self, gpu: Gpu) -> bool:
        if self.storages:
            return True
        if device := self.kwargs.get("device"):
            return torch.device(device).type == gpu.device.type
        return self.info.shape_only and any(map(gpu.owns, storages_of(self.args[0])))

    @property
    def operand_bytes(self) -> int:
        tensors = [item for item in self.tensors if isinstance(item, torch.Tensor)]
        return sum([tensor.numel() * tensor.element_size() for tensor in tensors])

    @property
    def is_repeatable(self) -> bool:
        """Whether it can run again after it has run out of memory halfway."""
        return not any(self.written) or _is_repeatable(self.info)

    @property
    def chooses_by_room(self) -> bool:
        """With no room for its workspace, cuDNN silently takes an algorithm with other bits."""
        return "convolution" in self.info.name

    def written_facades(self) -> list[Facade]:
        pairs = zip(self.tensors, self.written, strict=True)
        return [tensor for tensor, is_written in pairs if is_written and isinstance(tensor, Facade)]

    def secretly_written(self) -> list[Any]:
        """The arguments that it writes although its schema does not say so."""
        return [self.args[place] for place in self.info.row.hidden_writes]

    def made_storages(self, result: Any, gpu: Gpu) -> list[torch.UntypedStorage]:
        """Its results', and those of the copies that autograd or autocast has made and saved."""
        made = [*result] if type(result) in (list, tuple) else [result]
        if (
            any(self.written) or self.info.is_autocast(gpu.device.type)
        ) and torch.is_grad_enabled():
            nodes = [tensor.grad_fn for tensor in tensors_in(result)[:1]]
            made += [tensor for node in filter(None, nodes) for tensor, _ in saved_tensors(node)]
        storages = {id(s): s for item in made for s in storages_of(item) if gpu.owns(s)}
        for storage in self.storages:
            storages.pop(id(storage), None)
        return [*storages.values()]

    def guess_bytes(self) -> int:
        """For its results and workspace, at first sight."""
        operand_bytes = self.operand_bytes
        if self.info.name == "convolution":
            images, weight, _, stride, _, _, transposed = self.args[:7]
            pixels = images.numel() // max(images.shape[1], 1) * math.prod(stride * transposed)
            operand_bytes += pixels * max(weight.shape[:2]) * images.element_size()
        if self.chooses_by_room:
            return 3 * operand_bytes
        return operand_bytes if not (any(self.written) and self.is_repeatable) else 0


@dataclass(slots=True, eq=False)
class OperatorProfile:
    """What calls of one operator on operands of one layout take."""

    result_bytes: int
    workspace_bytes: int = 0
    is_measured: bool = False
    seconds: float = math.inf
    timings: int = 0


class OperatorProfiles:
    def __init__(self) -> None:
        self._known: dict[Hashable, OperatorProfile] = {}
        self._timings: list[tuple[OperatorProfile, Event, Event]] = []

    def of(self, operator: Operator) -> OperatorProfile:
        arguments = *operator.args, *operator.kwargs.values()
        key = operator.info, torch.is_grad_enabled(), _layouts(arguments)
        if (profile := self._known.get(key)) is None:
            if len(self._known) > _MAX_REMEMBERED:
                self._known.clear()
            profile = self._known[key] = OperatorProfile(operator.guess_bytes())
        return profile

    def wants_timing(self, profile: OperatorProfile) -> bool:
        return profile.timings < _TIMINGS

    def note_timing(self, profile: OperatorProfile, start: Event, end: Event) -> None:
        profile.timings += 1
        self._timings.append((profile, start, end))

    def read_timings(self) -> None:
        """Waits for the GPU, if any are due."""
        if self._timings:
            self._timings[-1][2].synchronize()
        for profile, start, end in self._timings:
            seconds = max(start.elapsed_time(end) / 1000, _LAUNCH_SECONDS)
            profile.seconds = min(profile.seconds, seconds)
        self._timings.clear()


def storages_of(value: Any) -> Iterable[torch.UntypedStorage]:
    if type(value) in COMMON_TYPES:
        try:
            return (value.untyped_storage(),)
        except RuntimeError:  # it is sparse, or a wrapper
            pass
    return () if type(value) in _NO_TENSORS else storages_in(value)


@functools.cache
def _is_repeatable(info: OperatorInfo) -> bool:
    if takes_lists(info):  # it launches as it goes, and allocates nothing
        return False
    only_out = not any(written for _, written in info.positional)
    return only_out or info.row.restartable


def _layouts(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Rates and other real numbers do not count."""
    layouts: list[Hashable] = []
    for value in values:
        if (kind := type(value)) in _SIZING_TYPES:
            layouts.append(value)
        elif kind is list or kind is tuple:
            layouts.append(_layouts(value))
        elif value is not None and isinstance(value, torch.Tensor) and not value.is_nested:
            layouts += value.shape, value.dtype
    return tuple(layouts)
