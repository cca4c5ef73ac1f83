"""CSV and TSV: finding the delimiter, then reading the rows."""

import csv
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from snugfit.data.files import shown
from snugfit.data.findings import Findings
from snugfit.data.headers import SAMPLE_ROWS, Expected, filled, find_header
from snugfit.data.rows import Fields, Rows, TextTable
from snugfit.data.text_files import CHUNK_CHARACTERS, MAX_RECORD_CHARACTERS, Span, TextFile
from snugfit.errors import DataError

_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a delimiter that texts do not hold
_SAMPLE_CHARACTERS = 1 << 18
_QUOTING = 'Put a text with delimiters, line breaks or quotes in "quotes", and double its own.'

# The limit is the process's, so it is only ever raised.
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclass(frozen=True)
class DelimitedTable(TextTable):
    delimiter: str
    names: tuple[str, ...]
    first_line: int  # of the header, or of the first row where there is none
    header: list[str] | None  # as it is written
    has_quoting: bool = True

    def rows(self) -> Rows:
        for span, cells in self.records():
            if self.header and (span.line == self.first_line or self._is_header(cells)):
                continue
            if len(cells) > len(self.names) and filled(cells[len(self.names) :]):
                raise DataError(
                    f"{self.file.place(span.line)} has {len(cells)} fields, but the table has "
                    f"{len(self.names)} columns. {_QUOTING}"
                )
            yield span, dict(zip(self.names, cells, strict=False))

    def parse(self, text: str) -> Fields:
        return dict(zip(self.names, next(self._reader([text])), strict=False))

    def records(self) -> Iterator[tuple[Span, list[str]]]:
        taken: list[Span] = []  # the lines of the record that the reader is in

        def feed() -> Iterator[str]:
            characters = 0
            for line in itertools.islice(self.file.lines(), self.first_line - 1, None):
                characters = len(line.text) + (characters if taken else 0)
                taken.append(line)
                if characters > MAX_RECORD_CHARACTERS:
                    raise DataError(
                        f"{self.file.place(taken[0].line)} opens a quote that is not closed within "
                        f"the limit of {MAX_RECORD_CHARACTERS:,} characters a row. {_QUOTING}"
                    )
                yield line.text

        try:
            for cells in self._reader(feed()):
                span = taken[0]
                if len(taken) > 1:
                    span = span._replace(text="".join(line.text for line in taken))
                taken.clear()
                if "".join(cells).strip().strip("\x1a\ufeff"):  # DOS ends a file with \x1a
                    yield span, cells
        except csv.Error as error:
            unclosed = len(taken) > 1 or "end of data" in str(error)
            cause = "opens a quote that is not closed" if unclosed else "has text after a quote"
            raise DataError(f"{self.file.place(taken[0].line)} {cause}. {_QUOTING}") from error

    def _reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )

    def _is_header(self, cells: list[str]) -> bool:
        """Files that were joined repeat it, each with its byte-order mark."""
        return [cells[0].lstrip("\ufeff").strip('"'), *cells[1:]] == self.header


def open_delimited(file: TextFile, expected: Expected, findings: Findings) -> DelimitedTable:
    lines, characters = [], 0
    for span in itertools.islice(file.lines(), SAMPLE_ROWS):
        lines.append(span.text)
        if (characters := characters + len(span.text)) > _SAMPLE_CHARACTERS and len(lines) > 2:
            break
    # Line by line, so that a stray quote in a title cannot swallow the header.
    guesses = {
        mark: header
        for mark in _DELIMITERS
        if (header := find_header((_cells(line, mark) for line in lines), expected))
    }
    if not guesses:
        raise DataError(f"{shown(file.path)} is empty.")
    delimiter, best = max(guesses.items(), key=lambda guess: guess[1].score)
    best.note(file.place, findings)
    delimiter = delimiter if len(best.names) > 1 else _ONE_COLUMN
    table = DelimitedTable(file, delimiter, best.names, best.line, best.cells)
    if delimiter in ("\t", _ONE_COLUMN) and _has_literal_quotes(table):
        return dataclasses.replace(table, has_quoting=False)
    return table


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _has_literal_quotes(table: DelimitedTable) -> bool:
    """Spreadsheets quote the fields of a TSV file, and most scripts write them as they are."""
    with table.file.reader() as reader:
        if not any('"' in chunk for chunk in iter(lambda: reader.read(CHUNK_CHARACTERS), "")):
            return False
    try:
        has_breaks = any(
            "\n" in cell or "\r" in cell for _, cells in table.records() for cell in cells
        )
        if not has_breaks or len(table.names) == 1:
            return False
    except DataError:
        pass
    literal = dataclasses.replace(table, has_quoting=False)
    return all(len(cells) == len(table.names) for _, cells in literal.records())
