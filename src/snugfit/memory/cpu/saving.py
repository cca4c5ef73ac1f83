"""How a snapshot reaches tensors while the core manages them."""

import torch

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import CoreOutOfMemory, load_core
from snugfit.memory.cuda.device import Gpu
from snugfit.memory.wear.write_limit import WriteMeter
from snugfit.torch_internals import tensor_address
from snugfit.units import MIB

# For a background save's copies of small tensors, and its manifest.
_OVERLAP_MARGIN_BYTES = 16 * MIB


class CoreAccess:
    """An `Access`, as `snugfit/snapshots/access.py` describes it."""

    def __init__(self, budget: Budget, meter: WriteMeter, gpu: Gpu | None) -> None:
        self.managed = self.exact = True
        self._budget, self._meter, self._gpu = budget, meter, gpu
        self._core = load_core()

    def is_on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and not (self._gpu and self._gpu.owns(tensor.untyped_storage()))

    def address(self, tensor: torch.Tensor) -> int:
        return tensor_address(tensor)

    def make_room(self, size_bytes: int) -> None:
        try:
            self._core.make_room(size_bytes)
        except CoreOutOfMemory as failure:
            raise self._budget.explain(failure, "Coding a snapshot") from None

    def copy(self, to: int, address: int, size_bytes: int, ticket: int = 0) -> bool:
        return bool(self._core.copy_out(to, address, size_bytes, ticket))

    def can_overlap(self) -> bool:
        counters = self._core.counters()
        needed_bytes: int = counters.fixed_bytes + counters.largest_operator_bytes
        return needed_bytes + _OVERLAP_MARGIN_BYTES <= self._budget.limit_bytes

    def hold(self, ticket: int, address: int, size_bytes: int) -> range:
        return self._core.hold(ticket, address, size_bytes)

    def release(self, ticket: int) -> None:
        self._core.release(ticket)

    def note_save(self, size_bytes: int) -> None:
        self._meter.note_snapshot(size_bytes)
