"""A model's file, from which parts are mapped or read."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from snugfit.errors import DataError, StorageError, storage_errors
from snugfit.sources import set_source
from snugfit.units import MIB, round_up

_SENT_BYTES = 2 * MIB  # at a time

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_LIBC.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t


class File:
    def __init__(self, path: Path) -> None:
        self.path, self._fd = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self.size_bytes = os.fstat(self._fd).st_size

    def map(self, offset: int, size_bytes: int) -> torch.Tensor:
        """Its storage is a private mapping of whole pages, which a budget can evict for free.

        The kernel refuses one mapping that is larger than the machine's memory, and Python's
        `mmap` would keep a descriptor for each part.
        """
        start, length = _pages(offset, size_bytes)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if (address := _LIBC.mmap(None, length, access, mmap.MAP_PRIVATE, self._fd, start)) == -1:
            raise StorageError(f"{self.path} cannot be mapped: {os.strerror(ctypes.get_errno())}.")
        pages = (ctypes.c_char * length).from_address(address)
        weakref.finalize(pages, _LIBC.munmap, address, length).atexit = False
        return torch.frombuffer(pages, dtype=torch.uint8)[offset - start :][:size_bytes]

    def read(self, offsets: Sequence[int], size_bytes: int) -> torch.Tensor:
        """So many bytes from each offset."""
        data = bytearray(len(offsets) * size_bytes)
        self.read_into(memoryview(data), offsets)
        return torch.frombuffer(data or bytearray(1), dtype=torch.uint8)[: len(data)]

    def read_into(self, data: memoryview, offsets: Sequence[int]) -> None:
        """An equal part from each offset. They pass through the page cache, and do not stay."""
        size_bytes = len(data) // max(len(offsets), 1)
        ranges = {_pages(offset, size_bytes) for offset in offsets} if data else ()
        with storage_errors(f"{self.path} cannot be read"):
            for start, length in ranges:  # so that the drive has them all to work on
                os.posix_fadvise(self._fd, start, length, os.POSIX_FADV_WILLNEED)
            for index, offset in enumerate(offsets):
                into = data[index * size_bytes :][:size_bytes]
                if os.preadv(self._fd, [into], offset) != size_bytes:
                    raise DataError(f"{self.path} has been cut short while it was in use.")
            for start, length in ranges:
                os.posix_fadvise(self._fd, start, length, os.POSIX_FADV_DONTNEED)


class Extent(NamedTuple):
    file: File
    offset: int
    size_bytes: int

    def part(self, start: int, stop: int) -> "Extent":
        return Extent(self.file, self.offset + start, min(stop, self.size_bytes) - start)

    def map(self) -> torch.Tensor:
        return self.file.map(self.offset, self.size_bytes)

    def read(self) -> torch.Tensor:
        return self.file.read([self.offset], self.size_bytes)

    def send_to(self, device: torch.device) -> torch.Tensor:
        """A GPU's budget can evict the result with no write, and read it from here again."""

        def read_into(data: memoryview, start: int) -> None:
            self.file.read_into(data, [self.offset + start])

        tensor = torch.empty(self.size_bytes, dtype=torch.uint8, device=device)
        for start in range(0, self.size_bytes, _SENT_BYTES):
            tensor[start : start + _SENT_BYTES] = self.part(start, start + _SENT_BYTES).read()
        set_source(tensor.untyped_storage(), read_into)
        return tensor


def _pages(offset: int, size_bytes: int) -> tuple[int, int]:
    start = offset - offset % mmap.PAGESIZE
    return start, round_up(offset + size_bytes - start, mmap.PAGESIZE)
