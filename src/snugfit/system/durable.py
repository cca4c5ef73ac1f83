"""Writing files that are whole after a power cut, or else absent."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Any

from snugfit.system.wear import ledger
from snugfit.units import MIB

PARTIAL_SUFFIX = ".partial"

# Bounds what waits in the page cache, which a small machine cannot spare.
_WRITE_BACK_BYTES, _SYNC_BYTES = 4 * MIB, 32 * MIB


class NewFile:
    """Written once, front to back, under another name. It has its own only after `commit`."""

    def __init__(self, path: Path) -> None:
        self.size_bytes = 0
        self._path = path
        self._partial = path.with_name(path.name + PARTIAL_SUFFIX)
        self._fd = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)

    def __enter__(self) -> "NewFile":
        return self

    def __exit__(self, *exception: object) -> None:
        with contextlib.suppress(OSError):
            os.close(self._fd)
        with contextlib.suppress(OSError):
            os.unlink(self._partial)
        ledger.charge(self._path.parent, self.size_bytes)

    def write(self, data: Any) -> int:
        rest, before = memoryview(data).cast("B"), self.size_bytes
        self.size_bytes += len(rest)
        while rest:
            rest = rest[os.write(self._fd, rest) :]
        if self.size_bytes // _SYNC_BYTES > before // _SYNC_BYTES:
            os.fsync(self._fd)
        if self.size_bytes // _WRITE_BACK_BYTES > before // _WRITE_BACK_BYTES:
            uncache(self._fd, 0, self.size_bytes // _WRITE_BACK_BYTES * _WRITE_BACK_BYTES)
        return self.size_bytes - before

    def flush(self) -> None:
        """Nothing is buffered here. `torch.save` wants the method."""

    def commit(self) -> None:
        os.fsync(self._fd)
        uncache(self._fd)
        os.rename(self._partial, self._path)
        sync(self._path.parent)


def sync(path: Path) -> None:
    """Makes a file's contents durable, or a folder's list of names."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:  # some shared folders and FUSE drives sync only files
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(fd)


def make_directory(path: Path) -> None:
    """Makes a folder and its parents. Whoever made them, their names are durable afterwards."""
    path.mkdir(parents=True, exist_ok=True)
    for parent in path.resolve().parents:
        with contextlib.suppress(OSError):  # such as a read-only root, or another user's folder
            sync(parent)


def uncache(fd: int, offset: int = 0, size_bytes: int = 0) -> None:
    """Drops a range from the page cache, and starts to write what is dirty. A size of 0 is all."""
    os.posix_fadvise(fd, offset, size_bytes, os.POSIX_FADV_DONTNEED)
