"""The section on which classes are taken for which."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from snugfit.report.markup import (
    Html,
    counted,
    escape,
    isolated,
    legend,
    percent,
    remark,
    section,
    shorten,
    table,
    tag,
)

# The matrix shows counts up to the first size, and names up to the second. Past the third, a cell
# stands for several classes.
_MAX_COUNTED, _MAX_NAMED, _MAX_CELLS = 12, 100, 125
_MAX_PAIRS, _MAX_LISTED = 10, 1000
_MAX_HINTS = 2000  # cells with a tooltip, which takes ten times the bytes of the cell
_CELL_PIXELS, _NAME_PIXELS, _NAME_CHARACTERS = 11, 200, 28
_SHADES = 5


class _Tally:
    def __init__(self, classes: Sequence[str], counts: Mapping[tuple[int, int], int]) -> None:
        self._classes, self.counts = classes, counts
        self.examples: Counter[int] = Counter()
        self.predictions: Counter[int] = Counter()
        for true, predicted, count in self.cells():
            self.examples[true] += count
            self.predictions[predicted] += count
        self.size = max(len(classes), max([0, *self.examples, *self.predictions]) + 1)

    def cells(self) -> Iterator[tuple[int, int, int]]:
        for (true, predicted), count in self.counts.items():
            if count > 0 and true >= 0 and predicted >= 0:
                yield true, predicted, count

    def name(self, index: int, most: int = 120) -> str:
        is_known = index < len(self._classes)
        return shorten(str(self._classes[index]), most) if is_known else f"class {index}"

    def right(self, index: int) -> int:
        return self.counts.get((index, index), 0)

    def recall(self, index: int) -> float:
        return self.right(index) / self.examples[index]


def confusion_section(
    classes: Sequence[str], counts: Mapping[tuple[int, int], int], split: str
) -> Html:
    tally = _Tally(classes, counts)
    if not (total := tally.examples.total()):
        return Html()
    right = sum(map(tally.right, tally.examples))
    summary = (
        f"{right:,} of {counted(total, f'{split} example')} are right: {percent(right / total)}."
    )
    ranked = heapq.nsmallest(_MAX_LISTED, tally.examples, key=lambda i: (tally.recall(i), i))
    everyone = Html()
    if len(ranked) > _MAX_PAIRS:
        title = f"The {len(ranked):,} weakest classes"
        title = f"All {len(ranked):,} classes" if len(ranked) == len(tally.examples) else title
        everyone = tag("details", tag("summary", title), _classes(tally, ranked))
    return section(
        "Confusion between classes",
        tag("p", summary),
        tag("div", _pairs(tally), _classes(tally, ranked[:_MAX_PAIRS]), class_="columns uneven"),
        everyone,
        _matrix(tally),
    )


def _pairs(tally: _Tally) -> Html:
    mistakes = (cell for cell in tally.cells() if cell[0] != cell[1])
    worst = heapq.nsmallest(_MAX_PAIRS, mistakes, key=lambda cell: (-cell[2], cell))
    rows = [
        (_name(tally, true), _name(tally, predicted), f"{count:,} of {tally.examples[true]:,}")
        for true, predicted, count in worst
    ]
    heads = "True class", "Taken for", "Examples"
    return table("Most confused", heads, rows, words=2) if rows else Html()


def _classes(tally: _Tally, indexes: Sequence[int]) -> Html:
    def row(index: int) -> tuple[object, ...]:
        predictions = tally.predictions[index]
        precision = percent(tally.right(index) / predictions) if predictions else "n/a"
        examples = f"{tally.examples[index]:,}"
        return _name(tally, index), examples, percent(tally.recall(index)), precision

    heads = "Class", "Examples", "Recall", "Precision"
    return table("Weakest first", heads, map(row, indexes))


def _name(tally: _Tally, index: int) -> Html:
    return tag("bdi", Html(escape(tally.name(index)).replace("_", "_<wbr>")))  # where it may wrap


def _matrix(tally: _Tally) -> Html:
    group = math.ceil(tally.size / _MAX_CELLS)
    reading = "A row is a true class and a column a prediction, in the same order."
    if group > 1:
        reading += (
            f" A cell stands for {group} by {group} classes, and shows the examples that were "
            "right, or else the mistakes, whichever are more."
        )
    body = _counted_matrix(tally) if tally.size <= _MAX_COUNTED else _drawn_matrix(tally, group)
    return tag(
        "figure",
        tag("figcaption", "Matrix"),
        tag("div", body, class_="scroll", tabindex=0, role="group", aria_label="Confusion matrix"),
        legend([("blue", "right"), ("orange", "wrong")]),
        remark(reading, " The stronger the colour, the larger the share of the row's examples."),
    )


def _shade(count: int, of: int, *, is_right: bool) -> str:
    """By the root of the share, since mistakes are rare and are what people look for."""
    level = min(math.ceil(_SHADES * math.sqrt(count / of)), _SHADES)
    return f"{'blue' if is_right else 'orange'} shade-{level}"


def _counted_matrix(tally: _Tally) -> Html:
    indexes = range(tally.size)

    def cell(true: int, predicted: int) -> Html:
        if (count := tally.counts.get((true, predicted), 0)) <= 0:
            return tag("td", 0, class_="zero")
        shade = _shade(count, tally.examples[true], is_right=true == predicted)
        return tag("td", f"{count:,}", class_=shade)

    def name(index: int) -> Html:
        return isolated(tally.name(index, _NAME_CHARACTERS))

    is_tall = any(len(tally.name(index)) > 8 for index in indexes)
    heads = (tag("th", name(i), scope="col", class_="tall" if is_tall else None) for i in indexes)
    rows = (
        tag("tr", tag("th", name(true), scope="row"), *(cell(true, other) for other in indexes))
        for true in indexes
    )
    head = tag("thead", tag("tr", tag("td"), *heads))
    return tag("table", head, tag("tbody", *rows), class_="matrix")


def _drawn_matrix(tally: _Tally, group: int) -> Html:
    cells, is_named = math.ceil(tally.size / group), tally.size <= _MAX_NAMED
    side, left, top = cells * _CELL_PIXELS, _NAME_PIXELS + 24, 16
    marks = [tag("rect", width=side, height=side, class_="frame")]
    has_hints = is_named and sum(1 for _ in tally.cells()) <= _MAX_HINTS
    marks += _hinted_cells(tally) if has_hints else _grouped_cells(tally, group, cells)
    for index in range(cells if is_named else 0):
        middle = index * _CELL_PIXELS + _CELL_PIXELS // 2
        name = tally.name(index, _NAME_CHARACTERS)
        marks.append(tag("text", name, tag("title", tally.name(index)), x=-24, y=middle + 4))
        marks.append(tag("text", index + 1, x=-5, y=middle + 4, class_="index"))
        if index == 0 or index % 5 == 4:
            marks.append(tag("text", index + 1, x=middle, y=-5, class_="index column"))
    box = (-left, -top, left + side + 8, top + side + 1) if is_named else (0, 0, side, side)
    widths = f"min-width:{box[2] * 0.8:.0f}px;max-width:{box[2] * 1.4:.0f}px"
    return tag(
        "svg",
        *marks,
        viewBox=" ".join(map(str, box)),
        style=widths if is_named else None,
        class_="drawn-matrix",
        role="img",
        aria_label=f"A matrix of {tally.size:,} classes. The tables above list its largest errors.",
    )


def _hinted_cells(tally: _Tally) -> Iterator[Html]:
    for true, predicted, count in sorted(tally.cells()):
        examples, is_right = tally.examples[true], true == predicted
        outcome = "right" if is_right else f"taken for {tally.name(predicted, 40)}"
        hint = tag("title", f"{count:,} of {examples:,} {outcome}")
        shade = _shade(count, examples, is_right=is_right)
        yield tag("path", hint, d=_square(true, predicted), class_=shade)


def _grouped_cells(tally: _Tally, group: int, cells: int) -> Iterator[Html]:
    wrong, right, examples = [0] * cells**2, [0] * cells, [0] * cells
    for true, predicted, count in tally.cells():
        examples[true // group] += count
        if true == predicted:
            right[true // group] += count
        else:
            wrong[true // group * cells + predicted // group] += count
    squares = defaultdict(list)
    for index, count in enumerate(wrong):
        row, column = divmod(index, cells)
        is_right = row == column and right[row] >= count
        if count := right[row] if is_right else count:
            squares[_shade(count, examples[row], is_right=is_right)].append(_square(row, column))
    for shade, paths in squares.items():
        yield tag("path", d="".join(paths), class_=shade)


def _square(row: int, column: int) -> str:
    side = _CELL_PIXELS
    return f"M{column * side} {row * side}h{side}v{side}h-{side}z"
