"""Which columns of a table hold the text, the image and the label."""

import dataclasses
import re
from pathlib import Path

from snugfit.data.column_names import LESSER_LABELS, NAMES, PAIRS, SPLIT_NAMES, known_names
from snugfit.data.files import is_image, shown
from snugfit.data.findings import Findings, listing, quoted
from snugfit.data.folders import split_named
from snugfit.data.headers import Expected
from snugfit.data.labels import NUMBER
from snugfit.data.language import OTHER_TURN_LISTS, TURN_LISTS, exchange_of, is_dialogue
from snugfit.data.locating import Locator
from snugfit.data.records import MakeRoom
from snugfit.data.rows import column_key
from snugfit.data.samples import Samples
from snugfit.data.tables import open_table
from snugfit.data.tasks import Hints
from snugfit.errors import DataError

_ROW_NUMBER = re.compile(r"(?:.*_)?(?:id|idx|index)|unnamed.*")


class Sheet:
    """A table, and what is known of its columns."""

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
        self.samples, self.locator = Samples(self.table), Locator(path)
        for name in hints.ignored:
            self.samples.pop(column_key(name), None)

    def has_images(self) -> bool:
        return bool(self._given.image or self.guesses("image", []))

    def naming_images(self) -> list[str]:
        """The columns that do, with or without their suffixes. It searches the table's folder."""
        names = self.guesses("image", [])
        return names or [n for n, values in self.samples.items() if self.locator.knows(values)]

    def split_column(self) -> str | None:
        """One that puts each row in a split."""
        taken = set(map(column_key, self._given.columns))
        names = (name for name in SPLIT_NAMES if name in self.samples and name not in taken)
        found = next((name for name in names if self.samples.mostly(name, split_named)), None)
        return None if self._given.is_format_1 else found

    def has_dialogues(self) -> bool:
        def is_prose(name: str) -> bool:  # a column of text messages, say
            is_listed = name in TURN_LISTS or name in OTHER_TURN_LISTS
            return is_listed and any(value[-1] != "]" for value in self.samples[name])

        return not self._given.text and is_dialogue([n for n in self.samples if not is_prose(n)])

    def exchange(self) -> tuple[str, str] | None:
        return None if self._given.text else exchange_of(self.samples)

    def follow(self, chosen: Hints) -> None:
        """Prefers the columns that were read from the first table."""
        names = {role: getattr(chosen, role) for role in NAMES}
        present = {role: name for role, name in names.items() if name and self._has(name)}
        self._given = dataclasses.replace(self._given, has_pairs=chosen.has_pairs, **present)
        self._may_guess_label = chosen.label is None

    def dialogue_roles(self) -> dict[str, str]:
        """The columns that the user has named for a language model's question and answer."""
        if not self._given.label or self._given.is_format_1:
            return {}
        answer = self.column("label")
        roles = {"instruction": self.column("text", [answer]), "completion": answer}
        return roles | ({"context": self.column("pair")} if self._given.pair else {})

    def text_columns(self) -> list[str]:
        """One, or two of a pair."""
        given = self._given
        if found := not given.pair and given.has_pairs is not False and self.pair():
            self._refuse_twins(found[0])
            return list(found)
        text = self.column("text", [column_key(given.pair)] if given.pair else [])
        if given.pair or given.has_pairs:
            return [text, self.column("pair", [text])]
        has_context = given.has_pairs is None and text != "context" and self.samples.get("context")
        return [text, "context"] if has_context else [text]

    def has_labels(self, besides: list[str]) -> bool:
        found = self._parts(self._given.label) if self._given.label else self.named("label")
        if not found and self._may_guess_label:
            found = self.label_guesses(besides)
        return any(self.samples.get(name) for name in found)

    def label_columns(self, besides: list[str]) -> list[str]:
        """One, or a column of 0 and 1 for each class."""
        if given := self._given.label:
            return [self._given_key(name, besides) for name in self._parts(given)]
        flags = [name for name in self.unused(besides) if self.samples.is_flag(name)]
        if len(flags) > 1 and not self.named("label") and flags == self.label_guesses(besides):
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
        found = named = [name for name in self.named(role) if name not in besides]
        if role == "image":
            guesses = self.naming_images()
            named = [name for name in named if name in guesses or not guesses]
            found = named or guesses
        elif not named and role == "label":
            unused = self.unused(besides)
            found = self.label_guesses(besides) or (unused if len(unused) == 1 else [])
        elif not named and role == "text":
            found = self.guesses(role, besides)
        if not found:
            names = listing(self.samples, most=12)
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
        if not named and len(self.samples) > 1:
            self._findings.note(
                f"The {role} is read from the column {quoted(found[0])}. {flag} names another."
            )
        return found[0]

    def _given_key(self, given: str, besides: list[str]) -> str:
        if (key := column_key(given)) not in self.samples:
            names = listing(self.samples, most=12)
            raise DataError(f"{self._path} has no column {quoted(given)}. It has {names}.")
        if key in besides:
            raise DataError(f"The column {quoted(given)} cannot have two roles.")
        self._refuse_twins(key)
        return key

    def _parts(self, given: str) -> list[str]:
        """A name may have commas of its own."""
        names = [given] if column_key(given) in self.samples else given.split(",")
        return [column_key(name) for name in names]

    def _has(self, given: str) -> bool:
        return all(name in self.samples for name in self._parts(given))

    def pair(self) -> tuple[str, str] | None:
        text = self._given.text and column_key(self._given.text)
        found = (pair for pair in PAIRS if self.samples.keys() >= set(pair))
        return next((pair for pair in found if pair[0] == (text or pair[0])), None)

    def named(self, role: str) -> list[str]:
        taken = set(map(column_key, self._given.columns))
        found = [name for name in NAMES[role] if name in self.samples and name not in taken]
        return found[:1] if NAMES[role][0] in found else found

    def unused(self, besides: list[str]) -> list[str]:
        taken = *besides, self.split_column()
        return [n for n in self.samples if n not in taken and not _ROW_NUMBER.fullmatch(n)]

    def label_guesses(self, besides: list[str]) -> list[str]:
        names = [name for name in self.unused(besides) if self.samples[name]]
        repeating = [
            n
            for n in names
            if self.samples.repeats(n) or (self.samples.is_flag(n) and len(names) > 1)
        ]
        lesser = [n for n in LESSER_LABELS if self.samples.get(n) and n not in besides]
        if lesser and not self._given.is_format_1:
            return lesser
        is_numeric = len(names) == 1 and all(map(NUMBER.fullmatch, self.samples[names[0]]))
        return repeating or (names if is_numeric else [])

    def guesses(self, role: str, besides: list[str]) -> list[str]:
        if role == "image":
            return [
                n
                for n in self.samples
                if self.samples.mostly(n, lambda v: is_image(v) and "://" not in v)
            ]
        names = [name for name in self.unused(besides) if self.samples[name]]
        if role == "label":
            return [name for name in names if self.samples.repeats(name)]
        labels = self._parts(self._given.label) if self._given.label else self.named("label")
        names = [n for n in names if n not in labels and self.samples.mostly(n, _has_letters)]
        names = [
            n for n in names if not self.samples.repeats(n) and n not in LESSER_LABELS
        ] or names
        return [
            name for name in names if self.samples.mostly(name, lambda value: " " in value)
        ] or names

    def _refuse_twins(self, key: str) -> None:
        if any(re.fullmatch(re.escape(key) + r"\.\d+", name) for name in self.samples):
            raise DataError(f"{self._path} has two columns called {quoted(key)}. Rename one.")


def _has_letters(value: str) -> bool:
    return any(map(str.isalpha, value))
