"""The folder that swap goes to, and the drive under it."""

import contextlib
import ctypes
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import StorageError, storage_errors
from snugfit.system.durable import uncache
from snugfit.system.mounts import memory_under
from snugfit.system.wear import ledger
from snugfit.units import FRAME_BYTES, MIB

_TRANSFER_THREADS = 2  # as in the core


@dataclass(frozen=True)
class DriveSpeed:
    write_bytes_per_second: float
    read_bytes_per_second: float
    direct_io: bool


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "snugfit")


def choose_swap_directory(requested: str | os.PathLike[str] | None) -> Path:
    """The requested folder, or else the first usable one of the defaults. It is made if need be."""
    if requested is not None:
        return _prepare(Path(requested).expanduser().absolute())
    problems = []
    for candidate in (cache_directory(), Path("/var/tmp"), Path()):
        try:
            return _prepare(candidate.absolute())
        except StorageError as error:
            problems.append(str(error))
    raise StorageError("No default swap folder is usable.\n" + "\n".join(problems))


def measure_speed(directory: Path, max_bytes: int = 32 * MIB) -> DriveSpeed:
    """Writes up to `max_bytes` of noise four times and reads it back, in about a second each.

    It does as swapping does, since each difference can cost a drive most of its speed: whole frames
    in huge pages, from two threads, to blocks that the file has already, and with no flush.
    """
    import fcntl  # not on every system, and `--help` must work on all

    frame, threads = _noisy_frame(), ThreadPoolExecutor(_TRANSFER_THREADS)

    def bytes_per_second(transfer: Callable[[int, list[memoryview], int], int]) -> float:
        started = time.perf_counter()
        moved_bytes = sum(threads.map(lambda at: transfer(fd, [frame], at), offsets))
        if not direct_io:
            os.fdatasync(fd)
            uncache(fd)
        return moved_bytes / (time.perf_counter() - started)

    problem = f"The swap folder {directory} failed a test"
    with storage_errors(problem), threads, tempfile.TemporaryFile(dir=directory) as file:
        fd = file.fileno()
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        direct_io = bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
        written_bytes, started = 0, time.perf_counter()
        while written_bytes < max_bytes and time.perf_counter() < started + 1:
            written_bytes += os.pwrite(fd, frame, written_bytes)
        os.fdatasync(fd)
        offsets = range(0, written_bytes, FRAME_BYTES)
        # The first pass can wait behind the drive's work on the new blocks.
        write_speed = max(bytes_per_second(os.pwritev) for _ in range(3))
        ledger.charge(directory, 4 * written_bytes)
        return DriveSpeed(write_speed, bytes_per_second(os.preadv), direct_io)


def _noisy_frame() -> memoryview:
    memory = mmap.mmap(-1, 2 * FRAME_BYTES, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % FRAME_BYTES
    frame = memoryview(memory)[start : start + FRAME_BYTES]
    frame[:] = os.urandom(FRAME_BYTES)
    return frame


def _prepare(directory: Path) -> Path:
    kind = memory_under(directory)
    try:
        if not kind:
            directory.mkdir(parents=True, exist_ok=True)
            kind = "a file system" if _keeps_writes_in_memory(directory) else None
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise StorageError(
            f"The swap folder {directory} cannot be written: {reason}. Choose another."
        ) from error
    if kind:
        raise StorageError(
            f"The swap folder {directory} is on {kind}, which lives in memory, so swapping there "
            "frees nothing. Choose a folder on a drive."
        )
    return directory


def _keeps_writes_in_memory(directory: Path) -> bool:
    """Whether a page that has been written out, and then dropped from the cache, is still there."""
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        try:
            file.write(os.urandom(mmap.PAGESIZE))
            with mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as view:
                for _ in range(3):  # the kernel may have the page in hand for a moment
                    os.fdatasync(file.fileno())
                    uncache(file.fileno())
                    if not _is_resident(view):
                        return False
        except (OSError, ValueError):  # a full drive is no obstacle to a job that never swaps
            return False
    return True


def _is_resident(view: mmap.mmap) -> bool:
    address, flags = ctypes.addressof(ctypes.c_char.from_buffer(view)), ctypes.c_ubyte()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(flags))
    return bool(flags.value & 1)
