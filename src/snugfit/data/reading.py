"""The one pass over the user's files, which checks every example and indexes it."""

import contextlib
import os
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from snugfit.data import files, language
from snugfit.data.columns import Sheet
from snugfit.data.files import shown
from snugfit.data.findings import Findings, MalformedError, UnusableError, quoted
from snugfit.data.index import Index, PictureIndex, SpanIndex
from snugfit.data.labels import Labels
from snugfit.data.layout import Form
from snugfit.data.passages import cut_passages
from snugfit.data.records import MakeRoom, Passage, Text, Written
from snugfit.data.rows import Fields, Table
from snugfit.data.tasks import Columns, Task
from snugfit.data.text_files import Span, TextFile, open_text, unix_line_ends
from snugfit.errors import DataError

_CHECK_PIXELS = 32
_BROKEN = "Images left out, since they cannot be read"


class Reader:
    """Each `read` method adds the examples of one file or folder to the end of `index`."""

    def __init__(
        self, root: Path, task: Task, columns: Columns, findings: Findings, make_room: MakeRoom
    ) -> None:
        root = root if os.path.isdir(root) else root.parent
        self._spans, self._pictures = SpanIndex(root), PictureIndex(root)
        self._task, self._columns, self._make_room = task, columns, make_room
        self._chosen = Columns()
        self.index: Index = self._pictures if task is Task.IMAGES else self._spans
        self.findings = findings
        self.labels = Labels()
        self.empty_class_folders: list[Path] = []

    def is_labelled(self, path: Path, form: Form) -> bool:
        """Competitions ship a test set without its labels."""
        if form is Form.CLASS_FOLDERS:
            return bool(files.subfolders(path))
        if self._task is Task.LANGUAGE:
            return True
        sheet = Sheet(path, self._columns, Findings())
        sheet.follow(self._chosen)
        return sheet.has_labels(self._input_column(sheet))

    def read_class_folders(self, root: Path) -> None:
        for entry in files.entries(root):
            if not os.path.isdir(entry):
                self._ignore(entry, "Files ignored, since they lie in no class folder")
                continue
            count = len(self.index)
            self.read_pictures(entry)
            added = len(self.index) - count
            if not added:
                self.empty_class_folders.append(entry)
                continue
            try:
                self.index.labels.extend([self.labels.number(shown(entry.name))] * added)
            except (MalformedError, UnusableError) as error:
                raise DataError(f"The folder {quoted(shown(entry))} {error}.") from None

    def read_pictures(self, folder: Path) -> None:
        for path in files.walk(folder):
            if files.is_image(path):
                self.read_picture(path)
            else:
                self._ignore(path, "Files ignored, since they are not images")

    def read_picture(self, path: Path, row: str = "") -> bool:
        from snugfit.data.images import load_image

        try:
            load_image(path, _CHECK_PIXELS, self._make_room)
            self._pictures.add(path)
        except DataError as error:
            self.findings.skip(_BROKEN, f"{row}: {error}" if row else str(error))
            return False
        return True

    def read_table(self, path: Path, *, with_labels: bool = True) -> None:
        sheet = Sheet(path, self._columns, self.findings)
        sheet.follow(self._chosen)
        table = sheet.table
        if self._task is Task.LANGUAGE and with_labels:
            if sheet.has_dialogues():
                return self._read_rows(table, language.dialogue, None)
            if pair := sheet.exchange():
                return self._read_rows(table, lambda fields: language.exchange(fields, *pair), None)
            text = sheet.passage_column()
            return self._read_rows(table, lambda fields: language.passage(fields, text), None)
        column = self._input_column(sheet)
        label = sheet.column("label", besides=column) if with_labels else None
        is_images = self._task is Task.IMAGES
        if self._chosen == Columns():
            self._chosen = Columns(**{"image" if is_images else "text": column}, label=label)
        if is_images:
            return self._read_picture_rows(table, column, label)
        return self._read_rows(table, lambda fields: _text(fields.get(column)), label)

    def read_plain_text(self, path: Path, passage_characters: int) -> None:
        is_folder = os.path.isdir(path)
        for each in files.walk(path) if is_folder else [path]:
            if is_folder and not files.is_text(each):
                self._ignore(each, "Files ignored, since they are not plain text")
                continue
            file = open_text(each, self.findings)
            self._read_spans(file, cut_passages(file, passage_characters), _passage)

    def read_lines(self, path: Path) -> None:
        file = open_text(path, self.findings)
        self._read_spans(file, file.lines(), _text)

    def _read_spans(
        self, file: TextFile, spans: Iterable[Span], parse: Callable[[str], Written]
    ) -> None:
        self._spans.begin_file(file, parse)
        for span in spans:
            if not span.text.isspace():
                self._spans.add(span, parse(span.text))

    def _read_rows(
        self, table: Table, convert: Callable[[Fields], Written], label_column: str | None
    ) -> None:
        self._spans.begin_file(table.file, lambda text: convert(table.parse(text)))
        for span, fields in table.rows():
            try:
                record = convert(fields)
                if label_column:
                    label = language.text_of(fields.get(label_column), "label")
                    self.index.labels.append(self.labels.number(label))
                self._spans.add(span, record)
            except (MalformedError, UnusableError) as error:
                self._reject(table.file.place(span.line), error)

    def _read_picture_rows(self, table: Table, column: str, label_column: str | None) -> None:
        for span, fields in table.rows():
            place = table.file.place(span.line)
            try:
                name = language.text_of(fields.get(column), "file name").strip()
                if not name or "\0" in name:
                    raise UnusableError("has no file name")
                label = None
                if label_column:
                    label = self.labels.number(language.text_of(fields.get(label_column), "label"))
            except (MalformedError, UnusableError) as error:
                self._reject(place, error)
                continue
            if self.read_picture(_locate(table.file.path, name), place) and label is not None:
                self.index.labels.append(label)

    def _input_column(self, sheet: Sheet) -> str:
        return sheet.column("image" if self._task is Task.IMAGES else "text")

    def _reject(self, place: str, error: MalformedError | UnusableError) -> None:
        if isinstance(error, MalformedError):
            raise DataError(f"{place} {error}.") from None
        self.findings.skip(f"Rows left out, since each {error}", f"{place} {error}.")

    def _ignore(self, path: Path, heading: str) -> None:
        if not files.is_sidecar(path):
            self.findings.count(heading, f"{shown(path)}.")


def _text(value: object) -> Text:
    if not (text := language.text_of(value, "text").strip()):
        raise UnusableError("has no text")
    return Text(unicodedata.normalize("NFC", text), None)


def _passage(text: str) -> Passage:
    return Passage(unix_line_ends(text), is_whole=False)  # the index knows which ends its file


def _locate(table: Path, name: str) -> Path:
    """Beside the table, or in the folders where data sets usually keep their images."""
    # Windows writes backslashes, and macOS stores an accent apart from its letter.
    slashed = name.replace("\\", "/")
    composed, decomposed = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
    spellings = list(dict.fromkeys((name, slashed, composed, decomposed)))
    if not files.is_image(name):
        spellings += [slashed + suffix for suffix in (".jpg", ".png", ".jpeg", ".tif")]
    for folder in ("", table.stem, "images", f"{table.stem}_images"):
        for spelling in spellings:
            with contextlib.suppress(OSError):
                if (path := table.parent / folder / spelling).is_file():
                    return path
    return table.parent / slashed
