"""The sections for examples that have several classes, or a score."""

import math
from collections.abc import Sequence

from snugfit.report.charts import Chart, Point, linear_axis
from snugfit.report.markup import Html, isolated, percent, remark, section, shorten, table, tag

_MAX_LISTED = 200

Tally = tuple[int, int, int, int]


def labels_section(classes: Sequence[str], tallies: Sequence[Tally], split: str) -> Html:
    if not tallies:
        return Html()

    def f1(tally: Tally) -> float:
        _, found, missed, extra = tally
        return 2 * found / (2 * found + missed + extra)

    def row(tally: Tally) -> tuple[object, ...]:
        number, found, missed, extra = tally
        shares = (percent(found / n) if n else "n/a" for n in (found + missed, found + extra))
        name = isolated(shorten(classes[number], 120))
        return name, f"{found + missed:,}", *shares, percent(f1(tally))

    rows = map(row, sorted(tallies, key=f1)[:_MAX_LISTED])
    more = f" These are the {_MAX_LISTED} weakest of {len(tallies):,}." * (
        len(tallies) > _MAX_LISTED
    )
    return section(
        "Each label",
        table("Weakest first", ("Label", "Examples", "Recall", "Precision", "F1"), rows),
        remark(f"On the {split} examples. A label is given where it is likelier than not.{more}"),
    )


def scores_section(points: Sequence[Point], split: str) -> Html:
    if not (points := [point for point in points if all(map(math.isfinite, point))]):
        return Html()
    axis = linear_axis(min(map(min, points)), max(map(max, points)))
    chart = Chart(axis, axis)
    chart.line([(axis.low, axis.low), (axis.high, axis.high)], "orange")
    chart.dots(points, "blue")
    entries = [("blue", f"{len(points):,} {split} examples"), ("orange", "no error")]
    description = "The nearer a dot is to the line, the smaller its error."
    figure = chart.figure("Predicted score", description, "true score", entries)
    return section("Scores", tag("div", figure, class_="columns"))
