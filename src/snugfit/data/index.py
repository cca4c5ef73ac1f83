"""Where each example lies, in arrays. It is filled on one thread, and only read afterwards."""

import abc
import os
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.data.files import PackedPaths, open_file, shown
from snugfit.data.fingerprints import Hashes, hash_text
from snugfit.data.records import Passage, Picture, Text, Written
from snugfit.data.text_files import Span, TextFile
from snugfit.errors import DataError

Positions = NDArray[np.uint32]  # in an index


class Index(abc.ABC):
    def __init__(self) -> None:
        # Each example's `TextHashes`. For an image, all three are the hash of its file.
        self.contents = self.fingerprints = self.prompts = array("Q")
        self.labels = array("I")  # empty where there are none

    def __len__(self) -> int:
        return len(self.contents)

    @abc.abstractmethod
    def read(self, position: int, label: int | None) -> Any: ...

    @abc.abstractmethod
    def place(self, position: int) -> str: ...


class _Format(NamedTuple):
    encoding: str
    parse: Callable[[str], Written]


class SpanIndex(Index):
    """Examples that are spans of text files."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self.fingerprints, self.prompts = array("Q"), array("I")
        self._formats: dict[_Format, _Format] = {}  # so that a folder of texts shares one
        self._paths = PackedPaths(root)
        self._file_formats: list[_Format] = []
        self._file_sizes = array("Q")
        self._files = array("I")
        self._offsets = array("Q")
        self._sizes = array("I")
        self._lines = array("I")
        self._checksums = array("I")

    def begin_file(self, file: TextFile, parse: Callable[[str], Written]) -> None:
        format_ = _Format(file.encoding, parse)
        self._file_formats.append(self._formats.setdefault(format_, format_))
        self._paths.append(file.path)
        with open_file(file.path) as raw:
            self._file_sizes.append(os.fstat(raw.fileno()).st_size)

    def add(self, span: Span, record: Written) -> None:
        data = span.text.encode(self._file_formats[-1].encoding)
        self._files.append(len(self._file_formats) - 1)
        self._offsets.append(span.offset_bytes)
        self._sizes.append(len(data))
        self._lines.append(span.line)
        self._checksums.append(xxhash.xxh32_intdigest(data))
        hashes = hash_text(record)
        self.contents.append(hashes.content)
        self.fingerprints.append(hashes.fingerprint)
        self.prompts.append(hashes.prompt >> 32)  # a collision only puts two rows on one side

    def read(self, position: int, label: int | None) -> Written:
        number = self._files[position]
        path = self._paths[number]
        # Opened each time: a folder may hold more texts than a process may keep open.
        with open_file(path) as file:
            try:
                size_bytes = os.fstat(file.fileno()).st_size
                data = os.pread(file.fileno(), self._sizes[position], self._offsets[position])
            except OSError as error:
                raise DataError(f"{shown(path)} cannot be read: {error.strerror}.") from error
        is_same = xxhash.xxh32_intdigest(data) == self._checksums[position]
        if not is_same or size_bytes != self._file_sizes[number]:
            raise _changed(path)
        encoding, parse = self._file_formats[number]
        record = parse(data.decode(encoding))
        is_last = position + 1 == len(self) or self._files[position + 1] != number
        if isinstance(record, Passage) and is_last:
            return record._replace(is_whole=True)
        return Text(record.text, label) if isinstance(record, Text) else record

    def place(self, position: int) -> str:
        return f"{shown(self._paths[self._files[position]])}, line {self._lines[position]}"


class PictureIndex(Index):
    """Examples that are whole image files."""

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._paths = PackedPaths(root)
        self._stamps = array("Q")

    def add(self, path: Path) -> None:
        stamp, content = _stamp(path), _hash_file(path)
        self._paths.append(path)
        self._stamps.append(stamp)
        self.contents.append(content)

    def read(self, position: int, label: int | None) -> Picture:
        path = self._paths[position]
        if _stamp(path) != self._stamps[position] and _hash_file(path) != self.contents[position]:
            raise _changed(path)
        return Picture(path, label)

    def place(self, position: int) -> str:
        return shown(self._paths[position])


class Selection:
    """Some of an index's examples: the `Examples` that a data set hands out."""

    def __init__(
        self, index: Index, positions: Positions, labels: NDArray[np.uint32] | None
    ) -> None:
        """`labels` has one for each example of the index, numbered by the data set's classes."""
        self._index, self._positions, self._labels = index, positions, labels

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Any:
        position = int(self._positions[index])
        label = None if self._labels is None else int(self._labels[position])
        return self._index.read(position, label)

    def place(self, index: int) -> str:
        return self._index.place(int(self._positions[index]))

    def fingerprints(self) -> Hashes:
        return np.asarray(self._index.fingerprints, np.uint64)[self._positions]

    def digest(self) -> bytes:
        contents = np.asarray(self._index.contents, np.uint64)[self._positions]
        hashed = xxhash.xxh3_128(contents.astype("<u8", copy=False).data)
        if self._labels is not None:
            hashed.update(self._labels[self._positions].astype("<u4", copy=False).data)
        return hashed.digest()


def _stamp(path: Path) -> int:
    try:
        status = os.stat(path)
    except OSError as error:
        raise DataError(f"{shown(path)} can no longer be read: {error.strerror}.") from error
    return hash((status.st_size, status.st_ctime_ns, status.st_ino)) % (1 << 64)


def _hash_file(path: Path) -> int:
    hashed = xxhash.xxh3_64()
    with open_file(path) as file:
        try:
            while chunk := file.read(1 << 18):
                hashed.update(chunk)
        except OSError as error:
            raise DataError(f"{shown(path)} cannot be read: {error.strerror}.") from error
    return hashed.intdigest()


def _changed(path: Path) -> DataError:
    return DataError(
        f"{shown(path)} has changed since the run began. Put it back as it was to resume, or "
        "start a new run."
    )
