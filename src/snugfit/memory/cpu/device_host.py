"""Keeps tensors where they are while a device works on them, and finds room for its copies."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from snugfit.memory.cpu.core import Core, CoreOutOfMemory, ProtectedError
from snugfit.memory.cpu.pinning import Pinner
from snugfit.memory.operands import span_bytes
from snugfit.torch_internals import tensor_address


class DeviceHost:
    """The `Host` of `snugfit.compute`. A device takes no page faults, so nothing may move."""

    def __init__(self, core: Core, pinner: Pinner) -> None:
        self._core, self._pinner = core, pinner

    @contextlib.contextmanager
    def pinning(self, tensors: Sequence[torch.Tensor]) -> Iterator[bool]:
        if self._core.is_in_operator():  # a launched one, a recomputation or a tile
            yield True
        elif threading.get_ident() != self._pinner.thread:
            yield False
        else:
            try:
                yield self._pin(tensors)
            finally:
                self._core.unpin()

    def reserve(self, size_bytes: int) -> bool:
        try:
            self._core.reserve(size_bytes)
        except CoreOutOfMemory:
            return False
        return True

    def _pin(self, tensors: Sequence[torch.Tensor]) -> bool:
        extents = [n for t in tensors for n in (tensor_address(t), span_bytes(t), False)]
        try:
            self._pinner.pin(list(tensors), extents, 0)
        except (CoreOutOfMemory, ProtectedError):
            return False
        return True
