"""The drive, for what has left the GPU and finds no room on the host."""

import contextlib
import errno
import mmap
import os
import tempfile
import time
from collections.abc import Callable

import torch

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.memory.cuda.extents import Extents
from snugfit.sources import Source
from snugfit.units import MIB, round_up

BUFFER_BYTES = 4 * MIB
ALIGNMENT_BYTES = 4096  # which direct I/O needs


class SpillFile:
    """An unnamed file, reached through `buffer`. One thread at a time transfers."""

    def __init__(self, budget: Budget) -> None:
        self.extents = Extents()
        self.extents.give(range(2**62))
        self.written_bytes = self.read_bytes = 0
        self.seconds = 0.0
        self._budget = budget
        self._memory = mmap.mmap(-1, BUFFER_BYTES)  # shared, which the core never moves
        self.buffer = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._fd: int | None = None
        self._is_direct = False

    def write(self, extent: range) -> None:
        self.written_bytes += self._transfer(os.pwritev, extent)

    def read(self, extent: range, source: Source | None) -> None:
        """From the source instead, if there is one."""
        if not source:
            self.read_bytes += self._transfer(os.preadv, extent)
            return
        started = time.perf_counter()
        source(memoryview(self._memory)[: len(extent)], extent.start)
        self.seconds += time.perf_counter() - started

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def _transfer(self, call: Callable[[int, list[memoryview], int], int], extent: range) -> int:
        view, done = memoryview(self._memory)[: round_up(len(extent), ALIGNMENT_BYTES)], 0
        started = time.perf_counter()
        try:
            fd = self._open()
            while done < len(view):
                if not (count := call(fd, [view[done:]], extent.start + done)):
                    raise OSError(errno.EIO, "the file is too short")
                done += count
            if not self._is_direct:  # nothing may stay in the cache
                os.fdatasync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            raise self._budget.explain(
                CoreOutOfMemory(error.errno or errno.EIO, 0), "A move"
            ) from None
        self.seconds += time.perf_counter() - started
        return done

    def _open(self) -> int:
        if self._fd is None:
            import fcntl  # not on every system, and those must get as far as a clear error

            with tempfile.TemporaryFile(dir=self._budget.swap_directory) as file:
                self._fd = os.dup(file.fileno())
            with contextlib.suppress(OSError):
                fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT)
                self._is_direct = True
        return self._fd
