"""Where each example lies, in arrays. It is filled on one thread, and only read afterwards."""

import abc
import os
import pickle
from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.data.files import PackedPaths, open_file, shown
from snugfit.data.fingerprints import Hashes, hash_text
from snugfit.data.records import Passage, Picture, Target, Text, Written
from snugfit.data.spill import Spill
from snugfit.data.tasks import PixelRange
from snugfit.data.text_files import Span
from snugfit.errors import DataError

Positions = NDArray[np.uint32]  # in an index


class Index(abc.ABC):
    def __init__(self) -> None:
        # Each example's `TextHashes`. For an image, all three are the hash of its file.
        self.contents = self.fingerprints = self.prompts = array("Q")
        self.labels = array("I")  # as `Labels` has numbered them. Empty where there are none

    def __len__(self) -> int:
        return len(self.contents)

    def labels_at(self, positions: Positions) -> NDArray[np.uint32]:
        numbers: NDArray[np.uint32] = np.asarray(self.labels, np.uint32)[positions]
        return numbers

    @abc.abstractmethod
    def read(self, position: int, label: Target) -> Any: ...

    @abc.abstractmethod
    def place(self, position: int) -> str: ...


class Origin(NamedTuple):
    """How a file's examples are found again."""

    unit: str  # "line" or "row", or nothing for a file that is one example
    parse: Callable[[str], Written] | None  # None if they are copied to the spill


class SpanIndex(Index):
    """Examples that are spans of text files, or rows of other tables."""

    def __init__(self, root: Path, spill: Spill) -> None:
        super().__init__()
        self.fingerprints, self.prompts = array("Q"), array("I")
        self._spill = spill
        self._origins: dict[Origin, Origin] = {}  # so that a folder of texts shares one
        self._paths = PackedPaths(root)
        self._file_origins: list[Origin] = []
        self._file_sizes = array("Q")
        self._files = array("I")
        self._offsets = array("Q")
        self._sizes = array("I")
        self._lines = array("I")
        self._checksums = array("I")

    def begin_file(self, path: Path, origin: Origin) -> None:
        self._file_origins.append(self._origins.setdefault(origin, origin))
        self._paths.append(path)
        with open_file(path) as raw:
            self._file_sizes.append(os.fstat(raw.fileno()).st_size)

    def add(self, span: Span, record: Written) -> None:
        is_copied = not self._file_origins[-1].parse
        data = pickle.dumps(record) if is_copied else span.text.encode()
        self._files.append(len(self._file_origins) - 1)
        self._offsets.append(self._spill.append(data) if is_copied else span.offset_bytes)
        self._sizes.append(len(data))
        self._lines.append(span.line)
        self._checksums.append(xxhash.xxh32_intdigest(data))
        hashes = hash_text(record)
        self.contents.append(hashes.content)
        self.fingerprints.append(hashes.fingerprint)
        self.prompts.append(hashes.prompt >> 32)  # a collision only puts two rows on one side

    def read(self, position: int, label: Target) -> Written:
        number = self._files[position]
        if parse := self._file_origins[number].parse:
            record = parse(self._read_again(position).decode())
        else:
            record = pickle.loads(self._spill.read(self._offsets[position], self._sizes[position]))
        is_last = position + 1 == len(self) or self._files[position + 1] != number
        if isinstance(record, Passage) and is_last:
            return record._replace(is_whole=True)
        return record._replace(label=label) if isinstance(record, Text) else record

    def place(self, position: int) -> str:
        number = self._files[position]
        path, unit = shown(self._paths[number]), self._file_origins[number].unit
        return f"{path}, {unit} {self._lines[position]}" if unit else path

    def _read_again(self, position: int) -> bytes:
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
        return data


class PictureIndex(Index):
    """Examples that are whole image files, or images inside a table."""

    def __init__(self, root: Path, spill: Spill) -> None:
        super().__init__()
        self.deep = array("d")  # for each with more than 8 bits: its position, and its extremes
        self._paths, self._spill = PackedPaths(root), spill
        self._stamps = array("Q")  # or offsets in the spill
        self._sizes = array("I")  # in the spill

    def add(self, picture: Picture, extremes: PixelRange | None) -> None:
        path, _, data = picture
        stamp = self._spill.append(data) if data else _stamp(path)
        content = xxhash.xxh3_64_intdigest(data) if data else _hash_file(path)
        self.deep.extend((len(self), *extremes) if extremes else ())
        self._paths.append(path)
        self._stamps.append(stamp)
        self._sizes.append(len(data or b""))
        self.contents.append(content)

    def read(self, position: int, label: Target) -> Picture:
        path, stamp = self._paths[position], self._stamps[position]
        if size_bytes := self._sizes[position]:
            return Picture(path, label, self._spill.read(stamp, size_bytes))
        if _stamp(path) != stamp and _hash_file(path) != self.contents[position]:
            raise _changed(path)
        return Picture(path, label)

    def place(self, position: int) -> str:
        return shown(self._paths[position])


class Targets(NamedTuple):
    """For each distinct label of an index."""

    values: Sequence[Target]
    codes: NDArray[np.uint32]  # that stand for them in a digest


class Selection:
    """Some of an index's examples: the `Examples` that a data set hands out."""

    def __init__(self, index: Index, positions: Positions, targets: Targets | None) -> None:
        self._index, self._positions, self._targets = index, positions, targets

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: int) -> Any:
        position = int(self._positions[index])
        label = self._targets.values[self._index.labels[position]] if self._targets else None
        return self._index.read(position, label)

    def place(self, index: int) -> str:
        return self._index.place(int(self._positions[index]))

    def fingerprints(self) -> Hashes:
        return np.asarray(self._index.fingerprints, np.uint64)[self._positions]

    def digest(self) -> bytes:
        contents = np.asarray(self._index.contents, np.uint64)[self._positions]
        hashed = xxhash.xxh3_128(contents.astype("<u8", copy=False).data)
        if self._targets:
            codes = self._targets.codes[self._index.labels_at(self._positions)]
            hashed.update(codes.astype("<u4", copy=False).data)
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
