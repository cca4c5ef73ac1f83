"""The one pass over the user's files, which checks every example and indexes it."""

import dataclasses
import os
import unicodedata
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from snugfit.data import files, format_1, language
from snugfit.data.classes import Labelled
from snugfit.data.columns import Sheet
from snugfit.data.files import shown
from snugfit.data.findings import Findings, MalformedError, UnusableError, quoted
from snugfit.data.folders import ClassFolder, Split, is_annotation, split_named
from snugfit.data.index import Index, Origin, PictureIndex, SpanIndex
from snugfit.data.labels import Labels, class_name
from snugfit.data.layout import is_class_text
from snugfit.data.leftovers import Leftovers
from snugfit.data.locating import Locator
from snugfit.data.passages import cut_passages
from snugfit.data.records import Passage, Picture, Resources, Text, Written
from snugfit.data.rows import Fields, Rows, Table, TextTable, column_key, text_of
from snugfit.data.samples import embedded_image
from snugfit.data.spill import Spill
from snugfit.data.tasks import Hints, Task
from snugfit.data.text_files import MAX_RECORD_CHARACTERS, Span, TextFile, open_text, unix_line_ends
from snugfit.errors import DataError

_BROKEN = "Images left out, since they cannot be read"


class Reader:
    """Each `read` method adds the examples of one file or folder to the end of `index`."""

    def __init__(
        self, root: Path, task: Task, hints: Hints, findings: Findings, resources: Resources
    ) -> None:
        root, spill = root if os.path.isdir(root) else root.parent, Spill(resources.swap_directory)
        self._spans, self.pictures = SpanIndex(root, spill), PictureIndex(root, spill)
        self._task, self._hints, self._make_room = task, hints, resources.make_room
        self._ignored = set(map(column_key, hints.ignored))
        self._chosen: Hints | None = None  # in the first table
        self._earlier: tuple[str, ...] = ()  # all of its columns
        self.index: Index = self.pictures if task is Task.IMAGES else self._spans
        self.findings, self.labels = findings, Labels(hints)
        self.leftovers = Leftovers(task, is_strict=not hints.is_format_1)
        self.labelled: Labelled | None = None  # once it is known what the labels mean
        self.empty_class_folders: list[Path] = []
        self.declares_classes = False  # the first table, of its label
        self.marked = {split: array("I") for split in Split}  # positions, by their rows' own word

    @property
    def has_pairs(self) -> bool:
        return bool(self._chosen and self._chosen.has_pairs)

    def is_labelled(self, table: Path) -> bool:
        """Competitions ship a test set without its labels."""
        sheet = self._open(table, Findings())
        return sheet.has_labels(self._input_columns(sheet))

    def read_classes(self, folders: Iterable[Path], classes: Iterable[ClassFolder]) -> None:
        for entry in (entry for folder in folders for entry in files.entries(folder)):
            if not os.path.isdir(entry):
                self._ignore(entry, "Files ignored, since they lie in no class folder")
        for folder, name in classes:
            count = len(self.index)
            self.read_folder(folder)
            if not (added := len(self.index) - count):
                self.empty_class_folders.append(folder)
                continue
            try:
                self.index.labels.extend([self.labels.number(shown(name))] * added)
            except (MalformedError, UnusableError) as error:
                raise DataError(f"The folder {quoted(shown(folder))} {error}.") from None

    def read_folder(self, folder: Path) -> None:
        """Each of its files is an example."""
        for path in files.walk(folder):
            is_drawing = path.parent != folder and is_annotation(path.parent.name)
            if is_drawing and not self._hints.is_format_1:
                self._ignore(path, "Files ignored, since they are masks or annotations")
            elif self._task is Task.IMAGES and files.is_image(path):
                self.read_picture(Picture(path, None))
            elif self._task is Task.TEXT and is_class_text(path):
                self._read_whole_text(path)
            else:
                kind = "images" if self._task is Task.IMAGES else "plain text"
                self._ignore(path, f"Files ignored, since they are not {kind}")

    def read_picture(self, picture: Picture, row: str = "") -> bool:
        from snugfit.data.images import check_image

        try:
            self.pictures.add(picture, check_image(picture, self._make_room))
        except DataError as error:
            self.findings.skip(_BROKEN, f"{row}: {error}" if row else str(error))
            return False
        return True

    def read_table(self, path: Path, *, with_labels: bool = True) -> None:
        sheet = self._open(path, self.findings)
        self._earlier = () if self._hints.is_format_1 else self._earlier or sheet.table.names
        if self._task is Task.LANGUAGE and with_labels:
            return self._read_rows(sheet, self._language_shape(sheet), [])
        inputs = self._input_columns(sheet)
        labels = sheet.label_columns(inputs) if with_labels else []
        self.declares_classes |= not self._chosen and any(n in sheet.table.declared for n in labels)
        roles = ("image",) if self._task is Task.IMAGES else ("text", "pair")
        chosen: dict[str, Any] = dict(zip(roles, inputs, strict=False))
        self._chosen = self._chosen or dataclasses.replace(
            Hints(**chosen), label=",".join(labels) or None, has_pairs=len(inputs) > 1
        )
        if self._task is Task.IMAGES:
            return self._read_picture_rows(sheet, inputs[0], labels)
        return self._read_rows(
            sheet, lambda fields: _text(*(fields.pop(name, None) for name in inputs)), labels
        )

    def read_plain_text(self, path: Path, passage_characters: int) -> None:
        is_folder = os.path.isdir(path)
        for each in files.walk(path) if is_folder else [path]:
            is_new_kind = self._hints.is_format_1 and files.is_packed(each)
            if is_folder and (is_new_kind or not files.is_text(each)):
                self._ignore(each, "Files ignored, since they are not plain text")
                continue
            file = open_text(each, self._hints, self.findings)
            self._read_spans(file, cut_passages(file, passage_characters), _passage)

    def read_lines(self, path: Path) -> None:
        file = open_text(path, self._hints, self.findings)
        self._read_spans(file, file.lines(), _text)

    def _open(self, path: Path, findings: Findings) -> Sheet:
        sheet = Sheet(path, self._hints, findings, self._make_room, self._earlier)
        if self._chosen:
            sheet.follow(self._chosen)
        return sheet

    def _language_shape(self, sheet: Sheet) -> Callable[[Fields], Written]:
        hints, roles = self._hints, sheet.dialogue_roles()
        is_dialogue = bool(sheet.has_dialogues() or sheet.exchange())
        if hints.is_format_1 and not sheet.samples.keys() & set(language.TURN_LISTS):
            is_dialogue = not hints.text and format_1.are_dialogues(sheet.samples)
        if not (roles or is_dialogue):
            text, is_chosen = sheet.column("text"), bool(hints.text or hints.is_format_1)
            return lambda fields: language.passage(fields, text, is_chosen=is_chosen)
        dialogue = language.Dialogues(self._ignored, self.findings, roles)
        return (lambda f: dialogue(format_1.cut_down(f))) if hints.is_format_1 else dialogue

    def _read_whole_text(self, path: Path) -> None:
        """No model reads more of a text than a row may have."""
        try:
            file = open_text(path, self._hints, self.findings)
            with file.reader() as reader:
                span = Span(reader.read(MAX_RECORD_CHARACTERS), file.start_bytes, 1)
            if not span.text.strip():
                raise DataError(f"{shown(path)} is empty.")
        except DataError as error:
            return self.findings.skip("Texts left out, since they cannot be read", str(error))
        return self._read_spans(file, [span], _text, unit="")

    def _read_spans(
        self,
        file: TextFile,
        spans: Iterable[Span],
        parse: Callable[[str], Written],
        unit: str = "line",
    ) -> None:
        self._spans.begin_file(file.path, Origin(unit, parse if file.is_plain else None))
        for span in spans:
            if not span.text.isspace():
                self._spans.add(span, parse(span.text))

    def _read_rows(
        self, sheet: Sheet, convert: Callable[[Fields], Written], labels: list[str]
    ) -> None:
        table, take_labels = sheet.table, self._label_taker(sheet, labels)

        def parse(text: str) -> Written:
            assert isinstance(table, TextTable)
            return convert(self._heeded(table.parse(text)))

        is_plain = isinstance(table, TextTable) and table.file.is_plain
        self._spans.begin_file(table.path, Origin(table.unit, parse if is_plain else None))
        for span, fields in self._rows(sheet):
            try:
                record = convert(fields)
                self.index.labels.extend(take_labels(fields))
                self._spans.add(span, record)
            except (MalformedError, UnusableError) as error:
                self._reject(table, span, error)

    def _read_picture_rows(self, sheet: Sheet, column: str, labels: list[str]) -> None:
        table, take_labels = sheet.table, self._label_taker(sheet, labels)
        if not self._hints.is_format_1:
            sheet.locator.follow(sheet.samples[column])
        for span, fields in self._rows(sheet):
            place = f"{shown(table.path)}, {table.unit} {span.line}"
            try:
                picture = _picture(fields.pop(column, None), sheet.locator, place)
                numbers = take_labels(fields)
            except (MalformedError, UnusableError) as error:
                self._reject(table, span, error)
                continue
            if self.read_picture(picture, "" if picture.data else place):
                self.index.labels.extend(numbers)

    def _rows(self, sheet: Sheet) -> Rows:
        """Notes the split of each that becomes an example."""
        column = sheet.split_column()
        for span, fields in sheet.table.rows():
            split = column and split_named(str(fields.pop(column, "")))
            position = len(self.index)
            yield span, self._heeded(fields)
            if split and len(self.index) > position:
                self.marked[split].append(position)

    def _heeded(self, fields: Fields) -> Fields:
        for name in self._ignored:
            fields.pop(name, None)
        return fields

    def _label_taker(self, sheet: Sheet, labels: list[str]) -> Callable[[Fields], list[int]]:
        """It finishes a row, and returns its label's number if it is to have one."""
        written = {value.lower() for name in labels for value in sheet.samples[name]}
        has_zeros = bool(written & {"0", "0.0", "false"})

        def take(fields: Fields) -> list[int]:
            values = [fields.pop(name, None) for name in labels]
            self.leftovers.check(fields)
            if len(values) > 1:
                values = [_flagged(labels, values, has_zeros)]
            return [self.labels.number(value) for value in values]

        return take

    def _input_columns(self, sheet: Sheet) -> list[str]:
        return [sheet.column("image")] if self._task is Task.IMAGES else sheet.text_columns()

    def _reject(self, table: Table, span: Span, error: MalformedError | UnusableError) -> None:
        entry = f"{shown(table.path)}, {table.unit} {span.line} {error}."
        if isinstance(error, MalformedError):
            raise DataError(entry) from None
        self.findings.skip(f"Rows left out, since each {error}", entry)
        if table.unit == "row" and table.names:
            self.findings.advice.setdefault(
                "In a workbook, merged cells have their value only in the first, and a formula "
                "has one only once a spreadsheet has saved it."
            )

    def _ignore(self, path: Path, heading: str) -> None:
        if not files.is_sidecar(path):
            self.findings.count(heading, f"{shown(path)}.")


