"""Other threads and NumPy write swapped tensors in place, through the swap file's mappings."""

import threading

from snugfit.memory.cpu.core import Core
from snugfit.system.wear import mapped_written_bytes
from snugfit.units import MIB

# Transfers that are under way look like writes through a mapping.
_IN_FLIGHT_BYTES = 8 * MIB


class MappedWrites:
    """The kernel counts them together with those to the program's own mapped files."""

    def __init__(self, core: Core) -> None:
        self.written_bytes = 0  # as of the last `count`
        self._core = core
        self._seen_bytes, self._swap_changed_at = mapped_written_bytes(), 0
        self._lock = threading.RLock()

    def count(self) -> int:
        """On any thread, once something has been swapped. Returns `written_bytes`."""
        with self._lock:
            before, self._swap_changed_at = self._swap_changed_at, self._core.swap_changed_at()
            growth_bytes = mapped_written_bytes() - self._seen_bytes
            is_ours = self._swap_changed_at != before
            if not (is_ours and 0 <= growth_bytes < _IN_FLIGHT_BYTES):
                self._seen_bytes += growth_bytes
                self.written_bytes += max(growth_bytes, 0) if is_ours else 0
            return self.written_bytes
