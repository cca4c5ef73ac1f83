"""A language model's answers to held-out examples, before training and after."""

from collections.abc import Sequence

from snugfit.report.markup import Html, isolated, join, remark, section, table, tag
from snugfit.report.records import Sample

_HEADS = "Prompt", "In the data", "Before", "After"


def samples_section(samples: Sequence[Sample]) -> Html:
    if not samples:
        return Html()
    rows = [[_lines(text) for text in sample] for sample in samples]
    answers = table("Examples that the model has not learned from", _HEADS, rows, words=len(_HEADS))
    note = remark("Each token is the likeliest. An answer that ends in “…” was cut short.")
    return section("Answers", tag("div", answers, class_="samples"), note)


def _lines(text: str) -> Html:
    return join(tag("p", isolated(line)) for line in text.splitlines() if line.strip())
