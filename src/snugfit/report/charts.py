"""Charts that fit any width: the marks are an SVG that stretches, and the labels are HTML."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from snugfit.report.markup import Html, legend, tag

Point = tuple[float, float]

_SIDE = 1000  # of the SVG's own coordinates


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    is_logarithmic: bool = False

    def share(self, value: float) -> float:
        """How far along the axis a value lies."""
        scale: Callable[[float], float] = math.log10 if self.is_logarithmic else float
        low, high = scale(self.low), scale(self.high)
        return (scale(min(max(value, self.low), self.high)) - low) / (high - low)


def short_number(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e9:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.1e}".replace(".0e", "e") if 0 < abs(value) < 1e-3 else f"{value:.6g}"


def linear_axis(
    low: float,
    high: float,
    label: Callable[[float], str] = short_number,
    *,
    unit: float = 1,
    min_pitch: float = 0,
    widen: bool = True,
) -> Axis:
    """Ticks are round numbers of `unit`, and `label` gets those. `widen` ends it on ticks."""
    if high - low < 1e-30:
        high = low + max(abs(low), unit)
    rough = max((high - low) / unit / 5, min_pitch)
    power = 10.0 ** math.floor(math.log10(rough))
    pitch = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    first, last = low / unit / pitch, high / unit / pitch
    if widen:
        first, last = math.floor(first + 1e-9), math.ceil(last - 1e-9)
        low, high = first * pitch * unit, last * pitch * unit
    values = [count * pitch for count in range(math.ceil(first), math.floor(last + 1e-9) + 1)]
    return Axis(low, high, [(value * unit, label(value)) for value in values])


def logarithmic_axis(low: float, high: float) -> Axis:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    powers = range(first, last + 1, math.ceil((last - first) / 6))
    ticks = [(10.0**power, short_number(10.0**power)) for power in powers]
    return Axis(10.0**first, 10.0**last, ticks, is_logarithmic=True)


class Chart:
    """Marks are drawn in the order given. `classes` give their colours, from the style sheet."""

    def __init__(self, x: Axis, y: Axis) -> None:
        self._x, self._y = x, y
        self._marks: list[Html] = []
        self._labels: list[Html] = []
        for value, _ in y.ticks:
            self.line([(x.low, value), (x.high, value)], "grid")

    def line(self, points: Iterable[Point], classes: str) -> None:
        self._marks.append(tag("path", d=f"M{self._path(points)}", class_=f"line {classes}"))

    def dots(self, points: Iterable[Point], classes: str) -> None:
        """Lines of no length with round ends, since a circle would stretch."""
        path = "".join(f"M{self._path([point])}h0" for point in points)
        self._marks.append(tag("path", d=path, class_=f"line dots {classes}"))

    def area(self, lower: Sequence[Point], upper: Sequence[Point], classes: str) -> None:
        path = f"M{self._path([*upper, *reversed(lower)])}z"
        self._marks.append(tag("path", d=path, class_=f"area {classes}"))

    def rule(self, value: float, label: str, classes: str) -> None:
        self.line([(self._x.low, value), (self._x.high, value)], classes)
        style = f"bottom:{self._y.share(value):.2%}"
        self._labels.append(tag("span", label, class_="rule", style=style))

    def figure(
        self, title: str, description: str, x_title: str, entries: Sequence[tuple[str, str]] = ()
    ) -> Html:
        """`description` stands for the picture, for those who cannot see it."""
        marks = tag(
            "svg",
            *self._marks,
            viewBox=f"0 0 {_SIDE} {_SIDE}",
            preserveAspectRatio="none",
            role="img",
            aria_label=f"{title}. {description}",
        )
        ticks = [
            tag("span", label, class_=name, style=f"{edge}:{axis.share(value):.2%}")
            for axis, name, edge in ((self._x, "x", "left"), (self._y, "y", "bottom"))
            for value, label in axis.ticks
        ]
        labels = tag("div", *ticks, *self._labels, aria_hidden="true")
        return tag(
            "figure",
            tag("figcaption", title),
            tag("div", marks, labels, class_="plot"),
            tag("div", x_title, class_="x-title"),
            legend(entries) if entries else "",
        )

    def _path(self, points: Iterable[Point]) -> str:
        return " ".join(
            f"{self._x.share(x) * _SIDE:.4g},{(1 - self._y.share(y)) * _SIDE:.0f}"
            for x, y in points
        )
