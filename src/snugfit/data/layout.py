"""What a path holds: which task, in which form, and which files belong to which split."""

import enum
import itertools
import os
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.data import files
from snugfit.data.column_names import known_names
from snugfit.data.columns import Sheet
from snugfit.data.files import shown
from snugfit.data.findings import Findings, listing
from snugfit.data.folders import (
    ClassFolder,
    ClassFolders,
    IsExample,
    Parts,
    Split,
    by_split,
    note_unused,
    split_folders,
    split_of,
    unwrapped,
)
from snugfit.data.records import MakeRoom
from snugfit.data.rows import column_key
from snugfit.data.table_files import find_tables, table_parts
from snugfit.data.table_tasks import task_of
from snugfit.data.tables import is_object
from snugfit.data.tasks import Hints, Task
from snugfit.data.text_files import open_text
from snugfit.errors import DataError

_CLASS_FOLDERS_HINTS = {
    Task.IMAGES: "Put the images of each class in a folder of its own, like DATA/cat/1.jpg.",
    Task.TEXT: "Put the texts of each class in a folder of its own, like DATA/spam/1.txt.",
}
_TABLES = "table (.csv, .tsv, .jsonl, .json, .xlsx, .parquet or .arrow)"

# Folders of longer texts than this are taken for a corpus, as of books.
_CLASSIFIED_BYTES = 32_000


class Form(enum.Enum):
    CLASS_FOLDERS = enum.auto()
    TABLES = enum.auto()
    PLAIN_TEXT = enum.auto()  # files, or folders of them


@dataclass(frozen=True)
class Layout:
    task: Task
    form: Form
    parts: Parts  # data that is not divided is all TRAIN
    classes: dict[Split, list[ClassFolder]] = field(default_factory=dict)

    @property
    def hint(self) -> str:
        """For a message that says that there are too few examples."""
        return f" {_CLASS_FOLDERS_HINTS[self.task]}" if self.form is Form.CLASS_FOLDERS else ""

    def place(self, split: Split) -> str:
        return shown(self.parts[split][0])


def is_class_text(path: Path) -> bool:
    """Mail and news are often saved under their numbers."""
    return files.is_text(path) or not (path.suffix or files.is_sidecar(path))


def is_table_file(path: Path, hints: Hints) -> bool:
    """By its suffix, or else by its first line."""
    if files.suffix_of(path) in files.TABLE_SUFFIXES:
        return True
    with open_text(path, hints, Findings()).reader() as reader:
        head = reader.read(1000)
    cells = re.split(r"[\t,;]", next(iter(head.strip().splitlines()), ""))
    names = {column_key(cell.strip('" ')) for cell in cells}
    return is_object(head) or len(names & known_names(hints)) > 1


