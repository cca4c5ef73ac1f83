"""The page: one HTML file that needs no network and no script."""

import time
from collections.abc import Iterator, Sequence
from importlib import resources

from snugfit.report.confusion import confusion_section
from snugfit.report.curves import curves_section
from snugfit.report.flash import Wear, flash_section, wear_of
from snugfit.report.labels import labels_section, scores_section
from snugfit.report.markup import Html, duration, facts, isolated, remark, tag
from snugfit.report.memory import gpu_section, memory_section
from snugfit.report.records import Training
from snugfit.report.run import Run
from snugfit.report.samples import samples_section
from snugfit.report.shares import shares_section
from snugfit.units import format_size

# The policy backs up the escaping: the browser runs nothing, and fetches nothing.
_HEAD = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
"""


def render_page(run: Run, training: Training | None = None) -> Iterator[str]:
    """A section at a time, so that only one is in memory."""
    title = training.title if training else "A run under a memory budget"
    style = resources.files("snugfit.report").joinpath("page.css").read_text("utf-8")
    yield f"{_HEAD}{tag('title', title)}\n<style>\n{style}</style>\n</head>\n<body><main>\n"
    for part in _parts(run, training, title):
        if part:
            yield from (part, "\n")
    yield "</main></body>\n</html>\n"


def _parts(run: Run, training: Training | None, title: str) -> Iterator[Html]:
    wears = wear_of(run, training)
    byline = f"snugfit report, {time.strftime('%Y-%m-%d %H:%M %Z')}."
    if training:
        byline += " Time, memory and writes count from the run's start, or its last resumption."
    headlines = _headlines(run, wears, training)
    yield tag("header", tag("h1", isolated(title)), remark(byline), headlines)
    if training:
        if training.facts or training.notes:
            notes = [tag("li", isolated(note)) for note in training.notes]
            listed = tag("ul", *notes, class_="notes") if notes else ""
            yield tag("section", facts(training.facts), listed, aria_label="Facts and notes")
        yield curves_section(training.metrics)
        yield samples_section(training.samples)
    yield memory_section(run)
    yield gpu_section(run)
    if training and training.confusion:
        yield confusion_section(training.classes, training.confusion, training.scored_split)
    if training:
        yield labels_section(training.classes, training.tallies, training.scored_split)
        yield scores_section(training.points, training.scored_split)
    yield shares_section(run)
    yield flash_section(run, wears)


def _headlines(run: Run, wears: Sequence[Wear], training: Training | None) -> Html:
    """A runtime counts evaluation steps too, so a recipe's own count would differ."""
    stats = run.stats
    figures = {
        **(training.headlines if training else {}),
        "Peak memory": format_size(stats.peak_bytes),
        "Budget": format_size(stats.budget_bytes),
        "Steps": f"{stats.steps:,}" if not training else "",
        "Time": duration(run.seconds),
        "Written to flash": format_size(sum(wear.total_bytes for wear in wears)),
    }
    return tag("div", facts(figures), class_="headlines")
