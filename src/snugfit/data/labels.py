"""Labels as they are written: numbering them as they are met, and finding near misses."""

import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from snugfit.data.findings import Findings, MalformedError, UnusableError, listing, quoted
from snugfit.data.rows import text_of, unfolded
from snugfit.data.tasks import Hints, Labelling

MAX_CLASSES = 25_000
MAX_LABEL_CHARACTERS = 255

Label = str | tuple[str, ...]  # a list of one is that one

NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
# How a spreadsheet, pandas or NumPy may write an integer.
_WHOLE = re.compile(r"-?[0-9]{1,9}(?:[.,]00?|(?:\.[0-9]+)?[eE]\+0[0-9])")
CHECK = "Check that the right column is the label, or name it with --label-column"


def class_name(written: str) -> str:
    name = unicodedata.normalize("NFC", written).strip().strip("\ufeff\u200b")
    if _WHOLE.fullmatch(name) and (value := float(name.replace(",", "."))).is_integer():
        return str(int(value))
    return name


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    classes = sorted(names)
    if all(_PLAIN_NUMBER.fullmatch(name) for name in classes):
        classes.sort(key=float)
    return tuple(classes)


def loosely(name: str) -> str:
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", name).casefold())


class Labels:
    """Numbers in order of appearance. What the labels mean is known only at the end."""

    def __init__(self, hints: Hints) -> None:
        self.numbers: dict[Label, int] = {}
        self._spellings: dict[str, int] = {}  # that differ from their label
        self._most_parts = (
            0 if hints.is_format_1 else 1 if hints.labelling is Labelling.CLASSES else math.inf
        )
        self._may_split = hints.labelling is Labelling.SEVERAL
        self._words = 0  # labels that can only be a class each

    def number(self, value: Any) -> int:
        if type(value) is str and (known := self.numbers.get(value)) is not None:
            return known
        if isinstance(parts := _listed(value), list) and max(len(parts), 1) <= self._most_parts:
            names = tuple(self._name(part) for part in parts if part not in ("", None))
            return self._number(names[0] if len(names) == 1 else names)
        number = self._number(name := self._name(value))
        if name != (written := text_of(value, "label")) and len(self._spellings) < MAX_CLASSES:
            self._spellings[written] = number
        return number

    def note_near_misses(self, classes: Iterable[str], findings: Findings) -> None:
        alike: dict[str, list[str]] = {}
        for name in (names := sorted(classes)):
            alike.setdefault(loosely(name), []).append(name)
        if apart := [listing(group) for group in alike.values() if len(group) > 1]:
            findings.note(
                f"These labels differ only by case, spaces or the like, and are separate classes: "
                f"{_some(apart)}. If they mean the same, spell them the same."
            )
        words = [name for name in names if not NUMBER.fullmatch(name)]
        if 0 < len(words) * 2 <= len(names) - len(words):
            findings.note(f"Most labels are numbers, but these are classes too: {listing(words)}.")
        if blanks := [name for name in names if name.lower() in ("null", "nan", "n/a", "?")]:
            findings.note(f"These are classes too, and not missing labels: {listing(blanks)}.")
        spellings: dict[str, list[str]] = {}
        for written in self._spellings:
            spellings.setdefault(name := class_name(written), [name]).append(written)
        joined = [group for name, group in spellings.items() if not NUMBER.fullmatch(name)]
        if joined:
            groups = _some([listing(sorted(group)) for group in joined])
            findings.note(f"These spellings of a label are read as one class: {groups}.")

    def _name(self, value: Any) -> str:
        if not (name := class_name(written := text_of(value, "label"))):
            raise UnusableError("has no label")
        if len(written) > MAX_LABEL_CHARACTERS * (1 + 15 * self._may_split):
            raise MalformedError(
                f"has a label longer than the limit of {MAX_LABEL_CHARACTERS} characters. {CHECK}"
            )
        if "\n" in name:
            raise MalformedError(
                f"has a line break in its label, {quoted(name)}. A quote may be misplaced"
            )
        return name

    def _number(self, label: Label) -> int:
        if label not in self.numbers:
            is_word = isinstance(label, str) and not re.search(r"[,;|]|^[-+.\d]+$", label)
            self._words += is_word and not self._may_split and not NUMBER.fullmatch(str(label))
            if self._words > MAX_CLASSES:
                raise MalformedError(f"passes the limit of {MAX_CLASSES:,} classes. {CHECK}")
        return self.numbers.setdefault(label, len(self.numbers))


def _listed(value: Any) -> Any:
    """As Python prints a list, a tuple or a set, or as people write one, with no quotes."""
    cell = value.strip() if isinstance(value, str) else ""
    is_quoted = cell[:1] + cell[-1:] in ("()", "{}") and cell[1:2] in "'\""
    if not (is_quoted or cell[:1] + cell[-1:] == "[]"):
        return value
    inside = re.sub(r"np\.\w+\((.*?)\)", r"\1", cell[1:-1])
    if isinstance(parts := unfolded(f"[{inside}]"), list):
        return parts
    return inside.split(",") if "," in inside else value


def _some(groups: list[str]) -> str:
    return "; ".join(groups[:10]) + (f"; and {len(groups) - 10:,} more" if groups[10:] else "")
