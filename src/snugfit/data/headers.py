"""Which row of cells names a table's columns, if any does."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from snugfit.data.files import is_image
from snugfit.data.findings import Findings
from snugfit.data.rows import column_key

MAX_COLUMNS = 2000
SAMPLE_ROWS = 200

_HEADER_ROWS = 30  # how far down the header may be


class Expected(NamedTuple):
    known: Collection[str]  # names that tell the header from a title above it
    earlier: tuple[str, ...] = ()  # the columns of the data's first table


class Header(NamedTuple):
    score: tuple[int, bool, float]  # known names, several columns, share of rows of that width
    line: int  # its own, or the first row's where there is none
    names: tuple[str, ...]
    cells: list[str] | None  # as it is written
    is_first: bool  # nothing is above it

    def note(self, place: Callable[[int], str], findings: Findings) -> None:
        if not self.is_first:
            findings.note(f"The table begins at {place(self.line)}. What is above is not read.")
        if self.cells and not self.score[0]:
            findings.note(f"{place(self.line)} is taken for the names of the columns.")


def find_header(sample: Iterable[list[str]], expected: Expected) -> Header | None:
    """`sample` has the first lines' cells. None if all are empty."""
    numbered = enumerate(sample, 1)
    rows = [(number, cells) for number, cells in numbered if 0 < filled(cells) <= MAX_COLUMNS]
    if not rows:
        return None
    widths = Counter(len(cells) for _, cells in rows)
    width = max(widths, key=lambda each: (each > 1 and widths[each] * 3 > len(rows), widths[each]))
    earlier = expected.earlier
    lacks_header = bool(earlier) and earlier == _numbers(len(earlier))
    known = {*expected.known, *(() if lacks_header else earlier)}

    def is_data(cells: list[str]) -> bool:
        """A label recurs down its column, and a name does not. Nor is a name a fraction."""
        others = [other for _, other in rows if other != cells]
        return any(is_image(cell.strip()) or _is_fraction(cell) for cell in cells) or any(
            cell.strip() and other[column : column + 1] == [cell]
            for column, cell in enumerate(cells)
            for other in others
        )

    def is_inside(cells: list[str]) -> bool:
        """Whether whole rows are above it, and not just a title."""
        above = itertools.takewhile(lambda other: other is not cells, (row[1] for row in rows))
        return sum(len(other) == width and filled(other) >= filled(cells) for other in above) > 2

    def known_names(cells: list[str]) -> int:
        count = len({column_key(cell) for cell in cells if len(cell) < 200} & known)
        is_doubtful = count == 1 and len(cells) > 1
        return 0 if is_doubtful and (is_data(cells) or is_inside(cells)) else count

    line, cells = max(
        rows[:_HEADER_ROWS],
        key=lambda row: (
            known_names(row[1]),
            len(row[1]) == width and filled(row[1]) >= min(width, 2),
        ),
    )
    matches, is_alike = known_names(cells), len(cells) == len(earlier)
    score = (matches, len(cells) > 1, widths[len(cells)] / len(rows))
    if matches or (len(cells) > 1 and not (lacks_header and is_alike) and not is_data(cells)):
        return Header(score, line, _names(cells), cells, line == rows[0][0])
    return Header(score, line, _numbers(len(cells)), None, line == rows[0][0])


def filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_fraction(cell: str) -> bool:
    whole, _, part = cell.strip().lstrip("-").partition(".")
    return whole.isdigit() and part.isdigit()


def _numbers(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(1, count + 1)))


def _names(header: list[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = column_key(cell) or f"unnamed_{number}"
        names[f"{name}.{number}" if name in names else name] = None
    return tuple(names)
