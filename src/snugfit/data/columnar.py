"""Parquet and Arrow files, through pyarrow, with what the `datasets` library stores in them."""

import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow
from pyarrow import ipc, parquet

from snugfit.data.files import open_file, require_modest, shown
from snugfit.data.findings import quoted
from snugfit.data.records import MakeRoom
from snugfit.data.rows import Rows, column_key
from snugfit.data.text_files import Span
from snugfit.errors import DataError
from snugfit.units import MIB

_BATCH_BYTES, _MAX_BATCH_ROWS = MIB, 256
_ROW_BYTES = 8  # that any row counts for, since a billion equal ones pack into nothing

# A page of Parquet is decoded whole, and may be all of a column in its group of rows.
_MAX_PAGES_BYTES = 64 * MIB


@dataclass(frozen=True)
class ColumnarTable:
    path: Path
    make_room: MakeRoom
    unit = "row"
    names: tuple[str, ...] = ()
    declared: set[str] = field(default_factory=set)  # once a row has been read

    def rows(self) -> Rows:
        number = unpacked_bytes = 0
        with open_file(self.path) as file, self._blame():
            size_bytes = file.seek(0, 2)
            schema, batches = self._open(file, size_bytes)
            keys, classes = [column_key(name) for name in schema.names], _class_names(schema)
            self.declared.update(classes)
            for batch in batches:
                unpacked_bytes += batch.nbytes + _ROW_BYTES * len(batch)
                require_modest(self.path, size_bytes, unpacked_bytes)
                count = _rows_at_a_time(len(batch), batch.nbytes)
                for start in range(0, len(batch), count):
                    columns = map(_values, batch.slice(start, count).columns)
                    for values in zip(*columns, strict=True):
                        fields = dict(zip(keys, map(_plain, values), strict=True))
                        fields |= {key: _named(fields[key], classes[key]) for key in classes}
                        yield Span("", 0, number := number + 1), fields

    def _open(self, file: BinaryIO, size_bytes: int) -> tuple[Any, Iterator[Any]]:
        file.seek(0)
        head = file.read(6)
        file.seek(0)
        pyarrow.set_memory_pool(pyarrow.system_memory_pool())  # its own keeps what is freed
        if head.startswith(b"PAR1"):
            table = parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
            return table.schema_arrow, self._batches(table, size_bytes)
        options = ipc.IpcReadOptions(use_threads=False)
        if head == b"ARROW1":
            whole = ipc.open_file(file, options=options)
            return whole.schema, map(whole.get_batch, range(whole.num_record_batches))
        stream = ipc.open_stream(file, options=options)
        return stream.schema, iter(stream)

    def _batches(self, table: Any, size_bytes: int) -> Iterator[Any]:
        groups = [table.metadata.row_group(at) for at in range(table.num_row_groups)]
        stated_bytes = sum(g.total_byte_size + _ROW_BYTES * g.num_rows for g in groups)
        require_modest(self.path, size_bytes, stated_bytes)
        for at, group in enumerate(groups):
            count = _rows_at_a_time(group.num_rows, group.total_byte_size)
            with self.make_room(2 * min(group.total_byte_size, _MAX_PAGES_BYTES)):
                batches = table.iter_batches(count, [at], use_threads=False)
            yield from batches

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            cause = quoted(str(error))
            raise DataError(f"{shown(self.path)} is cut short or damaged: {cause}.") from error


def _rows_at_a_time(rows: int, size_bytes: int) -> int:
    return min(max(rows * _BATCH_BYTES // max(size_bytes, 1), 1), _MAX_BATCH_ROWS)


def _values(column: Any) -> list[Any]:
    """Python has no nanoseconds, and some programs store texts as bytes."""
    kind, types = column.type, pyarrow.types
    if types.is_temporal(kind) or types.is_binary(kind) or types.is_large_binary(kind):
        with contextlib.suppress(pyarrow.ArrowException):
            column = column.cast(pyarrow.large_string())
    return list(column.to_pylist())


def _plain(value: Any) -> Any:
    """An object has every field that any other in its column has, and null for those it lacks."""
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _class_names(schema: Any) -> dict[str, list[str]]:
    """By column. Such a column holds places among them, and -1 for no label."""
    found = {}
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):  # it has none
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for name in features.keys() & schema.names:
            feature = features[name]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel":
                found[column_key(name)] = list(feature["names"])
    return found


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if isinstance(value, int) and -1 <= value < len(names):
        return None if value == -1 else names[value]
    return value