def _text(*values: object) -> Text:
    """One, or a pair."""
    text, *pair = (unicodedata.normalize("NFC", text_of(v, "text").strip()) for v in values)
    if not text:
        raise UnusableError("has no text")
    return Text(text, None, *pair)


def _passage(text: str) -> Passage:
    return Passage(unix_line_ends(text), is_whole=False)  # the index knows which ends its file


def _flagged(columns: list[str], values: list[object], has_zeros: bool) -> list[str]:
    """The classes whose columns have a 1. An empty cell is a 0, unless its row is unlabelled."""
    flags = [class_name(text_of(value, "label")).lower() for value in values]
    if (has_zeros and not any(flags)) or "-1" in flags:
        raise UnusableError("has no label")
    if odd := set(flags) - {"0", "1", "true", "false", ""}:
        raise MalformedError(f"has {quoted(min(odd))} in a class's column, which takes 0 and 1")
    return [name for name, flag in zip(columns, flags, strict=True) if flag in ("1", "true")]


def _picture(value: object, locator: Locator, place: str) -> Picture:
    if data := embedded_image(value):
        return Picture(Path(place), None, data)
    name = text_of(value.get("path") if isinstance(value, dict) else value, "file name").strip()
    if not name or "\0" in name:
        raise UnusableError("has no file name")
    return Picture(locator.locate(name), None)
