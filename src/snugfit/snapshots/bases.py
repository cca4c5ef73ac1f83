"""Pretrained safetensors files that serve as the first reference, pinned by their hashes."""

import hashlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from snugfit.errors import SnapshotError
from snugfit.snapshots import tree
from snugfit.snapshots.casts import cast
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.records import CASTABLE_BYTES, Array, Base, BaseChunk
from snugfit.system.durable import uncache
from snugfit.units import MIB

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

COPY_NAME = re.compile(r"[0-9a-f]{64}\.base")

_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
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


def copy_name(base: Base) -> str:
    """Of a base's copy in a self-contained store."""
    return f"{base.sha256}.base"


class Bases:
    """The files that the user named, and those that a store's snapshots name."""

    def __init__(self, directory: Path, given: PathLike | Iterable[PathLike] | None) -> None:
        self._directory = directory
        named = [given] if isinstance(given, str | os.PathLike) else given or []
        paths = [Path(path).expanduser().absolute() for path in named]
        # A self-contained store has its own copies, so the originals may have gone.
        if not all(map(os.path.exists, paths)) and any(directory.glob("*.base")):
            paths = [path for path in paths if os.path.exists(path)]
        self.paths = [file for path in paths for file in _files(path)]
        self._hashes: dict[tuple[int, ...], str] = {}  # by what `stat` says of a file
        self.pinned: list[Base] = []
        self._by_shape: dict[tuple[int, ...], list[BaseTensor]] = defaultdict(list)
        for path in self.paths:
            try:
                self.pinned.append(Base(str(path), path.stat().st_size, self._sha256(path)))
                for shape, tensor in _read_tensors(self.pinned[-1]):
                    self._by_shape[shape].append(tensor)
            except OSError as error:
                raise BaseError(f"The base {path} cannot be read: {error.strerror}.") from error
            except (AttributeError, *tree.MALFORMED) as error:
                raise BaseError(f"The base {path} is not a whole safetensors file.") from error

    def locate(self, base: Base) -> Path:
        """A file with the base's very bytes."""
        copy, original = self._directory / copy_name(base), Path(base.path)
        for path in (copy, *self.paths, original):
            try:
                if path.stat().st_size == base.size_bytes and self._sha256(path) == base.sha256:
                    return path
            except (OSError, ValueError):
                continue
        found = next((path for path in (copy, original) if os.path.exists(path)), None)
        problem = f"{found} has changed or is unreadable" if found else f"{original} is missing"
        raise BaseError(
            f"The base {problem}. The snapshots in {self._directory} need the file with SHA-256 "
            f"{base.sha256}. Put it back, or name its new place as the base."
        )

    def damaged_copies(self) -> list[Path]:
        """The store's own copies that do not match their names. `locate` would pass over them."""
        damaged = []
        for path in sorted(self._directory.glob("*.base")):
            try:
                if COPY_NAME.fullmatch(path.name) and self._sha256(path) != path.stem:
                    damaged.append(path)
            except OSError:
                damaged += [path] if path.exists() else []
        return damaged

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

    def _sha256(self, path: Path) -> str:
        status = path.stat()
        key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if key not in self._hashes:
            hashed = hashlib.sha256()
            for block in read_blocks(path):
                hashed.update(block)
            self._hashes[key] = hashed.hexdigest()
        return self._hashes[key]


def read_blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        yield from iter(lambda: file.read(MIB), b"")
        uncache(file.fileno())


def _files(path: Path) -> list[Path]:
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise BaseError(f"The base folder {path} holds no .safetensors file.")
    return files


def _sampled(shape: tuple[int, ...]) -> tuple[int, int]:
    """The first item of a sample, and how many. The start of an embedding is often padding."""
    count = min(math.prod(shape), _SAMPLE_ITEMS)
    return (math.prod(shape) - count) // 2, count


def _read_tensors(base: Base) -> Iterator[tuple[tuple[int, ...], BaseTensor]]:
    types = {name: (dtype, size) for dtype, (name, size) in SAFETENSORS_TYPES.items()}
    with open(base.path, "rb", buffering=0) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(_MOST_HEADER_BYTES, base.size_bytes):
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
