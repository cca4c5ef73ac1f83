"""Which columns of a table hold the text, the image and the label, and so what it teaches."""

import dataclasses
import itertools
import re
from collections.abc import Callable
from pathlib import Path

from snugfit.data.delimited import open_delimited
from snugfit.data.files import DELIMITED_SUFFIXES, JSON_SUFFIXES, is_image, shown
from snugfit.data.findings import Findings, listing, quoted
from snugfit.data.json_records import JsonTable
from snugfit.data.language import DIALOGUE_KEYS, EXCHANGES, TURN_LISTS, is_dialogue
from snugfit.data.rows import Table, column_key
from snugfit.data.tasks import Columns, Task
from snugfit.data.text_files import open_text
from snugfit.errors import DataError

# The first name wins over the others. Two of the others are ambiguous.
_NAMES = {
    "text": (
        *("text", "sentence", "review", "content", "body", "message", "comment", "tweet"),
        *("utterance", "query", "question", "document", "description", "input", "texts"),
    ),
    "label": (
        *("label", "category", "class", "intent", "sentiment", "target", "topic", "labels"),
        *("label_text", "label_name", "class_name", "tag"),
    ),
    "image": (
        *("file_name", "filename", "image", "file", "path", "img", "image_path", "file_path"),
        *("filepath", "image_name", "image_id", "photo"),
    ),
}
_ROW_NUMBER = re.compile(r"(?:.*_)?(?:id|idx|index)|unnamed.*")
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 200


def known_names(columns: Columns) -> set[str]:
    given = (column_key(name) for name in (columns.text, columns.label, columns.image) if name)
    usual = itertools.chain(*_NAMES.values(), DIALOGUE_KEYS)
    return {*usual, *(name for name in given if not name.isdigit())}


