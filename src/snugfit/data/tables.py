"""Opening a table in any format. Each library is imported only for its own files."""

import re
from pathlib import Path

from snugfit.data import files
from snugfit.data.delimited import open_delimited
from snugfit.data.findings import Findings
from snugfit.data.headers import Expected
from snugfit.data.json_records import JsonTable
from snugfit.data.records import MakeRoom
from snugfit.data.rows import Table
from snugfit.data.tasks import Hints
from snugfit.data.text_files import open_text

_ZIP, _COLUMNAR = b"PK\x03\x04", (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")


def open_table(
    path: Path, hints: Hints, expected: Expected, findings: Findings, make_room: MakeRoom
) -> Table:
    """By its content, since names are often wrong."""
    with files.open_file(path) as raw:
        magic = raw.read(8)
    if magic.startswith(_ZIP):
        from snugfit.data.workbooks import WorkbookTable

        return WorkbookTable(path, hints.sheet, expected, findings, make_room)
    if magic.startswith(_COLUMNAR):
        from snugfit.data.columnar import ColumnarTable

        return ColumnarTable(path, make_room)
    file, suffix = open_text(path, hints, findings), files.suffix_of(path)
    with file.reader() as reader:
        head = reader.read(1000)
    if suffix in files.JSON_SUFFIXES or (
        suffix not in files.DELIMITED_SUFFIXES and is_object(head)
    ):
        return JsonTable(file)
    return open_delimited(file, expected, findings)


def is_object(head: str) -> bool:
    """Whether a file that begins so is JSON, whatever its name."""
    return bool(re.match(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:', head))
