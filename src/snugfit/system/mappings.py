"""What kind of memory lies at an address of this process."""

import bisect
import contextlib
import enum
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path


class Backing(enum.Enum):
    ANONYMOUS = enum.auto()
    PRIVATE_FILE = enum.auto()
    OTHER = enum.auto()  # shared, read-only, a device's, or mixed: never to be remapped


class Mappings:
    """A snapshot of `/proc/self/maps`."""

    def __init__(self, is_heap: Callable[[int], bool]) -> None:
        """`is_heap` knows the inodes of the unnamed files that stand in for anonymous memory."""
        self._is_heap = is_heap
        self._lines = Path("/proc/self/maps").read_bytes().splitlines()

    def backing(self, address: int, size_bytes: int) -> Backing:
        found = set(map(self._backing, self._covering(address, size_bytes)))
        return found.pop() if len(found) == 1 else Backing.OTHER

    @contextlib.contextmanager
    def opened_file(self, address: int, size_bytes: int) -> Iterator[tuple[int, int] | None]:
        """A descriptor of the one file that is mapped here, and the offset of `address` in it.

        None if the path no longer leads to that file.
        """
        places = set()
        for line in self._covering(address, size_bytes):
            _, _, offset, _, inode, *path = line.split(maxsplit=5)
            places.add((b"".join(path), int(inode), int(offset, 16) + address - _bounds(line)[0]))
        with contextlib.ExitStack() as stack:
            found = None
            with contextlib.suppress(OSError, ValueError):
                [(name, number, offset_bytes)] = places
                if stat.S_ISREG(os.stat(name).st_mode):
                    fd = stack.enter_context(open(name, "rb", buffering=0)).fileno()
                    found = (fd, offset_bytes) if os.fstat(fd).st_ino == number else None
            yield found

    def _backing(self, line: bytes) -> Backing:
        _, mode, _, _, inode, *path = line.split(maxsplit=5)
        if mode != b"rw-p" or (path and path[0].startswith((b"/dev/", b"[stack"))):
            return Backing.OTHER
        is_heap = inode == b"0" or (line.endswith(b"(deleted)") and self._is_heap(int(inode)))
        return Backing.ANONYMOUS if is_heap else Backing.PRIVATE_FILE

    def _covering(self, address: int, size_bytes: int) -> list[bytes]:
        """The lines for this range, or none if it has a hole."""
        first = index = bisect.bisect_right(self._lines, address, key=lambda line: _bounds(line)[1])
        end = address + size_bytes
        while address < end:
            if index == len(self._lines) or _bounds(self._lines[index])[0] > address:
                return []
            address = _bounds(self._lines[index])[1]
            index += 1
        return self._lines[first:index]


def _bounds(line: bytes) -> tuple[int, int]:
    start, _, stop = line[: line.index(b" ")].partition(b"-")
    return int(start, 16), int(stop, 16)
