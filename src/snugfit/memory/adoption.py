"""Manages storages in place that the core did not allocate: older ones, and mapped files."""

import weakref
from collections.abc import Callable, Iterable

import torch

from snugfit.memory.core import Core, Origin
from snugfit.memory.torch_internals import is_pinned, storage_address
from snugfit.system.mappings import Backing, Mappings

_ORIGINS = {Backing.ANONYMOUS: Origin.FOREIGN, Backing.PRIVATE_FILE: Origin.FILE}


class Adopter:
    def __init__(self, core: Core, smallest_bytes: int) -> None:
        self._core = core
        self.smallest_bytes = smallest_bytes
        self._refused: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )  # with the address that each had then

    def adopt(self, tensors: Iterable[torch.Tensor]) -> dict[int, int]:
        """Adopts the storages of these tensors where that is safe. Returns blocks and bytes."""
        adopted = {}
        mappings = None
        for tensor in tensors:
            storage = tensor.untyped_storage()
            address, size_bytes = storage_address(storage), storage.nbytes()
            if size_bytes < self.smallest_bytes or self._refused.get(storage) == address:
                continue
            origin: Origin | None
            if storage.is_shared() or is_pinned(tensor):
                origin = None
            elif storage.resizable():  # so torch's allocator made it
                origin = Origin.HEAP
            else:
                mappings = mappings or Mappings()
                origin = _ORIGINS.get(mappings.backing(address, size_bytes))
            if origin and (block := self._core.adopt(address, size_bytes, origin)):
                when_freed(storage, self._core.disown, block)
                adopted[block] = size_bytes
            elif origin is not Origin.HEAP:  # the others are slow to tell apart
                self._refused[storage] = address
        return adopted

    def disown(self, storage: torch.UntypedStorage, *, for_good: bool) -> None:
        """Hands a storage's memory back, because it may be about to be freed unseen."""
        if for_good:
            self._refused[storage] = storage_address(storage)
        self._core.disown_at(storage_address(storage), storage.nbytes())


def when_freed(owner: object, action: Callable[[int], None], argument: int) -> None:
    """Calls `action` when `owner` dies. For a storage, that is before its memory is freed."""
    weakref.finalize(owner, action, argument).atexit = False
