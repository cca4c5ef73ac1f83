"""What a path holds: which task, in which form, and which files belong to which split."""

import enum
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from snugfit.data import files
from snugfit.data.columns import Sheet, is_object, known_names
from snugfit.data.files import shown
from snugfit.data.findings import Findings, listing
from snugfit.data.rows import column_key
from snugfit.data.tasks import Columns, Task
from snugfit.data.text_files import open_text
from snugfit.errors import DataError

CLASS_FOLDERS_HINT = "Put the images of each class in a folder of its own, like DATA/cat/1.jpg."


class Split(enum.Enum):
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"


class Form(enum.Enum):
    CLASS_FOLDERS = enum.auto()
    TABLES = enum.auto()
    PLAIN_TEXT = enum.auto()  # files, or folders of them


Parts = dict[Split, list[Path]]


@dataclass(frozen=True)
class Layout:
    task: Task
    form: Form
    parts: Parts  # data that is not divided is all TRAIN


_SPLITS = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}


def find_layout(path: Path, task: Task | None, columns: Columns, findings: Findings) -> Layout:
    if not os.path.isdir(path):
        return _file_layout(path, task, columns)
    folders, others = _split_folders(path)
    tables = _tables(path, folders)
    has_classes = _has_class_folders(folders)
    if task is Task.IMAGES or (task is None and has_classes):
        if tables and _prefers_tables(tables, has_classes, columns):
            return Layout(Task.IMAGES, Form.TABLES, _table_parts(path, tables, findings))
        if task is None and any(_split_of(table) for table in tables):
            raise DataError(
                f"{shown(path)} holds both class folders of images and {shown(tables[0].name)}. "
                "Pass --task images, --task text or --task lm."
            )
        _note_unused(others, findings)
        return Layout(Task.IMAGES, Form.CLASS_FOLDERS, folders)

    texts = [entry for entry in files.entries(path) if files.is_text(entry)]
    if task is Task.TEXT and not tables:
        tables = texts  # a spreadsheet saves its tab-separated "Unicode text" as .txt
    if tables:
        found = itertools.islice(filter(files.is_text, files.walk(path)), 2)
        is_corpus = (
            not any(map(_split_of, tables)) and tables[0].parent == path and len(list(found)) > 1
        )
        if task is None and is_corpus:
            raise DataError(
                f"{shown(path)} holds both plain texts and {shown(tables[0].name)}. Name that "
                "file to train on it, or pass --task lm to train on the texts."
            )
        if not (task is Task.LANGUAGE and is_corpus):
            parts = _table_parts(path, tables, findings)
            first = next(parts[split][0] for split in Split if split in parts)
            return Layout(task or Sheet(first, columns, Findings()).task(), Form.TABLES, parts)
    if task is not Task.TEXT and any(map(files.is_text, files.walk(path))):
        return _text_layout(path, texts, task, columns, findings)
    if task is None and any(map(files.is_image, files.walk(path))):
        return Layout(Task.IMAGES, Form.CLASS_FOLDERS, folders)
    wanted = {
        None: "class folders of images, no .csv, .tsv, .jsonl or .json table and no .txt file",
        Task.TEXT: ".csv, .tsv, .jsonl or .json table of texts and labels",
        Task.LANGUAGE: ".txt, .md, .jsonl or .json file",
    }[task]
    names = listing(shown(entry.name) for entry in itertools.islice(files.entries(path), 10_000))
    raise DataError(f"{shown(path)} has no {wanted}. It holds {names or 'nothing'}.")


def is_table_file(path: Path, columns: Columns) -> bool:
    """By its suffix, or else by its first line."""
    if path.suffix.lower() in files.DELIMITED_SUFFIXES + files.JSON_SUFFIXES:
        return True
    with open_text(path, Findings()).reader() as reader:
        head = reader.read(1000)
    cells = re.split(r"[\t,;]", next(iter(head.strip().splitlines()), ""))
    names = {column_key(cell.strip('" ')) for cell in cells}
    return is_object(head) or len(names & known_names(columns)) > 1


def _file_layout(path: Path, task: Task | None, columns: Columns) -> Layout:
    files.open_file(path).close()
    if files.is_image(path):
        raise DataError(f"{shown(path)} is a single image. {CLASS_FOLDERS_HINT}")
    parts = {Split.TRAIN: [path]}
    if task in (Task.IMAGES, Task.TEXT) or columns != Columns() or is_table_file(path, columns):
        return Layout(task or Sheet(path, columns, Findings()).task(), Form.TABLES, parts)
    if task is None and path.suffix.lower() not in files.TEXT_SUFFIXES:
        raise DataError(
            f"The name of {shown(path)} does not say what it holds. Pass --task lm for plain "
            "text, or --task text or --task images for a table."
        )
    return Layout(Task.LANGUAGE, Form.PLAIN_TEXT, parts)


