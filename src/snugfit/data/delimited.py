"""CSV and TSV: finding the delimiter and the header, then reading the rows."""

import csv
import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.data.files import is_image, shown
from snugfit.data.findings import Findings
from snugfit.data.rows import Fields, column_key
from snugfit.data.text_files import CHUNK_CHARACTERS, MAX_RECORD_CHARACTERS, Span, TextFile
from snugfit.errors import DataError

_DELIMITERS = "\t,;|"
_ONE_COLUMN = "\x1f"  # a delimiter that texts do not hold
_MAX_COLUMNS = 2000
_HEADER_ROWS = 30  # how far down the header may be
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 18
_QUOTING = 'Put a text with delimiters, line breaks or quotes in "quotes", and double its own.'

# The limit is the process's, so it is only ever raised.
csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))


@dataclass(frozen=True)
class DelimitedTable:
    file: TextFile
    delimiter: str
    names: tuple[str, ...]
    first_line: int  # of the header, or of the first row where there is none
    header: list[str] | None  # as it is written
    has_quoting: bool = True

    def rows(self) -> Iterator[tuple[Span, Fields]]:
        for span, cells in self.records():
            if self.header and (span.line == self.first_line or self._is_header(cells)):
                continue
            if len(cells) > len(self.names) and _filled(cells[len(self.names) :]):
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


def open_delimited(file: TextFile, known: Collection[str], findings: Findings) -> DelimitedTable:
    """`known` are column names that tell the header from a title above it."""
    lines, characters = [], 0
    for span in itertools.islice(file.lines(), _SAMPLE_ROWS):
        lines.append(span.text)
        if (characters := characters + len(span.text)) > _SAMPLE_CHARACTERS and len(lines) > 2:
            break
    guesses = [guess for mark in _DELIMITERS if (guess := _guess(lines, mark, known))]
    if not guesses:
        raise DataError(f"{shown(file.path)} is empty.")
    best = max(guesses, key=lambda guess: guess.score)
    if any(_filled(_cells(line, best.delimiter)) for line in lines[: best.line - 1]):
        findings.note(f"The table begins at {file.place(best.line)}. What is above is not read.")
    if best.header and not best.score[0]:
        findings.note(f"{file.place(best.line)} is taken for the names of the columns.")
    delimiter = best.delimiter if len(best.names) > 1 else _ONE_COLUMN
    table = DelimitedTable(file, delimiter, best.names, best.line, best.header)
    if delimiter in ("\t", _ONE_COLUMN) and _has_literal_quotes(table):
        return dataclasses.replace(table, has_quoting=False)
    return table


class _Guess(NamedTuple):
    score: tuple[int, bool, float]  # known names, several columns, share of rows of that width
    delimiter: str
    line: int
    names: tuple[str, ...]
    header: list[str] | None


def _guess(lines: list[str], delimiter: str, known: Collection[str]) -> _Guess | None:
    # Line by line, so that a stray quote in a title cannot swallow the header.
    split = ((number, _cells(line, delimiter)) for number, line in enumerate(lines, 1))
    rows = [(number, cells) for number, cells in split if 0 < _filled(cells) <= _MAX_COLUMNS]
    if not rows:
        return None
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda each: (each > 1 and widths[each] * 3 > len(rows), widths[each]))

    def is_data(cells: list[str]) -> bool:
        """A label recurs down its column, and a name does not."""
        others = [other for _, other in rows if other != cells]
        return any(is_image(cell.strip()) for cell in cells) or any(
            cell.strip() and other[column : column + 1] == [cell]
            for column, cell in enumerate(cells)
            for other in others
        )

    def known_names(cells: list[str]) -> int:
        count = len({column_key(cell) for cell in cells if len(cell) < 200} & set(known))
        return 0 if count == 1 and len(cells) > 1 and is_data(cells) else count

    line, cells = max(
        rows[:_HEADER_ROWS],
        key=lambda row: (
            known_names(row[1]),
            len(row[1]) == width and _filled(row[1]) >= min(width, 2),
        ),
    )
    matches = known_names(cells)
    score = (matches, len(cells) > 1, widths[len(cells)] / len(rows))
    if matches or (len(cells) > 1 and not is_data(cells)):
        return _Guess(score, delimiter, line, _names(cells), cells)
    return _Guess(score, delimiter, line, tuple(map(str, range(1, len(cells) + 1))), None)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _names(header: list[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = column_key(cell[:200]) or f"unnamed_{number}"
        names[f"{name}.{number}" if name in names else name] = None
    return tuple(names)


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
