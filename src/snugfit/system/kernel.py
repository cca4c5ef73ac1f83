"""Whether the kernel counts memory as the core needs. A sandbox such as gVisor may not."""

import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path

from snugfit.errors import SnugfitError

_RESIDENT, _MAPPED = 1, 2  # the columns of /proc/self/statm

# Another thread's memory may come or go during a trial.
_TRIES = 5


def require_kernel() -> None:
    if problem := problem_with_kernel():
        raise SnugfitError(
            f"snugfit cannot keep a memory budget here, since this kernel {problem}. That is so in "
            "sandboxes such as gVisor (Docker's runsc runtime). Use a real Linux kernel, or a "
            "virtual machine."
        )


@functools.cache
def problem_with_kernel() -> str | None:
    """As a clause."""
    trials: dict[str, Callable[[], bool]] = {
        "does not report peak memory": lambda: b"VmHWM:" in Path("/proc/self/status").read_bytes(),
        "does not count resident memory": functools.partial(_counts, mmap.MAP_PRIVATE, _RESIDENT),
        "does not count mapped pages apart": functools.partial(_counts, mmap.MAP_SHARED, _MAPPED),
    }
    try:
        failed = (name for name, trial in trials.items() if not any(trial() for _ in range(_TRIES)))
        return next(failed, None)
    except OSError as error:
        return f"fails a trial of its memory counts ({error})"


def _counts(flags: int, column: int) -> bool:
    """Whether a column rises with pages that are touched, and falls when they are dropped."""

    def count() -> int:
        return int(Path("/proc/self/statm").read_bytes().split()[column])

    pages = 8 * max(32, 2 * (os.cpu_count() or 1))  # the counts lag by a batch of pages
    with mmap.mmap(-1, pages * mmap.PAGESIZE, flags) as memory:
        before = count()
        memory[:: mmap.PAGESIZE] = b"\1" * pages
        touched = count()
        memory.madvise(mmap.MADV_DONTNEED)
        return min(touched - before, touched - count()) >= pages // 2
