"""Lets the runs that share a folder of checkpoints change it one at a time."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from snugfit.system.forks import at_fork

# By thread and folder. A signal handler that saves must not wait for the save that it interrupted.
_held: dict[tuple[int, int, int], int] = {}


@contextlib.contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Waits for any other run's block. The lock is on the folder itself, so it adds no file."""
    import fcntl  # not on every system, and those must get as far as a clear error

    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    status = os.fstat(fd)
    if (key := (threading.get_ident(), status.st_dev, status.st_ino)) in _held:
        os.close(fd)
        yield
        return
    _held[key] = fd
    try:
        # NFS locks no folder. The store's own lock still keeps its snapshots safe there.
        with contextlib.suppress(OSError):
            fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        if _held.pop(key, None) is not None:
            os.close(fd)


def _leave_locks_to_parent() -> None:
    while _held:
        os.close(_held.popitem()[1])


at_fork(after_in_child=_leave_locks_to_parent)
