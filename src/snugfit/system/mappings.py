"""What kind of memory lies at an address of this process."""

import bisect
import enum
from pathlib import Path


class Backing(enum.Enum):
    ANONYMOUS = enum.auto()
    PRIVATE_FILE = enum.auto()
    OTHER = enum.auto()  # shared, read-only, a device's, or mixed: never to be remapped


class Mappings:
    """A snapshot of `/proc/self/maps`."""

    def __init__(self) -> None:
        self._lines = Path("/proc/self/maps").read_bytes().splitlines()

    def backing(self, address: int, size_bytes: int) -> Backing:
        found = set()
        index = bisect.bisect_right(self._lines, address, key=lambda line: _bounds(line)[1])
        end = address + size_bytes
        while address < end:
            if index == len(self._lines) or _bounds(self._lines[index])[0] > address:
                return Backing.OTHER
            found.add(_backing(self._lines[index]))
            address = _bounds(self._lines[index])[1]
            index += 1
        return found.pop() if len(found) == 1 else Backing.OTHER


def _bounds(line: bytes) -> tuple[int, int]:
    start, _, stop = line[: line.index(b" ")].partition(b"-")
    return int(start, 16), int(stop, 16)


def _backing(line: bytes) -> Backing:
    _, mode, _, _, inode, *path = line.split(maxsplit=5)
    if mode != b"rw-p" or (path and path[0].startswith((b"/dev/", b"[stack"))):
        return Backing.OTHER
    return Backing.ANONYMOUS if inode == b"0" else Backing.PRIVATE_FILE
