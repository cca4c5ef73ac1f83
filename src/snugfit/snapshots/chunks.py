"""Reads chunks from a store's files and its bases. Nothing is returned unchecked."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

import xxhash

from snugfit.snapshots import codec, files
from snugfit.snapshots.bases import BaseError, Bases
from snugfit.snapshots.casts import cast
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.files import Entry
from snugfit.snapshots.records import (
    Base,
    BaseChunk,
    Chunk,
    CodedChunk,
    DamagedError,
    Manifest,
    chain,
)
from snugfit.snapshots.stored import StoredFile, reading


def digest_of(data: Buffer) -> str:
    return xxhash.xxh3_128_hexdigest(data.data)


def checksum_of(stored: Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(stored.data)


class ChunkReader:
    """Files are opened ahead, so a writer may then rename or delete them. Any thread may read."""

    def __init__(self, directory: Path, entries: Mapping[int, Entry], bases: Bases) -> None:
        self._directory, self._entries, self._bases = directory, entries, bases
        self._files: dict[int | str, StoredFile] = {}  # by a save's serial, or a base's hash
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "ChunkReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def open(self, holder: int | Base) -> StoredFile:
        key = holder.sha256 if isinstance(holder, Base) else holder
        if key not in self._files:
            if isinstance(holder, Base):
                file = self._bases.open(holder)
            elif entry := self._entries.get(holder):
                with reading(entry.name):
                    file = StoredFile(self._directory / entry.name)
            else:
                raise DamagedError(f"the file of save {holder} is missing")
            self._files[key] = self._cleanup.enter_context(file)
        return self._files[key]

    def manifest(self, entry: Entry) -> Manifest:
        return files.manifest_in(self.open(entry.serial), entry)

    def repaired_files(self) -> list[StoredFile]:
        """Those in which reading has met damage that parity made up for."""
        return [file for file in self._files.values() if file.repaired]

    def can_build_on(self, chunk: Chunk) -> bool:
        """Whether all that it needs is in open files that have parity."""
        found = (self._files.get(_holder(link)) for link in chain(chunk))
        return all(file and file.has_parity for file in found)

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
        file = self._files[_holder(chunk)]
        with reading(file.path.name):
            file.read(chunk.offset, stored := buffer[: chunk.stored_bytes])
        return stored

    def _where(self, chunk: Chunk) -> str:
        return f"the chunk at byte {chunk.offset} of {self._files[_holder(chunk)].path.name}"


def _holder(chunk: Chunk) -> int | str:
    return chunk.base.sha256 if isinstance(chunk, BaseChunk) else chunk.serial
