"""The page's small parts. Whatever is not `Html` is text, and is escaped on its way in."""

import html
from collections.abc import Iterable, Mapping, Sequence

from snugfit.system.terminal import printable_line
from snugfit.units import format_duration


class Html(str):
    """Markup that this package has made. Any operation on it gives plain text again."""


def escape(value: object) -> Html:
    return value if isinstance(value, Html) else Html(html.escape(printable_line(str(value))))


def join(parts: Iterable[object]) -> Html:
    return Html("".join(map(escape, parts)))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`class_` and `aria_label` become `class` and `aria-label`. None leaves an attribute out."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{listed}>{join(children)}</{name}>")


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def isolated(text: object) -> Html:
    """Someone's own text. If it runs from right to left, it does not take its neighbours along."""
    return tag("bdi", str(text))


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def remark(*children: object) -> Html:
    return tag("p", *children, class_="remark")


def facts(rows: Mapping[str, object]) -> Html:
    """Leaves out those that are empty."""
    items = (
        tag("div", tag("dt", isolated(name)), tag("dd", isolated(value)))
        for name, value in rows.items()
        if value != ""
    )
    return tag("dl", *items, class_="facts")


def table(
    caption: str, heads: Sequence[str], rows: Iterable[Sequence[object]], *, words: int = 1
) -> Html:
    """The first `words` columns are text, and the rest are numbers."""

    def line(kind: str, cells: Sequence[object]) -> Html:
        classes = (None if index < words else "number" for index in range(len(cells)))
        pairs = zip(cells, classes, strict=True)
        return tag("tr", *(tag(kind, cell, class_=class_) for cell, class_ in pairs))

    body = tag("tbody", join(line("td", row) for row in rows))
    return tag("table", tag("caption", caption), tag("thead", line("th", heads)), body)


def legend(entries: Iterable[tuple[str, str]]) -> Html:
    """Each entry is the classes of a swatch, and its meaning."""
    items = (tag("li", tag("i", class_=classes), meaning) for classes, meaning in entries)
    return tag("ul", *items, class_="legend")


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    if 0 < share < 0.0005 or 0.9995 <= share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}".replace(".0%", "%")


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.3g} s" if seconds < 100 else format_duration(seconds)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
