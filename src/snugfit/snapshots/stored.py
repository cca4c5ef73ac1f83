"""Reads a store's files. In one with parity, each block is checked, and rebuilt if it is bad."""

import contextlib
import errno
import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from snugfit.errors import SnapshotError
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.parity import (
    BLOCK_BYTES,
    CHECKSUM_BYTES,
    MARK,
    Layout,
    NewParityFile,
    checksum,
)
from snugfit.snapshots.records import DamagedError
from snugfit.system.durable import uncache
from snugfit.units import MIB

# Going back to an older snapshot for one of these would throw good work away.
_NO_FAULT_OF_THE_FILE = {errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM}

# The page cache is dropped this far behind a read. Other threads are still reading nearer to it.
_CACHED_BYTES = 8 * MIB


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the file in whatever goes wrong with it."""
    try:
        yield
    except DamagedError as error:
        raise DamagedError(f"{name}: {error}") from None
    except OSError as error:
        if error.errno in _NO_FAULT_OF_THE_FILE:
            raise SnapshotError(f"{name} cannot be read: {error.strerror}.") from error
        raise DamagedError(f"{name}: {error.strerror}") from error


class StoredFile:
    """An open file, which a writer may meanwhile rename or delete. Any thread may read it.

    A file of format 1 has no parity, and nor has a base outside the store. All of it is content.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.repaired: set[int] = set()  # offsets of the damage that reading has got around
        self._fd = os.open(path, os.O_RDONLY)
        try:
            self.status = os.fstat(self._fd)
            self._layout = self._find_layout()
        except BaseException:
            os.close(self._fd)
            raise
        self.has_parity = self._layout is not None
        self.content_bytes = self._layout.content_bytes if self._layout else self.status.st_size

    def __enter__(self) -> "StoredFile":
        return self

    def __exit__(self, *exception: object) -> None:
        uncache(self._fd)
        os.close(self._fd)

    def read(self, offset: int, into: Buffer) -> None:
        """Fills the buffer with content. Raises `DamagedError` for what parity cannot repair."""
        if offset + len(into) > self.content_bytes:
            raise DamagedError("it is cut off")
        self._read(offset, into)

    def read_bytes(self, offset: int, size_bytes: int) -> bytes:
        self.read(offset, data := np.empty(size_bytes, np.uint8))
        return data.tobytes()

    def pieces(self) -> Iterator[memoryview]:
        """All of the content. Each piece is overwritten by the next."""
        return self._pieces(self.content_bytes)

    def check(self) -> None:
        """Reads the parity and the table too, so that `repaired` tells of any damage."""
        if layout := self._layout:
            if not self._is_table_whole:
                self.repaired.add(layout.stripe_bytes)
            # The parity's last block holds the start of the table, and may have gone with it.
            size_bytes = layout.stripe_bytes if self._is_table_whole else layout.content_bytes
            for _ in self._pieces(size_bytes):
                pass
            if self._try_read(end := layout.file_bytes - len(MARK), len(MARK)) != MARK:
                self.repaired.add(end)

    def copy_to(self, path: Path) -> int:
        """Writes the content with new parity, and returns the file's size. It may be this one."""
        with NewParityFile(path) as copy:
            for piece in self.pieces():
                copy.write(piece)
            copy.commit()
        return copy.size_bytes

    def _find_layout(self) -> Layout | None:
        if not (layout := Layout.of_file(self.status.st_size)):
            return None
        places = layout.file_bytes - len(MARK), layout.content_bytes
        return layout if any(self._try_read(at, len(MARK)) == MARK for at in places) else None

    def _pieces(self, size_bytes: int) -> Iterator[memoryview]:
        buffer = np.empty(min(size_bytes, MIB), np.uint8)
        for offset in range(0, size_bytes, MIB):
            self._read(offset, piece := buffer[: size_bytes - offset])
            yield piece.data

    def _read(self, offset: int, into: Buffer) -> None:
        if not (self._layout and self._read_checked(self._layout, offset, into.data)):
            # Without a table, the checksums of chunks and manifests still find any damage.
            self._read_exactly(offset, into.data)
        passed = (offset + len(into)) // _CACHED_BYTES
        if passed > max(offset // _CACHED_BYTES, 1):
            uncache(self._fd, 0, (passed - 1) * _CACHED_BYTES)

    def _read_checked(self, layout: Layout, offset: int, into: memoryview) -> bool:
        """False if the damage is in the table."""
        end = offset + len(into)
        numbers = range(offset // BLOCK_BYTES, -(-end // BLOCK_BYTES))
        table_offset = layout.stripe_bytes + numbers.start * CHECKSUM_BYTES
        if (table := self._try_read(table_offset, len(numbers) * CHECKSUM_BYTES)) is None:
            self.repaired.add(layout.stripe_bytes)
            return False
        is_read = False  # and if it stays so, each block is tried by itself
        with contextlib.suppress(OSError):
            self._read_exactly(offset, into)
            is_read = True
        for index, number in enumerate(numbers):
            start = number * BLOCK_BYTES - offset
            expected = table[index * CHECKSUM_BYTES : (index + 1) * CHECKSUM_BYTES]
            part = into[max(start, 0) : start + BLOCK_BYTES]
            if is_read and len(part) == BLOCK_BYTES and checksum(part, number) == expected:
                continue
            block = self._block(layout, number)
            if block is None or checksum(block, number) != expected:
                if not self._is_table_whole:
                    self.repaired.add(layout.stripe_bytes)
                    return False
                block = self._rebuild(layout, number, block, expected)
                self.repaired.add(number * BLOCK_BYTES)
            part[:] = block[max(-start, 0) :][: len(part)]
        return True

    @functools.cached_property
    def _is_table_whole(self) -> bool:
        assert self._layout
        table = self._try_read(self._layout.stripe_bytes, self._layout.table_bytes)
        return table is not None and table.endswith(checksum(table[:-CHECKSUM_BYTES], 0))

    def _rebuild(
        self, layout: Layout, number: int, damaged: bytes | None, expected: bytes
    ) -> bytes:
        """From the other blocks of its column."""
        columns, total = layout.parity_bytes // BLOCK_BYTES, np.zeros(BLOCK_BYTES, np.uint8)
        for other in range(number % columns, layout.blocks, columns):
            if other != number and (block := self._block(layout, other)):
                total[: len(block)] ^= np.frombuffer(block, np.uint8)
        rebuilt = total[: layout.stripe_bytes - number * BLOCK_BYTES].tobytes()
        for candidate in _candidates(rebuilt, damaged if columns == 1 else None):
            if checksum(candidate, number) == expected:
                return candidate
        raise DamagedError(
            f"its block at byte {number * BLOCK_BYTES} is damaged, with more than parity can repair"
        )

    def _block(self, layout: Layout, number: int) -> bytes | None:
        offset = number * BLOCK_BYTES
        return self._try_read(offset, min(BLOCK_BYTES, layout.stripe_bytes - offset))

    def _try_read(self, offset: int, size_bytes: int) -> bytes | None:
        """None if the drive cannot give these bytes."""
        try:
            self._read_exactly(offset, memoryview(data := bytearray(size_bytes)))
        except OSError as error:
            if error.errno in _NO_FAULT_OF_THE_FILE:
                raise
            return None
        return bytes(data)

    def _read_exactly(self, offset: int, into: memoryview) -> None:
        done = 0
        while done < len(into):
            try:
                count = os.preadv(self._fd, [into[done:]], offset + done)
            except OSError as error:
                if not (count := self._read_past_cache(offset + done, into[done:])):
                    raise error
            if not count:
                raise DamagedError("it is cut off")
            done += count

    def _read_past_cache(self, offset: int, into: memoryview) -> int:
        """Reads within one block. The cache fails a whole page or folio for one bad sector."""
        skipped = offset % BLOCK_BYTES
        try:
            fd = os.open(f"/proc/self/fd/{self._fd}", os.O_RDONLY | os.O_DIRECT)
        except OSError:
            return 0
        try:
            aligned = mmap.mmap(-1, BLOCK_BYTES)
            data = aligned[skipped : os.preadv(fd, [aligned], offset - skipped)][: len(into)]
        except OSError:
            return 0
        finally:
            os.close(fd)
        into[: len(data)] = data
        return len(data)


def _candidates(rebuilt: bytes, damaged: bytes | None) -> Iterator[bytes]:
    """What a block may have been.

    Damage that straddles two blocks of one column spoils the end of one and the start of the next.
    Parity is then right for the spoilt part of each, and the block itself for the rest.
    """
    yield rebuilt
    if damaged:
        for cut in range(1, len(damaged)):
            yield damaged[:cut] + rebuilt[cut:]
            yield rebuilt[:cut] + damaged[cut:]
