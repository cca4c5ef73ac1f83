"""Cutting plain text into passages."""

import re
from collections.abc import Iterator

from snugfit.data.text_files import (
    CHUNK_CHARACTERS,
    Span,
    TextFile,
    count_line_ends,
    unix_line_ends,
)

_BOUNDARIES = ("\n\n", "\n", ". ", "\u3002", " ")  # the best first


def cut_passages(file: TextFile, characters: int) -> Iterator[Span]:
    """Spans that add up to the file. The cuts do not depend on its encoding or its line ends."""
    window = 4 * characters + 2  # two passages, even of nothing but \r\n
    offset_bytes, line = file.start_bytes, 1
    buffer, at = "", 0
    with file.reader() as reader:
        while True:
            if len(buffer) - at < window:
                buffer, at = buffer[at:] + reader.read(max(window, CHUNK_CHARACTERS)), 0
            ahead = buffer[at : at + window]
            if not ahead:
                return
            end = _cut(unix_line_ends(ahead), characters)
            for pair in re.finditer("\r\n", ahead):
                if pair.start() >= end:
                    break
                end += 1
            text = ahead[:end]
            yield Span(text, offset_bytes, line)
            at += end
            offset_bytes += file.size_bytes(text)
            line += count_line_ends(text)


def _cut(text: str, most: int) -> int:
    if len(text) <= most:
        return len(text)
    if len(text) < most * 1.25:  # share the rest, so that the last passage is no scrap
        most = max(most * 3 // 4, 1)
    for boundary in _BOUNDARIES:
        if (at := text.rfind(boundary, most // 2, most)) >= 0:
            return at + len(boundary)
    return most
