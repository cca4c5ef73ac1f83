"""Pretrained safetensors files that serve as the first reference, pinned by their hashes.

A store builds on its own copy of a base. The original is the user's to overwrite or delete, and a
hard link would not outlast a write in place.
"""

import contextlib
import hashlib
import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snugfit.errors import SnapshotError, warn
from snugfit.snapshots import files, tree
from snugfit.snapshots.casts import cast
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.parity import NewParityFile
from snugfit.snapshots.records import CASTABLE_BYTES, Array, Base, BaseChunk, DamagedError
from snugfit.snapshots.stored import StoredFile, reading

PathLike = str | os.PathLike[str]

# safetensors' name for each type, and its bytes.
SAFETENSORS_TYPES = {
    **{f"float{bits}": (f"F{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "bfloat16": ("BF16", 2),
    "bool": ("BOOL", 1),
    "complex64": ("C64", 8),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
}

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_SAMPLE_ITEMS = 64


class BaseError(SnapshotError):
    """A base is missing or has changed. No older snapshot is a remedy for that."""


class BaseTensor(NamedTuple):
    base: Base
    dtype: str
    offset: int
    sample: Buffer  # a few items from its middle

    def chunk(self, array: Array, start: int) -> BaseChunk:
        """What corresponds to a chunk of `array`. Its digest is not known until it is read."""
        offset = self.offset + start // array.item_bytes * SAFETENSORS_TYPES[self.dtype][1]
        types = None if self.dtype == array.dtype else (self.dtype, array.dtype)
        return BaseChunk("", array.span_bytes(start), self.base, offset, types)


class Bases:
    """The files that the user named, and those that a store's snapshots name."""

    def __init__(self, directory: Path, given: PathLike | Iterable[PathLike] | None) -> None:
        self._directory = directory
        self._hashes: dict[tuple[int, ...], str] = {}  # by what `stat` says of a file
        self._by_shape: dict[tuple[int, ...], list[BaseTensor]] = defaultdict(list)
        self.named: list[Base] = []
        for path in [given] if isinstance(given, str | os.PathLike) else given or []:
            try:
                for file in _files(Path(path).expanduser().absolute()):
                    self._name(file)
            except BaseError as error:
                # A run must be able to resume, whatever has become of the original.
                if not files.list_entries(directory):
                    raise
                if not files.list_copies(directory):
                    warn(f"{error} New snapshots do without it.")

    def open(self, base: Base) -> StoredFile:
        """A file with the base's very bytes: the store's copy, or else one outside."""
        copy, original = self._directory / files.copy_name(base.sha256), Path(base.path)
        named = [Path(other.path) for other in self.named if other.sha256 == base.sha256]
        for path in (copy, *named, original):
            unusable = contextlib.suppress(OSError, ValueError, DamagedError)
            with unusable, contextlib.ExitStack() as closing:
                file = closing.enter_context(StoredFile(path))
                if file.content_bytes == base.size_bytes and self.sha256(file) == base.sha256:
                    closing.pop_all()
                    return file
        found = next((path for path in (copy, original) if os.path.exists(path)), None)
        problem = f"{found} has changed or is unreadable" if found else f"{original} is missing"
        raise BaseError(
            f"The base {problem}. The snapshots in {self._directory} need the file with SHA-256 "
            f"{base.sha256}. Put it back, or name its new place as the base."
        )

    def take_in(self, base: Base) -> int:
        """Gives the store a copy with parity, unless it has one. Returns the bytes written."""
        path, hashed = self._directory / files.copy_name(base.sha256), hashlib.sha256()
        with self.open(base) as source:
            if source.path == path and source.has_parity:
                return 0
            with NewParityFile(path) as copy:
                for piece in _pieces_of(source):
                    hashed.update(piece)
                    copy.write(piece)
                if hashed.hexdigest() != base.sha256:
                    raise BaseError(f"The base {source.path} changed while it was being copied.")
                copy.commit()
        self._hashes[_stamp(path.stat())] = base.sha256
        return copy.size_bytes

    def useful_for(self, arrays: Iterable[Array]) -> list[Base]:
        """The named files that have a tensor in the shape of one of these."""
        shapes = {array.shape for array in arrays}
        useful = {tensor.base for shape in shapes for tensor in self._by_shape.get(shape, ())}
        return [base for base in self.named if base in useful]

    def give_up(self, base: Base) -> None:
        """No later save is coded against it."""
        self.named = [other for other in self.named if other != base]
        for tensors in self._by_shape.values():
            tensors[:] = [tensor for tensor in tensors if tensor.base != base]

    def match(self, array: Array, read: Callable[[int, Buffer], None]) -> BaseTensor | None:
        """The tensor of this shape with the nearest values. Wrappers change the names."""
        candidates = self._by_shape.get(array.shape)
        if not candidates or array.rounded or list(array.order) != sorted(array.order):
            return None
        first, count = _sampled(array.shape)
        sample = np.empty(count * array.item_bytes, np.uint8)
        read(first * array.item_bytes, sample)
        if array.dtype not in CASTABLE_BYTES:
            same_type = [tensor for tensor in candidates if tensor.dtype == array.dtype]
            return min(same_type, key=lambda t: np.sum(t.sample != sample), default=None)

        candidates = [tensor for tensor in candidates if tensor.dtype in CASTABLE_BYTES]
        if not candidates:
            return None
        ours = cast(sample, array.dtype, "float32").view(np.float32)
        theirs = np.stack([cast(t.sample, t.dtype, "float32") for t in candidates]).view(np.float32)
        with np.errstate(all="ignore"):
            distances = np.nan_to_num(np.abs(theirs - ours).sum(axis=1), nan=np.inf)
            # Something unrelated, such as a moment, is not worth reading the base for.
            related = distances.min() <= np.abs(ours).sum() / 2
        return candidates[distances.argmin()] if related else None

    def sha256(self, file: StoredFile) -> str:
        if (key := _stamp(file.status)) not in self._hashes:
            hashed = hashlib.sha256()
            for piece in file.pieces():
                hashed.update(piece)
            self._hashes[key] = hashed.hexdigest()
        return self._hashes[key]

    def _name(self, path: Path) -> None:
        try:
            with StoredFile(path) as file:
                base = Base(str(path), file.content_bytes, self.sha256(file))
            tensors = list(_read_tensors(base))
        except OSError as error:
            raise BaseError(f"The base {path} cannot be read: {error.strerror}.") from error
        except (AttributeError, DamagedError, *tree.MALFORMED) as error:
            raise BaseError(f"The base {path} is not a whole safetensors file.") from error
        self.named.append(base)
        for shape, tensor in tensors:
            self._by_shape[shape].append(tensor)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _pieces_of(source: StoredFile) -> Iterator[memoryview]:
    """A failure to read the base is no failure of the store's drive."""
    try:
        with reading(str(source.path)):
            yield from source.pieces()
    except DamagedError as error:
        raise BaseError(f"The base cannot be read: {error}.") from error


def _files(path: Path) -> list[Path]:
    found = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not found:
        raise BaseError(f"The base folder {path} holds no .safetensors file.")
    return found


def _sampled(shape: tuple[int, ...]) -> tuple[int, int]:
    """The first item of a sample, and how many. The start of an embedding is often padding."""
    count = min(math.prod(shape), _SAMPLE_ITEMS)
    return (math.prod(shape) - count) // 2, count


def _read_tensors(base: Base) -> Iterator[tuple[tuple[int, ...], BaseTensor]]:
    types = {name: (dtype, size) for dtype, (name, size) in SAFETENSORS_TYPES.items()}
    with open(base.path, "rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, base.size_bytes):
            raise ValueError(header_bytes)
        for name, fields in json.loads(file.read(header_bytes)).items():
            if name == "__metadata__" or fields["dtype"] not in types:
                continue
            (dtype, item_bytes), shape = types[fields["dtype"]], tuple(fields["shape"])
            start, stop = (8 + header_bytes + offset for offset in fields["data_offsets"])
            if stop - start != math.prod(shape) * item_bytes or not 8 < start <= stop:
                raise ValueError(name)
            if stop > base.size_bytes:
                raise ValueError(name)
            first, count = _sampled(shape)
            data = os.pread(file.fileno(), count * item_bytes, start + first * item_bytes)
            if count:
                yield shape, BaseTensor(base, dtype, start, np.frombuffer(data, np.uint8))
