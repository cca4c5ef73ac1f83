"""The section on training: curves from `metrics.csv`."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from snugfit.report.charts import Axis, Chart, linear_axis, logarithmic_axis
from snugfit.report.markup import Html, counted, percent, remark, section, tag
from snugfit.report.metrics import COLUMNS, read_rows
from snugfit.report.series import Series

_MAX_DOTS = 40

# Values that span more than this ratio get a logarithmic axis, if they are losses.
_WIDEST_RATIO = 300


class _Curve(NamedTuple):
    column: str
    name: str
    colour: str


class _Panel(NamedTuple):
    title: str
    curves: Sequence[_Curve]
    axis: Callable[[float, float], Axis]
    show: Callable[[float], str] = "{:.4g}".format


def _from_zero(low: float, high: float) -> Axis:
    return linear_axis(min(low, 0), max(high, 0))


def _loss_axis(low: float, high: float) -> Axis:
    is_wide = low > 1e-30 and high > _WIDEST_RATIO * low
    return logarithmic_axis(low, high) if is_wide else _from_zero(low, high)


def _share_axis(low: float, high: float) -> Axis:
    return linear_axis(min(low, 0), max(high, 1), "{:.0%}".format)


_LOSSES = _Curve("loss", "training loss", "blue"), _Curve("eval_loss", "validation loss", "orange")
_PANELS = (
    _Panel("Loss", _LOSSES, _loss_axis),
    _Panel(
        "Accuracy", [_Curve("eval_accuracy", "validation accuracy", "orange")], _share_axis, percent
    ),
    _Panel("Learning rate", [_Curve("learning_rate", "learning rate", "blue")], _from_zero),
    _Panel("Speed", [_Curve("examples_per_second", "examples a second", "blue")], _from_zero),
)


def curves_section(path: Path) -> Html:
    series = {curve.column: Series() for panel in _PANELS for curve in panel.curves}
    try:
        last_step = _read(path, series)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        return section("Training", tag("p", f"{path.name} cannot be read: {reason}."))
    if last_step is None:
        return section("Training", tag("p", f"{path.name} has no rows yet."))

    steps = linear_axis(0, last_step, min_pitch=1, widen=False)
    loss, accuracy, *rest = (_figure(panel, series, steps) for panel in _PANELS)
    more = tag("div", *rest, class_="columns")
    problems = [
        f"The {curve.name} was NaN or infinite in {counted(one.undrawable, 'row')}, first at step "
        f"{one.first_undrawable_step:,}. Those are not drawn."
        for curve in _LOSSES
        if (one := series[curve.column]).undrawable
    ]
    thinning = ""
    if (width := series["loss"].width) > 1:
        thinning = f"A point is the mean of up to {width:,} rows, and the band is their range."
    return section(
        "Training",
        *(tag("p", problem, class_="alert") for problem in problems),
        tag("div", loss, accuracy, class_="columns"),
        tag("details", tag("summary", "Learning rate and speed"), more) if any(rest) else "",
        remark(thinning) if thinning else "",
    )


def _read(path: Path, series: Mapping[str, Series]) -> float | None:
    """Fills the series, and returns the highest step."""
    adders = [(COLUMNS.index(column), one.add) for column, one in series.items()]
    last_step = None
    for row in read_rows(path):
        step = min(row[0] or 0, 2.0**63)
        last_step = max(step, last_step or 0)
        for index, add in adders:
            if (value := row[index]) is not None:
                add(step, value)
    return last_step


def _figure(panel: _Panel, series: Mapping[str, Series], steps: Axis) -> Html:
    drawn = [(curve, one) for curve in panel.curves if (one := series[curve.column]).buckets]
    if not drawn:
        return Html()
    axis = panel.axis(min(one.low for _, one in drawn), max(one.high for _, one in drawn))
    chart = Chart(steps, axis)
    for curve, one in drawn:
        means = [(bucket.step, bucket.mean) for bucket in one.buckets]
        if one.width > 1:
            lows = [(bucket.step, bucket.low) for bucket in one.buckets]
            highs = [(bucket.step, bucket.high) for bucket in one.buckets]
            chart.area(lows, highs, f"band {curve.colour}")
        chart.line(means, curve.colour)
        if len(means) <= (_MAX_DOTS if curve.column.startswith("eval") else 1):
            chart.dots(means, curve.colour)
    description = " ".join(
        f"The {curve.name} lies between {panel.show(one.low)} and {panel.show(one.high)}."
        for curve, one in drawn
    )
    entries = [(c.colour, f"{c.name}, last {panel.show(one.last)}") for c, one in drawn]
    title = panel.title + (", logarithmic" if axis.is_logarithmic else "")
    return chart.figure(title, description, "step", entries)
