"""What all tables have in common: rows of named fields, and the values in them."""

import abc
import ast
import functools
import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from snugfit.data.findings import MalformedError
from snugfit.data.text_files import Span, TextFile, unix_line_ends

Fields = dict[str, Any]  # by `column_key`
Rows = Generator[tuple[Span, Fields], None, None]


# As in systemPrompt.
_PARTED = "system_prompt system_message system_instruction tool_calls tool_call_id function_call"
_GLUED = {name.replace("_", ""): name for name in (*_PARTED.split(), "reasoning_content")}


class Number(str):
    """One from JSON, as it was written."""

    __slots__ = ()


# NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


# An item's end, and any space that NumPy prints where Python has a comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[}\d.])(\s+(?=['"{\d-]))?""")


class Table(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def unit(self) -> str:
        """What `Span.line` counts: "line" or "row"."""

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns, if each row is cells under one header."""

    @property
    def declared(self) -> Collection[str]:
        """The columns that the file itself says are of classes."""

    def rows(self) -> Rows:
        """Without the header and the empty rows."""


@dataclass(frozen=True)
class TextTable(abc.ABC):
    file: TextFile
    unit, declared = "line", ()

    @property
    def path(self) -> Path:
        return self.file.path

    @abc.abstractmethod
    def parse(self, text: str) -> Fields:
        """The fields of one of its spans again."""


@functools.lru_cache(maxsize=256)
def column_key(name: str) -> str:
    """The same for "File Name", " file-name" and "FILE_NAME"."""
    name = unicodedata.normalize("NFKC", name[:200]).casefold()
    name = re.sub(r"[\s_\-\ufeff\u200b]+", "_", name).strip("_:*#")
    return _GLUED.get(name, name)


def keyed(value: dict[Any, Any]) -> Fields:
    return {column_key(str(name)): field for name, field in value.items()}


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def take(fields: Fields, *names: str) -> Any:
    """Removes and returns the first that has a value. What nothing takes is left to be named."""
    for name in names:
        if name in fields and not is_empty(fields[name]):
            return fields.pop(name)
    return None


def text_of(value: Any, what: str) -> str:
    """A missing value is empty."""
    if isinstance(value, list | dict | bytes):
        kind = {list: "a list", dict: "an object"}.get(type(value), "binary data")
        raise MalformedError(f"has {kind} as its {what}, where a single value should be")
    text = "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MalformedError(
                f"has half of a surrogate pair, \\u{ord(text[error.start]):x}, in its {what}. "
                "An emoji may have been cut in two"
            ) from None
    return unix_line_ends(text)


def unfolded(value: Any) -> Any:
    """The list or object that a cell spells out, as JSON or as pandas prints it, if it does."""
    if not (isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "{}")):
        return value
    try:
        return DECODER.decode(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = ast.literal_eval(_ITEM.sub(lambda item: item[1] + "," * bool(item[2]), text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value
    return found if isinstance(found, list | dict) else value


def as_json(value: Any, what: str) -> str:
    """With its numbers as numbers."""

    def plain(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(name): plain(field) for name, field in item.items()}
        if isinstance(item, list):
            return [plain(each) for each in item]
        return json.loads(item) if isinstance(item, Number) else item

    try:
        return text_of(json.dumps(plain(value), ensure_ascii=False, default=str), what)
    except (RecursionError, ValueError):
        raise MalformedError(f"has {what} that are nested too deeply, or too long") from None
