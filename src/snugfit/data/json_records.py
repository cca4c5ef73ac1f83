"""JSON Lines, or one JSON array of objects, read an object at a time."""

import json
import re
from dataclasses import dataclass
from typing import Any

from snugfit.data.findings import quoted
from snugfit.data.rows import DECODER, Fields, Rows, TextTable, keyed
from snugfit.data.text_files import (
    CHUNK_CHARACTERS,
    MAX_RECORD_CHARACTERS,
    Span,
    count_line_ends,
)
from snugfit.errors import DataError

_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_LONGEST_TOKEN = 16  # an error this near the buffer's end may be a token that was cut in two


@dataclass(frozen=True)
class JsonTable(TextTable):
    names: tuple[str, ...] = ()

    def rows(self) -> Rows:
        with self.file.reader() as reader:
            buffer, at, is_whole = "", 0, False
            offset_bytes, line = self.file.start_bytes, 1
            array_line = None
            while True:
                gap = _GAP.match(buffer, at)
                assert gap
                start = gap.end()
                start_line = line + count_line_ends(gap.group())
                value, end = None, None
                if start == len(buffer):
                    if is_whole:
                        break
                elif buffer[start] == ("]" if array_line else "["):
                    array_line, end = None if array_line else start_line, start + 1
                else:
                    value, end = self._decode(buffer, start, start_line, is_whole)
                if (end or len(buffer)) - at > MAX_RECORD_CHARACTERS:
                    raise DataError(
                        f"{self.file.place(start_line)} begins a record longer than the limit of "
                        f"{MAX_RECORD_CHARACTERS:,} characters. Give each example an object of "
                        "its own, on a line or in one array."
                    )
                if end is None:
                    more = reader.read(max(CHUNK_CHARACTERS, len(buffer) - at))
                    buffer, at, is_whole = buffer[at:] + more, 0, not more
                    continue
                offset_bytes += self.file.size_bytes(gap.group())
                text = buffer[start:end]
                if value:
                    yield Span(text, offset_bytes, start_line), keyed(value)
                offset_bytes += self.file.size_bytes(text)
                at, line = end, start_line + count_line_ends(text)
        if array_line:
            raise DataError(
                f"{self.file.place(array_line)} opens an array that is not closed. "
                "The file may be cut short."
            )

    def parse(self, text: str) -> Fields:
        return keyed(DECODER.decode(text))

    def _decode(self, buffer: str, start: int, line: int, is_whole: bool) -> tuple[Any, int | None]:
        """The object and its end, or no end if more must be read first."""
        if buffer[start] != "{":
            raise DataError(
                f"{self.file.place(line)} has {quoted(buffer[start : start + 30].splitlines()[0])} "
                'where a JSON object such as {"text": "..."} should begin.'
            )
        try:
            return DECODER.raw_decode(buffer, start)
        except RecursionError:
            raise DataError(f"{self.file.place(line)} is nested too deeply.") from None
        except json.JSONDecodeError as error:
            is_cut = error.pos > len(buffer) - _LONGEST_TOKEN or "Unterminated" in error.msg
            if is_cut and not is_whole:
                return None, None
            error_line = line + count_line_ends(buffer[start : error.pos])
            where = f" on line {error_line}" if error_line != line else ""
            before = buffer[max(start, error.pos - 30) : error.pos + 1]
            raise DataError(
                f"{self.file.place(line)} is not valid JSON: "
                f"{error.msg.removesuffix(' at')}{where}, at the end of {quoted(before)}."
            ) from None
