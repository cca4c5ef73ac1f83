"""What a path holds: which task, in which form, and which files belong to which split."""

import enum
import itertools
import os
import re
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.data import files
from snugfit.data.columns import Sheet, known_names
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
        tables = _tables(root, folders)
        has_classes = _has_class_folders(folders)
        if task is Task.IMAGES or (task is None and has_classes):
            if tables and self._prefers_tables(tables, has_classes):
                return Layout(Task.IMAGES, Form.TABLES, self._table_parts(root, tables))
            if task is None and any(split_of(table) for table in tables):
                raise DataError(
                    f"{shown(root)} holds both class folders of images and "
                    f"{shown(tables[0].name)}. Pass --task images, --task text or --task lm."
                )
            return self._of_classes(root, Task.IMAGES, files.is_image)

        texts = [entry for entry in files.entries(root) if files.is_text(entry)]
        if task is Task.TEXT and not tables:
            if len(files.subfolders(root)) > bool(texts):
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
            return Layout(task or self._sheet(path).task(), Form.TABLES, parts)
        if task is None and files.suffix_of(path) not in files.TEXT_SUFFIXES:
            raise DataError(
                f"The name of {shown(path)} does not say what it holds. Pass --task lm for plain "
                "text, or --task text or --task images for a table."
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
        parts = self._table_parts(root, tables)
        first = next(parts[split][0] for split in Split if split in parts)
        return Layout(self.task or self._sheet(first).task(), Form.TABLES, parts)

    def _of_texts(self, root: Path, texts: list[Path]) -> Layout:
        folders, others = split_folders(root)
        named = by_split(texts)
        # The_great_train_robbery.txt, among other books, is not a split.
        is_exact = any(files.stem_of(text) == "train" for text in texts)
        if is_exact or (len(named) > 1 and all(map(split_of, texts))):
            first = self._of_file(next(iter(named.values()))[0])
            layout = Layout(first.task, first.form, named)
            unused = [text for text in texts if not split_of(text)] + files.subfolders(root)
        elif folders.get(Split.TRAIN, [root]) == [root] and texts:
            layout, unused = Layout(Task.LANGUAGE, Form.PLAIN_TEXT, {Split.TRAIN: [root]}), []
        elif self.task is None and self._has_text_classes(root, folders):
            return self._of_classes(root, Task.TEXT, is_class_text)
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

    def _prefers_tables(self, tables: list[Path], has_classes: bool) -> bool:
        """Beside class folders, a table counts only if it names images and gives their labels."""
        if not has_classes or self.hints.columns:
            return True
        named = [t for t in tables if split_of(t) or files.stem_of(t) in ("metadata", "labels")]
        for table in (named or tables)[:3]:
            try:
                sheet = self._sheet(table)
                if sheet.has_images() and sheet.label_columns([sheet.column("image")]):
                    return True
            except DataError:
                if named and files.suffix_of(table) != ".json" and split_of(table):
                    raise
        return False

    def _table_parts(self, root: Path, tables: list[Path]) -> Parts:
        parts: Parts = {}
        if tables[0].parent != root:
            for split, folders in by_split(dict.fromkeys(t.parent for t in tables)).items():
                parts[split] = [table for table in tables if table.parent in folders]
        else:
            parts = by_split(tables)
            rest = [table for table in tables if not split_of(table)]
            rest = [table for table in rest if files.stem_of(table) == "metadata"] or rest
            if Split.TRAIN not in parts and (len(rest) == 1 or _are_numbered_shards(rest)):
                parts[Split.TRAIN] = rest
        # The files of a split must be shards: train.csv and train_small.csv may hold the same rows.
        unclear = [part for part in parts.values() if not _are_shards(part)]
        if unclear or not parts:
            names = listing((shown(table.name) for table in (unclear or [tables])[0]), most=6)
            raise DataError(
                f"{shown(root)} holds several tables: {names}. Name the one to use, or keep one "
                "called train, and at most one each called val and test."
            )
        used = {table for part in parts.values() for table in part}
        note_unused((table for table in tables if table not in used), self.findings)
        return parts


def _are_shards(tables: list[Path]) -> bool:
    return len({re.sub(r"\b[0-9a-f]{16,}\b|\d+", "0", t.name.lower()) for t in tables}) == 1


def _are_numbered_shards(tables: list[Path]) -> bool:
    """As programs number them, where a person may keep data_v1.csv beside data_v2.csv."""
    return _are_shards(tables) and all(re.search(r"\b00\d\d", table.name) for table in tables)


def _has_class_folders(folders: Parts) -> bool:
    candidates = (each for part in folders.values() for p in part for each in files.subfolders(p))
    filled = (each for each in candidates if any(map(files.is_image, files.walk(each))))
    return len(list(itertools.islice(filled, 2))) == 2


def _tables(root: Path, folders: Parts) -> list[Path]:
    """Those in the root, or else those in the splits' folders."""
    for places in ([root], [folder for part in folders.values() for folder in part]):
        found = [entry for at in places for entry in files.entries(at) if files.is_table(entry)]
        if found := [entry for entry in found if not os.path.isdir(entry)]:
            return found
    return []
