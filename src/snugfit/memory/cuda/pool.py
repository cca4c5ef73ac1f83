"""Pinned host memory, for what has left the GPU."""

from collections.abc import Callable

import torch

from snugfit.memory.cuda.device import Gpu, is_out_of_memory
from snugfit.memory.cuda.extents import Extents
from snugfit.units import MIB

# Powers of two, which torch does not round up. The smaller ones use up the last of the room.
_SLAB_BYTES = (32 * MIB, 8 * MIB, 2 * MIB)
_STRIDE_BYTES = 2 * _SLAB_BYTES[0]  # of the slabs' places, so that no extent spans two


class PinnedPool:
    """It grows a slab at a time, while `may_grow` says that the host has room."""

    def __init__(self, gpu: Gpu, may_grow: Callable[[int], bool]) -> None:
        self.size_bytes = 0
        self.is_full = False  # growing has been refused
        self._gpu, self._may_grow = gpu, may_grow
        self._slabs: list[torch.Tensor] = []
        self._free = Extents()

    def take(self, max_bytes: int) -> range:
        if not (extent := self._free.take(max_bytes)) and not self.is_full:
            self.is_full = not any(map(self._grow, _SLAB_BYTES))
            extent = self._free.take(max_bytes)
        return extent

    def give(self, extent: range) -> None:
        self._free.give(extent)

    def view(self, extent: range) -> torch.Tensor:
        slab, start = divmod(extent.start, _STRIDE_BYTES)
        return self._slabs[slab][start : start + len(extent)]

    def last_slab(self) -> range:
        start = (len(self._slabs) - 1) * _STRIDE_BYTES
        return range(start, start + len(self._slabs[-1]))

    def shrink(self) -> None:
        """Gives back the last slab, which must be free."""
        self._free.remove(self.last_slab())
        self.size_bytes -= len(self._slabs.pop())
        self.is_full = True
        self._gpu.release_pinned()

    def close(self) -> None:
        if self._slabs:
            self._slabs.clear()
            self._gpu.release_pinned()

    def _grow(self, size_bytes: int) -> bool:
        if not self._may_grow(size_bytes):
            return False
        try:
            self._slabs.append(self._gpu.pinned(size_bytes))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        self.size_bytes += size_bytes
        self._free.give(self.last_slab())
        return True