def _text_layout(
    root: Path, texts: list[Path], task: Task | None, columns: Columns, findings: Findings
) -> Layout:
    folders, others = _split_folders(root)
    named = _by_split(texts)
    # The_great_train_robbery.txt, among other books, is not a split.
    is_exact = any(text.stem.lower() == "train" for text in texts)
    if is_exact or (len(named) > 1 and all(map(_split_of, texts))):
        first = _file_layout(next(iter(named.values()))[0], task, columns)
        layout = Layout(first.task, first.form, named)
        unused = [text for text in texts if not _split_of(text)] + files.subfolders(root)
    elif folders.get(Split.TRAIN, [root]) == [root] and texts:
        layout, unused = Layout(Task.LANGUAGE, Form.PLAIN_TEXT, {Split.TRAIN: [root]}), []
    else:
        layout, unused = Layout(Task.LANGUAGE, Form.PLAIN_TEXT, folders), texts + others
    _note_unused(unused, findings)
    return layout


def _split_folders(root: Path) -> tuple[Parts, list[Path]]:
    """The splits' folders and the folders beside them. Without splits, the root is TRAIN."""
    parts: Parts = {}
    folders, others = files.subfolders(root), []
    for folder in folders:
        if split := _SPLITS.get(folder.name.lower()):
            parts.setdefault(split, []).append(folder)
        else:
            others.append(folder)
    # "train" may also be a class, beside "bus" and "car".
    if parts and not others:
        return parts, others
    if Split.TRAIN in parts and (len(parts) > 1 or _is_deeper(parts[Split.TRAIN][0], others)):
        return parts, others
    # As in training_set and test_set. "freight train" is a class, unless it holds classes itself.
    named = _by_split(folders)
    is_clear = len(named) > 1 and all(len(part) == 1 for part in named.values())
    if is_clear and Split.TRAIN in named and _is_deeper(named[Split.TRAIN][0], []):
        return named, [folder for folder in folders if not _split_of(folder)]
    return {Split.TRAIN: [root]}, []


def _is_deeper(train: Path, others: list[Path]) -> bool:
    if len(files.subfolders(train)) < 2 or any(map(files.is_image, files.entries(train))):
        return False
    return not any(map(files.subfolders, others))


def _note_unused(paths: Iterable[Path], findings: Findings) -> None:
    for path in paths:
        findings.count("Ignored, since not named for a split", f"{shown(path)}.")


def _has_class_folders(folders: Parts) -> bool:
    candidates = (each for part in folders.values() for p in part for each in files.subfolders(p))
    filled = (each for each in candidates if any(map(files.is_image, files.walk(each))))
    return len(list(itertools.islice(filled, 2))) == 2


def _tables(root: Path, folders: Parts) -> list[Path]:
    """Those in the root, or else those in the splits' folders."""
    for places in ([root], [folder for part in folders.values() for folder in part]):
        found = [entry for at in places for entry in files.entries(at) if files.is_table(entry)]
        if found:
            return found
    return []


def _prefers_tables(tables: list[Path], has_classes: bool, columns: Columns) -> bool:
    """Beside class folders, a table counts only if it names images and gives their labels."""
    if not has_classes or columns != Columns():
        return True
    named = [t for t in tables if _split_of(t) or t.stem.lower() in ("metadata", "labels")]
    for table in (named or tables)[:3]:
        try:
            sheet = Sheet(table, columns, Findings())
            if sheet.has_images() and sheet.column("label", sheet.column("image")):
                return True
        except DataError:
            if named and table.suffix.lower() != ".json" and _split_of(table):
                raise
    return False


def _split_of(file: Path) -> Split | None:
    """As in train.csv, reviews_test.tsv or train-00001.jsonl."""
    splits = {_SPLITS[word] for word in re.findall("[a-z]+", file.stem.lower()) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def _by_split(paths: list[Path]) -> Parts:
    parts: Parts = {}
    for path in paths:
        if split := _split_of(path):
            parts.setdefault(split, []).append(path)
    return parts


def _table_parts(root: Path, tables: list[Path], findings: Findings) -> Parts:
    parts: Parts = {}
    if tables[0].parent != root:
        for split, folders in _by_split(list(dict.fromkeys(t.parent for t in tables))).items():
            parts[split] = [table for table in tables if table.parent in folders]
    else:
        parts = _by_split(tables)
        rest = [table for table in tables if not _split_of(table)]
        rest = [table for table in rest if table.stem.lower() == "metadata"] or rest
        if Split.TRAIN not in parts and len(rest) == 1:
            parts[Split.TRAIN] = rest
    # The files of a split must be shards: train.csv and train_small.csv may hold the same rows.
    unclear = [
        part
        for part in parts.values()
        if len({re.sub(r"\d+", "0", table.name.lower()) for table in part}) > 1
    ]
    if unclear or not parts:
        names = listing((shown(table.name) for table in (unclear or [tables])[0]), most=6)
        raise DataError(
            f"{shown(root)} holds several tables: {names}. Name the one to use, or keep one "
            "called train, and at most one each called val and test."
        )
    used = {table for part in parts.values() for table in part}
    _note_unused((table for table in tables if table not in used), findings)
    return parts
