"""What a recipe needs from the machine that it runs on."""

import contextlib
import math
import threading
from collections.abc import Iterator

import torch

from snugfit.data.records import Resources
from snugfit.memory.cuda.device import is_sharing_memory
from snugfit.ranks import Ranks
from snugfit.runtime import Runtime
from snugfit.units import MIB
from snugfit.weights import kernels
from snugfit.weights.precision import Precision

# The watchdog absorbs this much.
_SMALL_BYTES = 8 * MIB


class Host:
    """An entered `Runtime`, a device, and any peers. With no runtime, it is plain PyTorch."""

    def __init__(
        self, runtime: Runtime | None = None, device: str = "cpu", ranks: Ranks | None = None
    ) -> None:
        self.device, self.ranks = torch.device(device), ranks or Ranks()
        self.is_dry = bool(runtime and runtime._tuning.dry_run)  # its numbers mean nothing
        self._runtime = runtime
        self._manager = runtime._manager if runtime else None
        self.throttle = self._manager.throttle if self._manager else None
        self._room = threading.RLock()  # whoever holds it has the free memory to itself

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        with self._room, self._runtime.step() if self._runtime else contextlib.nullcontext():
            yield

    @contextlib.contextmanager
    def make_room(self, size_bytes: int) -> Iterator[None]:
        """For memory that the allocator does not see. It waits for the end of a running step."""
        if size_bytes <= _SMALL_BYTES or not self._manager:
            yield
            return
        with self._room:
            self._manager.make_room(size_bytes, "Decoding the data")
            yield

    @property
    def resources(self) -> Resources:
        """For reading data."""
        folder = self._manager.budget.swap_directory if self._manager else None
        return Resources(self.make_room, folder)

    def precision(self, wanted: Precision | None) -> Precision | None:
        """For frozen weights. A GPU multiplies in float32."""
        return wanted and (
            kernels.choose(wanted) if self.device.type == "cpu" else Precision.FLOAT32
        )

    @property
    def budget_bytes(self) -> float:
        return self._manager.budget.total_bytes if self._manager else math.inf

    @property
    def is_one_memory(self) -> bool:
        """Whether the model's tensors count against `budget_bytes`."""
        return self.device.type == "cpu" or is_sharing_memory()

    @property
    def bytes_per_day(self) -> float:
        """The write limit."""
        return self._manager.meter.limit.bytes_per_day if self._manager else math.inf

    @property
    def swap_written_bytes(self) -> int:
        return self._runtime.stats().swap_written_bytes if self._runtime else 0

    @property
    def snapshot_written_bytes(self) -> int:
        return self._manager.meter.snapshot_bytes if self._manager else 0
