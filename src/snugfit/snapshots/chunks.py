"""Reads chunks from a store's files and its bases. Nothing is returned unchecked."""

import os
from pathlib import Path

import xxhash

from snugfit.snapshots import codec
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.casts import cast
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.files import Entry, reading
from snugfit.snapshots.records import Base, BaseChunk, Chunk, CodedChunk, DamagedError, chain
from snugfit.system.durable import uncache
from snugfit.units import MIB

# The page cache is dropped this far behind a read. Other threads are still reading nearer to it.
_CACHED_BYTES = 8 * MIB


def digest_of(data: Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def checksum_of(stored: Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(stored.data)


class ChunkReader:
    """Files are opened ahead, so a writer may then rename or delete them. Any thread may read."""

    def __init__(self, directory: Path, entries: list[Entry], bases: Bases) -> None:
        self._directory, self._bases = directory, bases
        self._names = {entry.serial: entry.name for entry in entries}
        self._fds: dict[int | str, int] = {}  # by a save's serial, or a base's hash

    def __enter__(self) -> "ChunkReader":
        return self

    def __exit__(self, *exception: object) -> None:
        while self._fds:
            fd = self._fds.popitem()[1]
            uncache(fd)
            os.close(fd)

    def open(self, holder: int | Base) -> None:
        key = holder.sha256 if isinstance(holder, Base) else holder
        if key in self._fds:
            return
        if isinstance(holder, Base):
            with reading(holder.path):
                self._fds[key] = os.open(self._bases.locate(holder), os.O_RDONLY)
        elif holder in self._names:
            with reading(self._names[holder]):
                self._fds[key] = os.open(self._directory / self._names[holder], os.O_RDONLY)
        else:
            raise DamagedError(f"the file of save {holder} is missing")

    def can_read(self, chunk: Chunk) -> bool:
        return all(_holder(link) in self._fds for link in chain(chunk))

    def check(self, chunk: Chunk, scratch: Buffer) -> None:
        """That its own stored bytes are whole. A base was checked as a whole when it was opened."""
        if isinstance(chunk, CodedChunk):
            self._stored(chunk, scratch)

    def decode(self, chunk: Chunk, buffer: Buffer, scratch: Buffer) -> Buffer:
        """Returns the start of `buffer`, filled."""
        data = buffer[: chunk.size_bytes]
        for link in reversed(list(chain(chunk))):
            if isinstance(link, BaseChunk):
                self._borrow(link, data, scratch)
            elif not codec.decode(
                self._stored(link, scratch), data, over_reference=link.reference is not None
            ):
                raise DamagedError(f"{self._where(link)} cannot be decoded")
        if chunk.digest and digest_of(data) != chunk.digest:
            raise DamagedError(f"{self._where(chunk)} does not give the bytes that were saved")
        return data

    def _borrow(self, chunk: BaseChunk, data: Buffer, scratch: Buffer) -> None:
        try:
            stored = self._read(chunk, scratch if chunk.cast else data)
        except DamagedError as error:
            raise BaseError(f"The base cannot be read: {error}.") from error
        if chunk.cast:
            data[:] = cast(stored, *chunk.cast)

    def _stored(self, chunk: CodedChunk, scratch: Buffer) -> Buffer:
        stored = self._read(chunk, scratch)
        if checksum_of(stored) != chunk.checksum:
            raise DamagedError(f"{self._where(chunk)} fails its checksum")
        return stored

    def _read(self, chunk: Chunk, buffer: Buffer) -> Buffer:
        fd, stored, done = self._fds[_holder(chunk)], buffer[: chunk.stored_bytes], 0
        while done < len(stored):
            try:
                count = os.preadv(fd, [stored[done:].data], chunk.offset + done)
            except OSError as error:
                raise DamagedError(f"{self._where(chunk)}: {error.strerror}") from error
            if not count:
                raise DamagedError(f"{self._where(chunk)} is cut off")
            done += count
        passed = (chunk.offset + done) // _CACHED_BYTES
        if passed > max(chunk.offset // _CACHED_BYTES, 1):
            uncache(fd, 0, (passed - 1) * _CACHED_BYTES)
        return stored

    def _where(self, chunk: Chunk) -> str:
        name = chunk.base.path if isinstance(chunk, BaseChunk) else self._names[chunk.serial]
        return f"the chunk at byte {chunk.offset} of {name}"


def _holder(chunk: Chunk) -> int | str:
    return chunk.base.sha256 if isinstance(chunk, BaseChunk) else chunk.serial
