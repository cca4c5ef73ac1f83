"""Users' text, made safe to show."""

import re

# Controls, marks that reorder or hide what follows, and the surrogates of undecodable file names.
# Spaces of any kind are left alone, and so are the joiners, which Persian and emoji need.
_UNPRINTABLE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069"
    r"\ud800-\udfff\ufeff\ufff9-\uffff]"
)


def printable_line(text: str) -> str:
    """File names and labels may hold escape sequences, which must not reach a terminal as such."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable(text: str) -> str:
    """The same, with its line breaks."""
    return "\n".join(map(printable_line, text.split("\n")))
