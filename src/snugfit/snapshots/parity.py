"""Writes files with parity, from which any one damaged block can be rebuilt.

    content | MARK | parity | table of checksums | MARK

The first three parts are the stripe. Cut into rows as wide as the parity, its bytes XOR to zero in
every column. The table has a checksum for each block of the stripe, which tells the block to
rebuild. The parity lies between the content and the table, so no block holds some of both.
"""

import bisect
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from snugfit.snapshots import trailer
from snugfit.system.durable import NewFile
from snugfit.units import KIB, MIB, round_up

BLOCK_BYTES = 4 * KIB
CHECKSUM_BYTES = 4

# Tells a file with parity from one of format 1. It is there twice, since either may be damaged.
MARK = trailer.make(b"")

# Parity is at most this share of a file, unless that is less than a block.
_MIN_ROWS = 64
# The writer holds the parity in memory until the file ends.
_MAX_PARITY_BYTES = MIB
# The parity, and two copies of it as it is folded and written.
BUFFER_BYTES = 3 * _MAX_PARITY_BYTES


class Layout(NamedTuple):
    """Where a file's parts lie. It follows from the file's size, which no bad sector changes."""

    content_bytes: int

    @classmethod
    def of_file(cls, file_bytes: int) -> "Layout | None":
        """None if no file with parity has this size."""
        sizes = range(file_bytes)
        layout = cls(bisect.bisect_left(sizes, file_bytes, key=lambda size: cls(size).file_bytes))
        return layout if layout.file_bytes == file_bytes else None

    @property
    def parity_bytes(self) -> int:
        """A power of two, so that wider parity folds into it."""
        share_bytes = max(self.content_bytes // _MIN_ROWS, BLOCK_BYTES)
        return min(1 << share_bytes.bit_length() - 1, _MAX_PARITY_BYTES)

    @property
    def stripe_bytes(self) -> int:
        return self.content_bytes + len(MARK) + self.parity_bytes

    @property
    def blocks(self) -> int:
        return round_up(self.stripe_bytes, BLOCK_BYTES) // BLOCK_BYTES

    @property
    def table_bytes(self) -> int:
        """With a checksum of the table itself."""
        return (self.blocks + 1) * CHECKSUM_BYTES

    @property
    def file_bytes(self) -> int:
        return self.stripe_bytes + self.table_bytes + len(MARK)


def checksum(block: Any, number: int) -> bytes:
    """Seeded with the block's number, so that a block in the wrong place fails too."""
    return xxhash.xxh3_64_digest(block, number)[-CHECKSUM_BYTES:]


class NewParityFile:
    """A `NewFile` that gains its parity as it is committed."""

    def __init__(self, path: Path) -> None:
        self._file = NewFile(path)
        self._parity = np.zeros(_MAX_PARITY_BYTES, np.uint8)
        self._table = bytearray()
        self._open_block = b""  # the bytes since the last whole block

    def __enter__(self) -> "NewParityFile":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)

    @property
    def size_bytes(self) -> int:
        return self._file.size_bytes

    def write(self, data: Any) -> int:
        rest, column = np.frombuffer(data, np.uint8), self.size_bytes % _MAX_PARITY_BYTES
        while len(rest):
            row, rest = np.split(rest, [_MAX_PARITY_BYTES - column])
            self._parity[column : column + len(row)] ^= row
            column = 0
        return self._append(memoryview(data))

    def commit(self) -> None:
        width = Layout(self.size_bytes).parity_bytes
        self.write(MARK)
        used = self._parity[: round_up(self.size_bytes, width)]
        columns = np.bitwise_xor.reduce(used.reshape(-1, width))
        self._append(np.roll(columns, -self.size_bytes).data)
        if self._open_block:
            self._note_block(self._open_block)
        self._file.write(self._table + checksum(self._table, 0) + MARK)
        self._file.commit()

    def _append(self, data: memoryview) -> int:
        start = -len(self._open_block) % BLOCK_BYTES
        self._open_block += data[:start]
        if len(self._open_block) == BLOCK_BYTES:
            self._note_block(self._open_block)
            self._open_block = b""
        while start + BLOCK_BYTES <= len(data):
            self._note_block(data[start : (start := start + BLOCK_BYTES)])
        self._open_block += data[start:]
        return self._file.write(data)

    def _note_block(self, block: bytes | memoryview) -> None:
        self._table += checksum(block, len(self._table) // CHECKSUM_BYTES)
