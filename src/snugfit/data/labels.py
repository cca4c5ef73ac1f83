"""Class names: numbering them as they are met, ordering them, and finding near misses."""

import re
import unicodedata
from collections.abc import Iterable

from snugfit.data.findings import Findings, MalformedError, UnusableError, listing, quoted

MAX_CLASSES = 25_000
MAX_LABEL_CHARACTERS = 255

_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
# How a spreadsheet, pandas or NumPy may write an integer.
_WHOLE = re.compile(r"-?[0-9]{1,9}(?:[.,]00?|(?:\.[0-9]+)?[eE]\+0[0-9])")
_CHECK = "Check that the right column is the label, or name it with --label-column"


def class_name(written: str) -> str:
    name = unicodedata.normalize("NFC", written).strip().strip("\ufeff\u200b")
    if _WHOLE.fullmatch(name) and (value := float(name.replace(",", "."))).is_integer():
        return str(int(value))
    return name


def ordered(names: Iterable[str]) -> tuple[str, ...]:
    classes = sorted(names)
    if all(_NUMBER.fullmatch(name) for name in classes):
        classes.sort(key=float)
    return tuple(classes)


def loosely(name: str) -> str:
    return re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", name).casefold())


class Labels:
    """Numbers in order of appearance. The classes' own order is known only at the end."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._written: dict[str, int] = {}

    def number(self, written: str) -> int:
        if (known := self._written.get(written)) is not None:
            return known
        name = class_name(written)
        if not name:
            raise UnusableError("has no label")
        if len(written) > MAX_LABEL_CHARACTERS:
            raise MalformedError(
                f"has a label longer than the limit of {MAX_LABEL_CHARACTERS} characters. {_CHECK}"
            )
        if "\n" in name:
            raise MalformedError(
                f"has a line break in its label, {quoted(name)}. A quote may be misplaced"
            )
        if len(self._written) == MAX_CLASSES:
            raise MalformedError(f"passes the limit of {MAX_CLASSES:,} classes. {_CHECK}")
        number = self._written[written] = self.numbers.setdefault(name, len(self.numbers))
        return number

    def note_near_misses(self, findings: Findings) -> None:
        spellings: dict[int, list[str]] = {}
        for written, number in self._written.items():
            spellings.setdefault(number, []).append(written)
        alike: dict[str, list[str]] = {}
        for name in sorted(self.numbers):
            alike.setdefault(loosely(name), []).append(name)
        apart = [listing(group) for group in alike.values() if len(group) > 1]
        if apart:
            findings.note(
                f"These labels differ only by case, spaces or the like, and are separate classes: "
                f"{_some(apart)}. If they mean the same, spell them the same."
            )
        words = [name for name in sorted(self.numbers) if not _NUMBER.fullmatch(name)]
        if 0 < len(words) * 2 <= len(self.numbers) - len(words):
            findings.note(f"Most labels are numbers, but these are classes too: {listing(words)}.")
        joined = [listing(sorted(group)) for group in spellings.values() if len(group) > 1]
        if joined:
            findings.note(f"These spellings of a label are read as one class: {_some(joined)}.")


def _some(groups: list[str]) -> str:
    return "; ".join(groups[:10]) + (f"; and {len(groups) - 10:,} more" if groups[10:] else "")
