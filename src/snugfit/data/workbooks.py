"""A sheet of an Excel workbook, through openpyxl."""

import contextlib
import datetime
import itertools
import warnings
import weakref
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell.cell import ERROR_CODES
from openpyxl.utils.escape import unescape

from snugfit.data.files import open_file, require_modest, shown
from snugfit.data.findings import Findings, listing, quoted
from snugfit.data.headers import MAX_COLUMNS, SAMPLE_ROWS, Expected, Header, find_header
from snugfit.data.records import MakeRoom
from snugfit.data.rows import Rows
from snugfit.data.text_files import Span
from snugfit.errors import DataError, SnugfitError

_MAX_ROWS = 2**20  # Excel's own limit

# openpyxl holds all of a workbook's texts, in about so many times the bytes of their XML.
_HELD_SHARE = 4

# They are of styles and of features that hold no values.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.")


class WorkbookTable:
    unit, declared = "row", ()

    def __init__(
        self,
        path: Path,
        wanted: str | None,
        expected: Expected,
        findings: Findings,
        make_room: MakeRoom,
    ) -> None:
        """`wanted` is a sheet's name."""
        self.path = path
        with self._blame():
            self._book = self._load(make_room)
            headers = {
                sheet.title: header
                for sheet in self._book.worksheets
                if (sheet.title == wanted if wanted else sheet.sheet_state == "visible")
                and (header := find_header(self._sample(sheet), expected))
            }
        self._title = self._choose(headers, wanted, findings)
        self._header = headers[self._title]
        self._header.note(lambda row: f"{shown(path)}, row {row}", findings)
        self.names = self._header.names

    def rows(self) -> Rows:
        header, characters = self._header, 0
        with self._blame():
            for number, cells in enumerate(self._cells(self._book[self._title]), 1):
                if number < header.line or not cells or cells == _trimmed(header.cells):
                    continue
                characters += sum(map(len, cells))  # many cells can share one long text
                require_modest(self.path, self._size_bytes, characters)
                beyond = (f"unnamed_{at}" for at in range(len(self.names) + 1, len(cells) + 1))
                yield Span("", 0, number), dict(zip((*self.names, *beyond), cells, strict=False))

    def _load(self, make_room: MakeRoom) -> Any:
        with open_file(self.path) as file, zipfile.ZipFile(file) as archive:
            sizes = {part.filename: part.file_size for part in archive.infolist()}
            self._size_bytes = file.seek(0, 2)
        if not any(name.startswith("xl/") and name.endswith("workbook.xml") for name in sizes):
            raise DataError(
                f"{shown(self.path)} is a zip archive, or a document that is not .xlsx. Unpack it, "
                "or save it as .xlsx or CSV."
            )
        require_modest(self.path, self._size_bytes, sum(sizes.values()))
        with make_room(_HELD_SHARE * sizes.get("xl/sharedStrings.xml", 0)):
            # Given a name, openpyxl would go by its suffix.
            self._file = open_file(self.path)
            weakref.finalize(self, self._file.close)
            return openpyxl.load_workbook(
                self._file, read_only=True, data_only=True, keep_links=False
            )

    def _choose(self, headers: dict[str, Header], wanted: str | None, findings: Findings) -> str:
        if not headers:
            lack = f"has nothing in a sheet {quoted(wanted)}" if wanted else "is empty"
            names = listing(self._book.sheetnames, most=12)
            raise DataError(f"{shown(self.path)} {lack}. Its sheets are {names}.")
        likely = [title for title in headers if headers[title].score[0]] or [*headers]
        if len(likely) > 1:
            raise DataError(
                f"{shown(self.path)} has tables in the sheets {listing(likely, most=12)}. Choose "
                "with --sheet, or save each split as a file of its own."
            )
        if len(headers) > 1:
            findings.note(
                f"Of {shown(self.path)}, only the sheet {quoted(likely[0])} is read. --sheet names "
                "another."
            )
        return likely[0]

    def _sample(self, sheet: Any) -> list[list[str]]:
        """A row ends at its last value, which may be before the table's last column."""
        rows = list(itertools.islice(self._cells(sheet), SAMPLE_ROWS))
        width = max(map(len, rows), default=0)
        return [cells + [""] * (width - len(cells)) for cells in rows]

    def _cells(self, sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # programs often state them wrongly
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = [_text(value) for value in values[:MAX_COLUMNS]]
            if number > _MAX_ROWS or any(values[MAX_COLUMNS:]):
                raise DataError(
                    f"{shown(self.path)}, row {number} passes the limit of {_MAX_ROWS:,} rows and "
                    f"{MAX_COLUMNS:,} columns."
                )
            yield _trimmed(cells)

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except (SnugfitError, MemoryError):
            raise
        except Exception as error:  # its parsers raise nearly anything on a damaged file
            cause = quoted(str(error))
            raise DataError(f"{shown(self.path)} is cut short or damaged: {cause}.") from error


def _trimmed(cells: list[str] | None) -> list[str]:
    cells = list(cells or ())
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _text(value: Any) -> str:
    if isinstance(value, str):
        return "" if value in ERROR_CODES else str(unescape(value))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).lower()
