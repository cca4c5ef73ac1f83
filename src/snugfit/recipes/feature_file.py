"""A file of the frozen part's outputs, with one record for each item.

A record is float32 values, then a checksum that is seeded with the key and the item's number. So a
record that is torn, damaged, or from other data or weights simply counts as missing.
"""

import contextlib
import os
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.errors import StorageError, storage_errors
from snugfit.system.durable import uncache
from snugfit.system.wear import ledger
from snugfit.units import MIB

CHECKSUM_BYTES = 8

# Bounds what waits in the page cache, which a small machine cannot spare.
_CACHED_BYTES = 8 * MIB


class FeatureFile:
    def __init__(self, path: Path, key: bytes, values: NDArray[np.int64]) -> None:
        """`values` is how many each item has."""
        self.written_bytes = 0
        self._path, self._key, self._cached_bytes = path, key, 0
        self._starts = np.concatenate([[0], np.cumsum(4 * values + CHECKSUM_BYTES)])
        with self._explaining():
            path.parent.mkdir(exist_ok=True)
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            os.ftruncate(self._fd, int(self._starts[-1]))
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._uncache()
        os.close(self._fd)

    def has(self, index: int) -> bool:
        return self._read(index) is not None

    def read(self, index: int) -> NDArray[np.float32]:
        if (values := self._read(index)) is None:
            raise StorageError(
                f"{self._path} has been damaged during training. Run the same command again, "
                "which mends it."
            )
        return values

    def write(self, index: int, data: bytes | bytearray) -> None:
        record, start = memoryview(bytes(data) + self._checksum(index, data)), self._starts[index]
        self.written_bytes += (size_bytes := len(record))
        with self._explaining():
            while record:
                record = record[os.pwrite(self._fd, record, start + size_bytes - len(record)) :]
            self._note(size_bytes)
        ledger.charge(self._path.parent, size_bytes)

    def _read(self, index: int) -> NDArray[np.float32] | None:
        start, stop = self._starts[index : index + 2]
        record = memoryview(bytearray(stop - start))
        with self._explaining():
            self._note(os.preadv(self._fd, [record], start))
        data, checksum = record[:-CHECKSUM_BYTES], record[-CHECKSUM_BYTES:]
        return np.frombuffer(data, np.float32) if checksum == self._checksum(index, data) else None

    def _checksum(self, index: int, data: bytes | bytearray | memoryview) -> bytes:
        return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(self._key, seed=index))

    def _note(self, size_bytes: int) -> None:
        self._cached_bytes += size_bytes
        if self._cached_bytes > _CACHED_BYTES:
            self._uncache()

    def _uncache(self) -> None:
        self._cached_bytes = 0
        os.fdatasync(self._fd)
        uncache(self._fd)

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        advice = "Free some space, or pass --no-cache."
        return storage_errors(f"The cache {self._path} cannot be used", advice)
