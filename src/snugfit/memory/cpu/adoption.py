"""Manages storages in place that the core did not allocate: older ones, and mapped files."""

import weakref
from collections.abc import Iterable

import torch

from snugfit.memory.cpu.core import Core, Origin
from snugfit.system.mappings import Backing, Mappings
from snugfit.torch_internals import is_pinned, is_weight, storage_address

_ORIGINS = {Backing.ANONYMOUS: Origin.FOREIGN, Backing.PRIVATE_FILE: Origin.FILE}

# Set on a storage that must be left alone, to the address that it had then.
_REFUSED_AT = "_snugfit_refused_at"


class Adopter:
    def __init__(self, core: Core, smallest_bytes: int) -> None:
        self._core = core
        self.smallest_bytes = smallest_bytes
        self.addressed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # by `data_ptr`

    def has_addressed(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether a system call may fill one of these, which fails if it is read-only.

        Weights do not count. Loaders and savers take their addresses only to find ties.
        """
        return bool(self.addressed) and any(
            tensor.untyped_storage() in self.addressed and not is_weight(tensor)
            for tensor in tensors
        )

    def adopt(self, tensors: Iterable[torch.Tensor]) -> dict[int, tuple[int, int]]:
        """Adopts these tensors' storages where that is safe. Returns block and bytes by address."""
        adopted = {}
        mappings = None
        for tensor in tensors:
            storage = tensor.untyped_storage()
            address, size_bytes = storage_address(storage), storage.nbytes()
            if size_bytes < self.smallest_bytes or vars(storage).get(_REFUSED_AT) == address:
                continue
            origin: Origin | None
            if storage.is_shared() or is_pinned(tensor):
                origin = None
            elif storage.resizable():  # so torch's allocator made it
                origin = Origin.HEAP
            else:
                mappings = mappings or Mappings(self._core.is_parked_file)
                origin = _ORIGINS.get(mappings.backing(address, size_bytes))
            if origin and (block := self._core.adopt(address, size_bytes, origin)):
                self._core.when_freed(storage, self._core.disown, block)
                adopted[address] = block, size_bytes
                if mappings and origin is Origin.FILE:
                    with mappings.opened_file(address, size_bytes) as source:
                        if source:
                            self._core.set_source(block, *source)
            elif origin is not Origin.HEAP:  # the others are slow to tell apart
                vars(storage)[_REFUSED_AT] = address
        return adopted

    def disown(self, storage: torch.UntypedStorage) -> None:
        """Hands a storage's memory back, because it may be about to be freed unseen."""
        vars(storage)[_REFUSED_AT] = storage_address(storage)
        self._core.disown_at(storage_address(storage), storage.nbytes())