@dataclass(frozen=True)
class Survey:
    task: Task | None
    hints: Hints
    findings: Findings
    make_room: MakeRoom

    def layout(self, path: Path) -> Layout:
        if not os.path.isdir(path):
            return self._of_file(path)
        task, root = self.task, path if self.hints.class_depth else unwrapped(path)
        folders, _ = split_folders(root)
        tables = find_tables(root, folders, self.hints, self.findings)
        has_classes = _has_class_folders(folders)
        if task is Task.IMAGES or (task is None and has_classes):
            if tables and self._prefers_tables(tables, has_classes):
                return Layout(
                    Task.IMAGES, Form.TABLES, table_parts(root, tables, self.hints, self.findings)
                )
            if task is None and any(split_of(table) for table in tables):
                raise DataError(
                    f"{shown(root)} holds both class folders of images and "
                    f"{shown(tables[0].name)}. Pass --task images, --task text or --task lm."
                )
            return self._of_classes(root, Task.IMAGES, files.is_image)

        if task is None and tables and self._lists_images(root, tables):
            return Layout(
                Task.IMAGES, Form.TABLES, table_parts(root, tables, self.hints, self.findings)
            )

        texts = [entry for entry in files.entries(root) if files.is_text(entry)]
        if task is Task.TEXT and not tables:
            if len(files.subfolders(root)) > bool(texts) and not by_split(texts):
                return self._of_classes(root, task, is_class_text)
            tables = texts  # a spreadsheet saves its tab-separated "Unicode text" as .txt
        if tables and (layout := self._of_tables(root, tables)):
            return layout
        if task is not Task.TEXT and any(map(files.is_text, files.walk(root))):
            return self._of_texts(root, texts)
        if task is None and any(map(files.is_image, files.walk(root))):
            return self._of_classes(root, Task.IMAGES, files.is_image)
        wanted = {
            None: f"class folders, no {_TABLES} and no .txt file",
            Task.TEXT: f"class folders, and no {_TABLES} of texts and labels",
            Task.LANGUAGE: f".txt or .md file, and no {_TABLES}",
        }[task]
        names = listing(
            shown(entry.name) for entry in itertools.islice(files.entries(root), 10_000)
        )
        is_nested = any(map(files.is_table, itertools.islice(files.walk(root), 10_000)))
        advice = " Name the folder that holds the tables." if is_nested else ""
        raise DataError(f"{shown(root)} has no {wanted}. It holds {names or 'nothing'}.{advice}")

    def _sheet(self, path: Path) -> Sheet:
        return Sheet(path, self.hints, Findings(), self.make_room)

    def _of_file(self, path: Path) -> Layout:
        files.open_file(path).close()
        if files.is_image(path):
            raise DataError(f"{shown(path)} is a single image. {_CLASS_FOLDERS_HINTS[Task.IMAGES]}")
        task, parts = self.task, {Split.TRAIN: [path]}
        if (
            task in (Task.IMAGES, Task.TEXT)
            or self.hints.columns
            or is_table_file(path, self.hints)
        ):
            return Layout(task or task_of(self._sheet(path), self.hints), Form.TABLES, parts)
        if task is None and files.suffix_of(path) not in files.TEXT_SUFFIXES:
            raise DataError(
                f"The name of {shown(path)} does not say what it holds. Pass --task lm for plain "
                "text, or --task text or --task images for a table."
            )
        if task is None and _has_labelled_lines(path, self.hints):
            raise DataError(
                f"Each line of {shown(path)} seems to end in a label. Pass --task text to learn "
                "those, or --task lm to learn the lines."
            )
        return Layout(Task.LANGUAGE, Form.PLAIN_TEXT, parts)

    def _of_classes(self, root: Path, task: Task, is_example: IsExample) -> Layout:
        found = ClassFolders(root, self.hints.class_depth, is_example)
        note_unused(found.unused, self.findings)
        return Layout(task, Form.CLASS_FOLDERS, found.parts or {Split.TRAIN: [root]}, found.classes)

    def _of_tables(self, root: Path, tables: list[Path]) -> Layout | None:
        """None if they only lie beside the texts that are to be learned."""
        found = itertools.islice(filter(files.is_text, files.walk(root)), 2)
        is_corpus = not any(map(split_of, tables)) and tables[0].parent == root
        if is_corpus and len(list(found)) > 1 and self.task is not Task.TEXT:
            if self.task:
                return None
            raise DataError(
                f"{shown(root)} holds both plain texts and {shown(tables[0].name)}. Name that "
                "file to train on it, or pass --task lm to train on the texts."
            )
        parts = table_parts(root, tables, self.hints, self.findings)
        first = next(parts[split][0] for split in Split if split in parts)
        return Layout(self.task or task_of(self._sheet(first), self.hints), Form.TABLES, parts)

    def _of_texts(self, root: Path, texts: list[Path]) -> Layout:
        folders, others = split_folders(root)
        named = by_split(texts)
        labels = [text for text in texts if re.search(r"(^|[_.-])labels?$", files.stem_of(text))]
        if self.task is None and labels:
            raise DataError(
                f"{shown(labels[0])} seems to hold labels. To learn them, put each beside its text "
                "in a table. To learn all of the files as texts, pass --task lm."
            )
        # The_great_train_robbery.txt, among other books, is not a split.
        is_exact = any(files.stem_of(text) == "train" for text in texts)
        if is_exact or (len(named) > 1 and all(map(split_of, texts))):
            first = self._of_file(next(iter(named.values()))[0])
            layout = Layout(first.task, first.form, named)
            unused = [text for text in texts if not split_of(text)] + files.subfolders(root)
        elif self.task is None and len(texts) < 3 and self._has_text_classes(root, folders):
            return self._of_classes(root, Task.TEXT, is_class_text)
        elif folders.get(Split.TRAIN, [root]) == [root] and texts:
            layout, unused = Layout(Task.LANGUAGE, Form.PLAIN_TEXT, {Split.TRAIN: [root]}), []
        else:
            layout, unused = Layout(Task.LANGUAGE, Form.PLAIN_TEXT, folders), texts + others
        note_unused(unused, self.findings)
        return layout

    def _has_text_classes(self, root: Path, folders: Parts) -> bool:
        """They surely are if each split has the same folders."""
        levels = [files.subfolders(folder) for part in folders.values() for folder in part]
        names = [{inner.name for inner in level} for level in levels]
        if len(names[0]) < 2:
            return False
        if len(names) > 1 and len(set.intersection(*names)) > 1:
            return True
        texts = (filter(files.is_text, files.walk(folder)) for folder in levels[0][:20])
        sample = [path for some in texts for path in itertools.islice(some, 20) if path.exists()]
        are_plain = bool(sample) and all(files.suffix_of(path) == ".txt" for path in sample)
        which = listing(map(shown, sorted(names[0])))
        if are_plain and statistics.median(p.stat().st_size for p in sample) < _CLASSIFIED_BYTES:
            raise DataError(
                f"{shown(root)} has texts in the folders {which}. Pass --task text if those are "
                "classes, or --task lm to learn the texts themselves."
            )
        self.findings.note(
            f"The names of the folders {which} are not learned. --task text makes them classes."
        )
        return False

    def _lists_images(self, root: Path, tables: list[Path]) -> bool:
        """By their names alone, with no suffix."""
        firsts = (next(files.walk(folder), "") for folder in files.subfolders(root))
        if self.hints.columns or not any(map(files.is_image, firsts)):
            return False
        return not self._sheet(tables[0]).named("text") and self._prefers_tables(tables, True)

    def _prefers_tables(self, tables: list[Path], has_classes: bool) -> bool:
        """Beside class folders, a table counts only if it names images and gives their labels."""
        if not has_classes or self.hints.columns:
            return True
        named = [t for t in tables if split_of(t) or files.stem_of(t) in ("metadata", "labels")]
        for table in sorted(named or tables, key=lambda t: split_of(t) is not Split.TRAIN)[:3]:
            try:
                sheet = self._sheet(table)
                # A run of format 1 knew images only by their suffixes.
                has_images = sheet.has_images() if self.hints.is_format_1 else sheet.naming_images()
                if has_images and sheet.label_columns([sheet.column("image")]):
                    return True
            except DataError:
                if named and files.suffix_of(table) != ".json" and split_of(table) is Split.TRAIN:
                    raise
        return False


def _has_class_folders(folders: Parts) -> bool:
    candidates = (each for part in folders.values() for p in part for each in files.subfolders(p))
    filled = (each for each in candidates if any(map(files.is_image, files.walk(each))))
    return len(list(itertools.islice(filled, 2))) == 2


def _has_labelled_lines(path: Path, hints: Hints) -> bool:
    """Whether each ends in one of a few words, after a tab or a semicolon."""
    with open_text(path, hints, Findings()).reader() as reader:
        lines = reader.read(10_000).splitlines()[:-1]
    ends = [re.search(r"[\t;]([\w-]+)$", line.strip()) for line in lines if line.strip()]
    labels = [end[1] for end in ends if end]
    return len(labels) == len(ends) and 1 < len(set(labels)) <= len(labels) / 2
