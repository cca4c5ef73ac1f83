"""The first values of each column, to go by where its name says nothing."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from snugfit.data.files import shown
from snugfit.data.headers import SAMPLE_ROWS
from snugfit.data.rows import Table
from snugfit.errors import DataError

_CHARACTERS = 200
_FLAGS = {"0", "1", "0.0", "1.0", "true", "false", "-1"}
_A_LIST, _AN_IMAGE = "[]", ".png"  # which stand for such values


def embedded_image(value: Any) -> bytes | None:
    """As the `datasets` library stores one."""
    data = value.get("bytes") if isinstance(value, dict) else value
    return data if isinstance(data, bytes) else None


class Samples(dict[str, list[str]]):
    """Without the empty values."""

    def __init__(self, table: Table) -> None:
        count = 0
        with contextlib.closing(table.rows()) as rows:
            for _, fields in itertools.islice(rows, SAMPLE_ROWS):
                count += 1
                for name, value in fields.items():
                    self.setdefault(name, []).extend(_sampled(value))
        if not self:
            raise DataError(f"{shown(table.path)} has no rows.")
        if count == 1 and (advice := _as_one_object(fields)):
            raise DataError(f"{shown(table.path)} is one JSON object, and not rows. {advice}.")
        for name in table.names:
            self.setdefault(name, [])

    def mostly(self, name: str, test: Callable[[str], object]) -> bool:
        return sum(bool(test(value)) for value in self[name]) * 2 > len(self[name])

    def repeats(self, name: str) -> bool:
        return _A_LIST not in self[name] and len(set(self[name])) < len(self[name]) * 0.7

    def is_flag(self, name: str) -> bool:
        return bool(self[name]) and {value.lower() for value in self[name]} <= _FLAGS

    def is_prose(self, name: str) -> bool:
        """Longer than a class's name."""
        return self.mostly(name, lambda value: value.count(" ") > 3 or value[-1] in ".!?\u3002")


def _sampled(value: Any) -> list[str]:
    if embedded_image(value):
        return [_AN_IMAGE]
    if isinstance(value, list):
        return [_A_LIST]
    value = value.get("path") if isinstance(value, dict) else value
    text = "" if value is None else str(value).strip()
    return [text[-_CHARACTERS:]] if text else []


def _as_one_object(fields: dict[str, Any]) -> str:
    if all(isinstance(value, dict) and "0" in value for value in fields.values()):
        return 'From pandas, save it with orient="records"'
    for name in fields.keys() & {"data", "rows", "records", "items", "examples", "train"}:
        if isinstance(fields[name], list):
            return f"Save what it has as {name!r} as an array of objects, or an object a line"
    return ""
