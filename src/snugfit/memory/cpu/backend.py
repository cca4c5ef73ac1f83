"""The `Backend` of CPU tensors: the core's fences, and replays that are tiled if need be."""

import contextlib
import ctypes
import errno

import torch

from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.recompute.calls import Call, Edges, aligned_storage, bytes_of
from snugfit.memory.tiling.tiler import Tiler
from snugfit.torch_internals import is_ordinary, storage_address


class CpuBackend:
    def __init__(self, core: Core, tiler: Tiler, page_bytes: int) -> None:
        self._core, self._tiler, self._page_bytes = core, tiler, page_bytes
        self.record, self.run, self.unprotect = Call, tiler.run, core.unprotect

    def key(self, tensor: torch.Tensor) -> int:
        return storage_address(tensor.untyped_storage()) if is_ordinary(tensor) else 0

    def own_references(self, block: int) -> int:
        return 0

    def protect(self, block: int) -> bool:
        return bool(self._core.protect(block))

    def edges(self, storage: torch.UntypedStorage) -> Edges:
        """Where it is managed in place, these are its bytes outside whole pages."""
        start = storage_address(storage)
        stop = start + storage.nbytes()
        head_bytes, tail_bytes = -start % self._page_bytes, stop % self._page_bytes
        return ctypes.string_at(start, head_bytes), ctypes.string_at(stop - tail_bytes, tail_bytes)

    def drop(self, block: int) -> bool:
        return bool(self._core.drop(block))

    def restore(self, block: int, storage: torch.UntypedStorage) -> None:
        try:
            self._core.restore(block, storage_address(storage))
        except CoreOutOfMemory as failure:
            if failure.errno != errno.EINVAL:
                raise
            copy = self.duplicate(storage)  # mappings ran short, so it was made in a slab
            self._core.restore(block, storage_address(copy))

    def holding(self, storages: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def duplicate(
        self, storage: torch.UntypedStorage, edges: Edges | None = None
    ) -> torch.UntypedStorage:
        copy = aligned_storage(
            storage.nbytes(), storage_address(storage), self._tiler.unbacked_storage
        )
        self._tiler.copy(bytes_of(copy), bytes_of(storage))
        if edges:
            (head, tail), address = edges, storage_address(copy)
            ctypes.memmove(address, head, len(head))
            ctypes.memmove(address + copy.nbytes() - len(tail), tail, len(tail))
        return copy

    def lay_out(self, tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
        with self._tiler.unbacked_allocations():
            laid_out = tensor.new_empty_strided(tensor.shape, strides)
        self._tiler.copy(laid_out, tensor)
        return laid_out
