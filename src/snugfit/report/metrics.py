"""`metrics.csv`: appending to it, cutting it back for a resumed run, and reading it."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from snugfit.errors import StorageError
from snugfit.report.files import put_aside, writing
from snugfit.report.records import Row
from snugfit.system.durable import make_directory, sync
from snugfit.units import KIB

COLUMNS = tuple(field.name for field in dataclasses.fields(Row))
Cells = list[float | None]  # one for each column, and None where it is empty

_HEADER = ",".join(COLUMNS).encode()
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_LONGEST_LINE_BYTES = 1 * KIB

# Flash rewrites a whole page for each small write. But people watch the file, so not too seldom.
_BUFFER_BYTES, _BUFFER_SECONDS = 32 * KIB, 60


class Metrics:
    """Rows come in the order of their steps. Those after `keep_through_step` are dropped."""

    def __init__(self, path: Path, keep_through_step: int) -> None:
        self._path = path
        self._buffer = bytearray()
        self._written_at = time.monotonic()
        with writing(self._path):
            make_directory(path.parent)
            kept_bytes = _keep(path, keep_through_step)
            self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        try:
            with writing(self._path):
                self._file.truncate(kept_bytes)
                sync(path.parent)
            if not kept_bytes:
                self._buffer += _HEADER + b"\n"
            self.flush()
        except StorageError:
            self._file.close()
            raise

    def __enter__(self) -> "Metrics":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            self.close()
        except StorageError:
            if kind is None:  # or else it would hide the first error
                raise

    def append(self, row: Row) -> None:
        if self._file.closed:
            raise ValueError(f"{self._path} has been closed.")
        self._buffer += ",".join(_cell(row, column) for column in COLUMNS).encode() + b"\n"
        is_due = time.monotonic() - self._written_at >= _BUFFER_SECONDS
        if is_due or len(self._buffer) >= _BUFFER_BYTES:
            self._write()

    def flush(self) -> None:
        """The rows so far survive a power cut, and the report sees them."""
        if not self._file.closed:
            self._write()
            with writing(self._path):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        with writing(self._path), contextlib.closing(self._file):
            self.flush()

    def _write(self) -> None:
        """What a full drive did not take stays in the buffer, so a later try tears no line."""
        self._written_at = time.monotonic()
        with writing(self._path):
            while self._buffer:
                del self._buffer[: os.write(self._file.fileno(), bytes(self._buffer))]


def read_rows(path: Path) -> Iterator[Cells]:
    """Skips damaged lines. Raises `OSError`, or `ValueError` for a file with other columns."""
    with path.open("rb") as file:
        if not _has_header(file):
            raise ValueError("its columns are not snugfit's")
        yield from _rows(file)


def _cell(row: Row, column: str) -> str:
    value = getattr(row, column)
    if value is None:
        return ""
    if column == "step" or column.endswith("_bytes"):
        return str(int(value))
    return f"{value:.3f}" if column == "seconds" else f"{value:.7g}"


def _keep(path: Path, through_step: int) -> int:
    """The length to cut the file to. One with other columns, or of another run, is put aside."""
    if not path.exists() or not path.stat().st_size:
        return 0
    with path.open("rb") as file:
        if not _has_header(file):
            put_aside(path, path.with_name(path.name + ".old"))
            return 0
        if not through_step:
            if next(_rows(file), None):
                put_aside(path, path.with_name(path.name + ".previous"))
            return 0
        kept_bytes = file.tell()
        for step, *_ in _rows(file):
            if step is not None and step > through_step:
                break
            kept_bytes = file.tell()
    return kept_bytes


def _has_header(file: BinaryIO) -> bool:
    line = file.readline(_LONGEST_LINE_BYTES).removeprefix(_BYTE_ORDER_MARK)
    return line in (_HEADER + b"\n", _HEADER + b"\r\n")


def _rows(file: BinaryIO) -> Iterator[Cells]:
    """Reads a bounded length at a time, since a power cut can leave any number of zeros."""
    while line := file.readline(_LONGEST_LINE_BYTES):
        cells = line.rstrip().split(b",")
        if line.endswith(b"\n") and len(cells) == len(COLUMNS) and cells[0].isdigit():
            try:
                row = [float(cell) if cell else None for cell in cells]
            except ValueError:
                continue
            yield row
