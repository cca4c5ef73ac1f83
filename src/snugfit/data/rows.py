"""What CSV and JSON files have in common: rows of named fields."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any, Protocol

from snugfit.data.text_files import Span, TextFile

Fields = dict[str, Any]  # by `column_key`; numbers stay text, as they were written


class Table(Protocol):
    @property
    def file(self) -> TextFile: ...

    def rows(self) -> Iterator[tuple[Span, Fields]]:
        """Without the header and the empty rows."""

    def parse(self, text: str) -> Fields:
        """The fields of one of those spans again."""


@functools.lru_cache(maxsize=256)
def column_key(name: str) -> str:
    """The same for "File Name", " file-name" and "FILE_NAME"."""
    name = unicodedata.normalize("NFKC", name).casefold()
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", name).strip("_:*#")
