"""Which columns of a table hold the text, the image and the label, and so what it teaches."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugfit.data.files import is_image, shown
from snugfit.data.findings import Findings, listing, quoted
from snugfit.data.headers import SAMPLE_ROWS, Expected
from snugfit.data.labels import NUMBER
from snugfit.data.language import (
    DIALOGUE_KEYS,
    OTHER_TURN_LISTS,
    TURN_LISTS,
    exchange_of,
    is_dialogue,
)
from snugfit.data.records import MakeRoom
from snugfit.data.rows import column_key
from snugfit.data.tables import open_table
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError

# The first name wins over the others. Two of the others are ambiguous.
_NAMES = {
    "text": (
        *("text", "sentence", "review", "content", "body", "message", "comment", "tweet"),
        *("utterance", "query", "question", "document", "description", "input", "texts"),
    ),
    "pair": ("text_pair",),
    "label": (
        *("label", "category", "class", "intent", "sentiment", "target", "topic", "labels"),
        *("label_text", "label_name", "class_name", "tag"),
    ),
    "image": (
        *("file_name", "filename", "image", "file", "path", "img", "image_path", "file_path"),
        *("filepath", "image_name", "image_id", "photo"),
    ),
}
# A corpus for a language model may have these too, so they count only where no other name does.
_LESSER_LABELS = (
    *("score", "similarity", "similarity_score", "relatedness_score", "rating", "stars"),
    *("tags", "genres", "categories", "topics", "gold_label", "is_duplicate"),
)
_PAIRS = (
    *(("text", "text_pair"), ("premise", "hypothesis"), ("claim", "evidence")),
    *(
        (f"{stem}{first}", f"{stem}{second}")
        for stem in ("text", "sentence", "question", "sent", "s", "q")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
    *itertools.product(("question", "query"), ("sentence", "passage", "document")),
)
_ROW_NUMBER = re.compile(r"(?:.*_)?(?:id|idx|index)|unnamed.*")
_FLAGS = {"0", "1", "0.0", "1.0", "true", "false", "-1"}
_SAMPLE_CHARACTERS = 200
_A_LIST, _AN_IMAGE = "[]", ".png"  # as samples


def known_names(hints: Hints) -> set[str]:
    given = (column_key(part) for name in hints.columns for part in (name, *name.split(",")))
    pairs = (name for pair in _PAIRS for name in pair if len(name) > 4)
    usual = itertools.chain(*_NAMES.values(), DIALOGUE_KEYS, pairs, _LESSER_LABELS[:1])
    return {*usual, *(name for name in given if not name.isdigit())}


def embedded_image(value: Any) -> bytes | None:
    """As the `datasets` library stores one."""
    data = value.get("bytes") if isinstance(value, dict) else value
    return data if isinstance(data, bytes) else None


class Sheet:
    """A table, and a sample of each column to go by where its name says nothing."""

    def __init__(
        self,
        path: Path,
        hints: Hints,
        findings: Findings,
        make_room: MakeRoom,
        earlier: tuple[str, ...] = (),
    ) -> None:
        """`earlier` has the columns of the data's first table."""
        self._given, self._findings, self._path = hints, findings, shown(path)
        self._may_guess_label = True
        expected = Expected(known_names(hints), earlier)
        self.table = open_table(path, hints, expected, findings, make_room)
        self._samples: dict[str, list[str]] = {}
        with contextlib.closing(self.table.rows()) as rows:
            for _, fields in itertools.islice(rows, SAMPLE_ROWS):
                for name, value in fields.items():
                    self._samples.setdefault(name, []).extend(_sampled(value))
        if not self._samples:
            raise DataError(f"{self._path} has no rows.")
        self._samples |= {name: [] for name in self.table.names if name not in self._samples}
        for name in hints.ignored:
            self._samples.pop(column_key(name), None)

    def task(self) -> Task:
        given = self._given
        if not (given.label or given.image) and self.has_dialogues():
            return Task.LANGUAGE
        if given.image or (not given.text and self.has_images()):
            if not given.image and self._named("text"):
                raise self._ambiguous("both texts and images", "images or --task text")
            return Task.IMAGES
        if given.label or given.pair or given.labelling:
            return Task.TEXT
        if exchange := self.exchange():
            if self._named("label"):
                raise self._ambiguous("both answers and labels", "lm or --task text")
            if not self._repeats(exchange[1]):
                return Task.LANGUAGE
        if self._named("label") or self._pair():
            return Task.TEXT
        text = self.column("text")
        labels = self._label_guesses([text])
        if self.table.names and labels:
            return Task.TEXT
        # Lists, and scores that do not repeat, are what a corpus notes of its texts.
        is_bare = len(self._unused([text])) == 1
        if not self.table.names and not (labels if is_bare else self._guesses("label", [text])):
            return Task.LANGUAGE
        raise self._ambiguous(
            "no column that is clearly the label", "text with --label-column, or --task lm"
        )

    def has_images(self) -> bool:
        return bool(self._given.image or self._guesses("image", []))

    def has_dialogues(self) -> bool:
        def is_prose(name: str) -> bool:  # a column of text messages, say
            is_listed = name in TURN_LISTS or name in OTHER_TURN_LISTS
            return is_listed and any(value[-1] != "]" for value in self._samples[name])

        return not self._given.text and is_dialogue([n for n in self._samples if not is_prose(n)])

    def exchange(self) -> tuple[str, str] | None:
        return None if self._given.text else exchange_of(self._samples)

    def follow(self, chosen: Hints) -> None:
        """Prefers the columns that were read from the first table."""
        names = {role: getattr(chosen, role) for role in _NAMES}
        present = {role: name for role, name in names.items() if name and self._has(name)}
        self._given = dataclasses.replace(self._given, has_pairs=chosen.has_pairs, **present)
        self._may_guess_label = chosen.label is None

    def text_columns(self) -> list[str]:
        """One, or two of a pair."""
        given = self._given
        if found := not given.pair and given.has_pairs is not False and self._pair():
            self._refuse_twins(found[0])
            return list(found)
        text = self.column("text", [column_key(given.pair)] if given.pair else [])
        if given.pair or given.has_pairs:
            return [text, self.column("pair", [text])]
        has_context = given.has_pairs is None and text != "context" and self._samples.get("context")
        return [text, "context"] if has_context else [text]

    def has_labels(self, besides: list[str]) -> bool:
        found = self._parts(self._given.label) if self._given.label else self._named("label")
        if not found and self._may_guess_label:
            found = self._label_guesses(besides)
        return any(self._samples.get(name) for name in found)

    def label_columns(self, besides: list[str]) -> list[str]:
        """One, or a column of 0 and 1 for each class."""
        if given := self._given.label:
            return [self._given_key(name, besides) for name in self._parts(given)]
        flags = [name for name in self._unused(besides) if self._is_flag(name)]
        if len(flags) > 1 and not self._named("label") and flags == self._label_guesses(besides):
            self._findings.note(
                f"Each of the columns {listing(flags, most=12)} is a class. --label-column names "
                "others."
            )
            return flags
        return [self.column("label", besides)]

    def column(self, role: str, besides: list[str] | None = None) -> str:
        """The key of the "text", "pair", "label" or "image" column."""
        flag, besides = f"--{role}-column", besides or []
        if given := getattr(self._given, role):
            return self._given_key(given, besides)
        found = named = [name for name in self._named(role) if name not in besides]
        if role == "image":
            guesses = self._guesses(role, besides)
            named = [name for name in named if name in guesses or not guesses]
            found = named or guesses
        elif not named and role == "label":
            unused = self._unused(besides)
            found = self._label_guesses(besides) or (unused if len(unused) == 1 else [])
        elif not named and role == "text":
            found = self._guesses(role, besides)
        if not found:
            names = listing(self._samples, most=12)
            raise DataError(
                f"{self._path} has no {role} column among {names}. Name it with {flag}."
            )
        if len(found) > 1:
            more = ", and any second text with --pair-column" if role == "text" else ""
            raise DataError(
                f"In {self._path}, the {role} could be any of {listing(found, most=12)}. "
                f"Choose with {flag}{more}."
            )
        self._refuse_twins(found[0])
        if not named and len(self._samples) > 1:
            self._findings.note(
                f"The {role} is read from the column {quoted(found[0])}. {flag} names another."
            )
        return found[0]

    def _given_key(self, given: str, besides: list[str]) -> str:
        if (key := column_key(given)) not in self._samples:
            names = listing(self._samples, most=12)
            raise DataError(f"{self._path} has no column {quoted(given)}. It has {names}.")
        if key in besides:
            raise DataError(f"The column {quoted(given)} cannot have two roles.")
        self._refuse_twins(key)
        return key

    def _parts(self, given: str) -> list[str]:
        """A name may have commas of its own."""
        names = [given] if column_key(given) in self._samples else given.split(",")
        return [column_key(name) for name in names]

    def _has(self, given: str) -> bool:
        return all(name in self._samples for name in self._parts(given))

    def _pair(self) -> tuple[str, str] | None:
        text = self._given.text and column_key(self._given.text)
        found = (pair for pair in _PAIRS if self._samples.keys() >= set(pair))
        return next((pair for pair in found if pair[0] == (text or pair[0])), None)

    def _named(self, role: str) -> list[str]:
        taken = set(map(column_key, self._given.columns))
        found = [name for name in _NAMES[role] if name in self._samples and name not in taken]
        return found[:1] if _NAMES[role][0] in found else found

    def _unused(self, besides: list[str]) -> list[str]:
        return [n for n in self._samples if n not in besides and not _ROW_NUMBER.fullmatch(n)]

    def _repeats(self, name: str) -> bool:
        values = self._samples[name]
        return _A_LIST not in values and len(set(values)) < len(values) * 0.7

    def _is_flag(self, name: str) -> bool:
        return bool(self._samples[name]) and {v.lower() for v in self._samples[name]} <= _FLAGS

    def _label_guesses(self, besides: list[str]) -> list[str]:
        names = [name for name in self._unused(besides) if self._samples[name]]
        repeating = [n for n in names if self._repeats(n) or (self._is_flag(n) and len(names) > 1)]
        lesser = [name for name in names if name in _LESSER_LABELS]
        if lesser and not self._given.is_format_1:
            return lesser
        is_numeric = len(names) == 1 and all(map(NUMBER.fullmatch, self._samples[names[0]]))
        return repeating or (names if is_numeric else [])

    def _guesses(self, role: str, besides: list[str]) -> list[str]:
        def mostly(name: str, test: Callable[[str], bool]) -> bool:
            return sum(map(test, self._samples[name])) * 2 > len(self._samples[name])

        if role == "image":
            return [n for n in self._samples if mostly(n, lambda v: is_image(v) and "://" not in v)]
        names = [name for name in self._unused(besides) if self._samples[name]]
        if role == "label":
            return [name for name in names if self._repeats(name)]
        labels = self._parts(self._given.label) if self._given.label else self._named("label")
        names = [n for n in names if n not in labels and mostly(n, _has_letters)]
        names = [n for n in names if not self._repeats(n) and n not in _LESSER_LABELS] or names
        return [name for name in names if mostly(name, lambda value: " " in value)] or names

    def _refuse_twins(self, key: str) -> None:
        if any(re.fullmatch(re.escape(key) + r"\.\d+", name) for name in self._samples):
            raise DataError(f"{self._path} has two columns called {quoted(key)}. Rename one.")

    def _ambiguous(self, what: str, choices: str) -> DataError:
        names = listing(self._samples, most=12)
        return DataError(f"{self._path} has {what}: {names}. Pass --task {choices}.")


def _sampled(value: Any) -> list[str]:
    if embedded_image(value):
        return [_AN_IMAGE]
    if isinstance(value, list):
        return [_A_LIST]
    value = value.get("path") if isinstance(value, dict) else value
    text = "" if value is None else str(value).strip()
    return [text[-_SAMPLE_CHARACTERS:]] if text else []


def _has_letters(value: str) -> bool:
    return any(map(str.isalpha, value))