class Sheet:
    """A table, and a sample of each column to go by where its name says nothing."""

    def __init__(self, path: Path, columns: Columns, findings: Findings) -> None:
        self._given, self._findings, self._path = columns, findings, shown(path)
        self._may_guess_label = True
        file = open_text(path, findings)
        with file.reader() as reader:
            head = reader.read(1000)
        suffix = path.suffix.lower()
        is_json = suffix in JSON_SUFFIXES or (suffix not in DELIMITED_SUFFIXES and is_object(head))
        self.table: Table = (
            JsonTable(file) if is_json else open_delimited(file, known_names(columns), findings)
        )
        self._samples: dict[str, list[str]] = {}
        for _, fields in itertools.islice(self.table.rows(), _SAMPLE_ROWS):
            for name, value in fields.items():
                values = self._samples.setdefault(name, [])
                if isinstance(value, str | bool) and (text := str(value).strip()):
                    values.append(text[-_SAMPLE_CHARACTERS:])
        if not self._samples:
            raise DataError(f"{self._path} has no rows.")
        for name in getattr(self.table, "names", ()):
            self._samples.setdefault(name, [])

    def task(self) -> Task:
        given = self._given
        if given.image or (not given.text and self.has_images()):
            if not given.image and self._named("text"):
                raise self._ambiguous("both texts and names of images", "images or --task text")
            return Task.IMAGES
        if not given.label and self.has_dialogues():
            return Task.LANGUAGE
        if given.label or self._named("label"):
            return Task.TEXT
        text = self.column("text")
        if not isinstance(self.table, JsonTable):
            if self._guesses("label", text):
                return Task.TEXT
        elif not self._guesses("label", text):
            return Task.LANGUAGE
        raise self._ambiguous(
            "no column that is clearly the label", "text with --label-column, or --task lm"
        )

    def has_images(self) -> bool:
        return bool(self._given.image or self._guesses("image", None))

    def has_dialogues(self) -> bool:
        def is_prose(name: str) -> bool:  # a column of text messages, say
            return name in TURN_LISTS and any(v[-1] != "]" for v in self._samples[name])

        return not self._given.text and is_dialogue([n for n in self._samples if not is_prose(n)])

    def exchange(self) -> tuple[str, str] | None:
        """The columns of a question and of its answer, unless there is a whole text."""
        if self._given.text or "text" in self._samples:
            return None
        return next((pair for pair in EXCHANGES if self._samples.keys() >= set(pair)), None)

    def passage_column(self) -> str:
        """The one column that a language model learns. The others may hold what was meant."""
        key = self.column("text")
        if key != "text" and not self._given.text and self._unused(key):
            self._note_choice("text", key)
        return key

    def follow(self, chosen: Columns) -> None:
        """Prefers the columns that were read from the first table."""
        present = {role: name for role, name in vars(chosen).items() if name in self._samples}
        self._given = dataclasses.replace(self._given, **present)
        self._may_guess_label = chosen.label is None

    def has_labels(self, besides: str) -> bool:
        found = [column_key(self._given.label)] if self._given.label else self._named("label")
        if not found and self._may_guess_label:
            found = self._guesses("label", besides)
        return any(self._samples.get(name) for name in found)

    def column(self, role: str, besides: str | None = None) -> str:
        """The key of the "text", "label" or "image" column."""
        flag, names = f"--{role}-column", listing(self._samples, most=12)
        if given := getattr(self._given, role):
            key = column_key(given)
            if key not in self._samples:
                raise DataError(f"{self._path} has no column {quoted(given)}. It has {names}.")
            if key == besides:
                raise DataError(f"The column {quoted(given)} cannot be both input and label.")
            self._refuse_twins(key)
            return key
        named = [name for name in self._named(role) if name != besides]
        guesses = self._guesses(role, besides) if role == "image" or not named else []
        if role == "image" and guesses:
            named = [name for name in named if name in guesses]
        found = named or guesses
        if not found and role == "label" and len(self._unused(besides)) == 1:
            found = self._unused(besides)
        if not found:
            raise DataError(
                f"{self._path} has no {role} column among {names}. Name it with {flag}."
            )
        if len(found) > 1:
            raise DataError(
                f"In {self._path}, the {role} could be any of {listing(found, most=12)}. "
                f"Choose with {flag}."
            )
        self._refuse_twins(found[0])
        is_guess = not named and len(self._samples) > 1
        if is_guess or (role == "label" and len(self._unused(besides)) > 1):
            self._note_choice(role, found[0])
        return found[0]

    def _note_choice(self, role: str, key: str) -> None:
        self._findings.note(
            f"The {role} is read from the column {quoted(key)}. --{role}-column names another."
        )

    def _named(self, role: str) -> list[str]:
        taken = {column_key(name) for name in vars(self._given).values() if name}
        found = [name for name in _NAMES[role] if name in self._samples and name not in taken]
        return found[:1] if _NAMES[role][0] in found else found

    def _unused(self, besides: str | None) -> list[str]:
        return [n for n in self._samples if n != besides and not _ROW_NUMBER.fullmatch(n)]

    def _guesses(self, role: str, besides: str | None) -> list[str]:
        def mostly(name: str, test: Callable[[str], bool]) -> bool:
            return sum(map(test, self._samples[name])) * 2 > len(self._samples[name])

        if role == "image":
            return [n for n in self._samples if mostly(n, lambda v: is_image(v) and "://" not in v)]
        names = [name for name in self._unused(besides) if self._samples[name]]
        repeating = [n for n in names if len(set(self._samples[n])) < len(self._samples[n]) * 0.7]
        if role == "label":
            return repeating
        labels = [column_key(self._given.label)] if self._given.label else self._named("label")
        names = [n for n in names if n not in labels and mostly(n, _has_letters)]
        names = [name for name in names if name not in repeating] or names
        return [name for name in names if mostly(name, lambda value: " " in value)] or names

    def _refuse_twins(self, key: str) -> None:
        if any(re.fullmatch(re.escape(key) + r"\.\d+", name) for name in self._samples):
            raise DataError(f"{self._path} has two columns called {quoted(key)}. Rename one.")

    def _ambiguous(self, what: str, choices: str) -> DataError:
        names = listing(self._samples, most=12)
        return DataError(f"{self._path} has {what}: {names}. Pass --task {choices}.")


def is_object(head: str) -> bool:
    """Whether a file that begins so is JSON, whatever its name."""
    return bool(re.match(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:', head))


def _has_letters(value: str) -> bool:
    return any(map(str.isalpha, value))
