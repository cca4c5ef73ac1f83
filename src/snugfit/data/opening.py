"""From a path to a data set: for training, for evaluation, or as inputs to predict."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from snugfit.data import files
from snugfit.data.classes import (
    class_numbers,
    classes_of,
    note_unknown,
    refuse_other_spellings,
    require_classes_to_learn,
    require_known,
)
from snugfit.data.dividing import Splits, divide, divide_as_format_1
from snugfit.data.files import shown
from snugfit.data.findings import Findings
from snugfit.data.fingerprints import is_among
from snugfit.data.index import Positions, Selection
from snugfit.data.layout import CLASS_FOLDERS_HINT, Form, Layout, Split, find_layout, is_table_file
from snugfit.data.reading import Reader
from snugfit.data.records import Dataset, Examples, MakeRoom, no_room_needed
from snugfit.data.tasks import Columns, Task
from snugfit.errors import DataError, OptionError, warn


def open_dataset(
    path: Path,
    task: Task | None,
    columns: Columns,
    *,
    make_room: MakeRoom = no_room_needed,
    passage_characters: int = 2000,
    is_format_1: bool = False,
) -> Dataset:
    """Checks every example, so that a bad one is named before training.

    `is_format_1` gives the splits and the digest with which a run of that format was begun.
    """
    findings = Findings()
    layout = find_layout(path, task, columns, findings)
    if Split.TRAIN not in layout.parts:
        raise DataError(f"{shown(path)} has held-out data, but nothing called train.")
    reader = Reader(path, layout.task, columns, findings, make_room)
    train = _read(reader, layout, Split.TRAIN, passage_characters)
    if layout.task is not Task.LANGUAGE:
        require_classes_to_learn(reader, layout, train)
    validation, test = (
        _read(reader, layout, split, passage_characters)
        if _is_usable(reader, layout, split)
        else train[:0]
        for split in (Split.VALIDATION, Split.TEST)
    )
    given = Splits(train, validation, test)
    if len(validation):
        _note_overlap(reader, given)
    splits = (divide_as_format_1 if is_format_1 else divide)(reader, given, path)
    classes: tuple[str, ...] = ()
    if layout.task is not Task.LANGUAGE:
        offered = classes_of(reader, train)
        require_known(reader, validation, offered, "the training data")
        refuse_other_spellings(reader, test, offered, "the training data")
        classes = classes_of(reader, np.concatenate([splits.train, splits.validation]))
    return _dataset(reader, layout, classes, splits, passage_characters, digests_test=is_format_1)


def open_for_evaluation(
    path: Path,
    task: Task | None,
    columns: Columns,
    classes: Sequence[str],
    *,
    make_room: MakeRoom = no_room_needed,
    passage_characters: int = 2000,
) -> Dataset:
    """`test` is the test split, else the validation split, else all. The others are empty."""
    findings = Findings()
    layout = find_layout(path, task, columns, findings)
    reader = Reader(path, layout.task, columns, findings, make_room)
    usable = (each for each in (Split.TEST, Split.VALIDATION) if _is_usable(reader, layout, each))
    split = next(usable, Split.TRAIN)
    if split not in layout.parts:
        raise DataError(f"{shown(path)} has no examples with labels.")
    test = _read(reader, layout, split, passage_characters)
    if layout.task is not Task.LANGUAGE:
        refuse_other_spellings(reader, test, classes, "the model")
    splits = Splits(test[:0], test[:0], test)
    return _dataset(reader, layout, tuple(classes), splits, passage_characters)


def open_inputs(
    path: Path, task: Task, columns: Columns, *, make_room: MakeRoom = no_room_needed
) -> Examples:
    """Pictures or texts without labels. Each note, and each one left out, is a SnugfitWarning."""
    findings = Findings()
    reader = Reader(path, task, columns, findings, make_room)
    if os.path.isdir(path):
        if task is not Task.IMAGES:
            raise DataError(f"{shown(path)} is a folder. Name a table, or a file of a text a line.")
        reader.read_pictures(path)
    elif files.is_image(path):
        if task is not Task.IMAGES:
            raise DataError(f"{shown(path)} is an image, but the model reads text.")
        reader.read_picture(path)
    elif task is Task.IMAGES or columns.text or is_table_file(path, columns):
        reader.read_table(path, with_labels=False)
    else:
        reader.read_lines(path)
    if not len(reader.index):
        kind = "images" if task is Task.IMAGES else "texts"
        raise DataError(findings.explain(f"{shown(path)} has no {kind} that can be read."))
    for entry in findings.skipped:
        warn(f"Left out: {entry}")
    for note in findings.notes:
        warn(note)
    return Selection(reader.index, np.arange(len(reader.index), dtype=np.uint32), None)


def _read(reader: Reader, layout: Layout, split: Split, passage_characters: int) -> Positions:
    if passage_characters < 1:
        raise OptionError(f"A passage needs a character or more, not {passage_characters}.")
    start = len(reader.index)
    for path in layout.parts[split]:
        if layout.form is Form.CLASS_FOLDERS:
            reader.read_class_folders(path)
        elif layout.form is Form.TABLES:
            reader.read_table(path)
        else:
            reader.read_plain_text(path, passage_characters)
    if len(reader.index) == start:
        hint = f" {CLASS_FOLDERS_HINT}" if layout.form is Form.CLASS_FOLDERS else ""
        message = f"{shown(layout.parts[split][0])} has no examples that can be used.{hint}"
        raise DataError(reader.findings.explain(message))
    return np.arange(start, len(reader.index), dtype=np.uint32)


def _is_usable(reader: Reader, layout: Layout, split: Split) -> bool:
    if split not in layout.parts:
        return False
    first = layout.parts[split][0]
    if reader.is_labelled(first, layout.form):
        return True
    reader.findings.note(f"{shown(first)} is not used, since it has no labels.")
    return False


def _note_overlap(reader: Reader, given: Splits) -> None:
    fingerprints = np.asarray(reader.index.fingerprints, np.uint64)
    is_seen = is_among(fingerprints[given.validation], np.sort(fingerprints[given.train]))
    if is_seen.any():
        first = reader.index.place(int(given.validation[is_seen.argmax()]))
        reader.findings.note(
            f"Validation examples that are also in the training data: {int(is_seen.sum()):,} of "
            f"{len(is_seen):,}, such as {first}."
        )


def _dataset(
    reader: Reader,
    layout: Layout,
    classes: tuple[str, ...],
    splits: Splits,
    passage_characters: int,
    *,
    digests_test: bool = False,
) -> Dataset:
    reader.labels.note_near_misses(reader.findings)
    if classes:
        note_unknown(reader, splits.test, classes)
    labels = class_numbers(reader, classes) if classes else None
    train, validation, test = (Selection(reader.index, positions, labels) for positions in splits)
    hashed = xxhash.xxh3_128(ascii((layout.task.value, classes)).encode())
    for selection in (train, validation, test) if digests_test and test else (train, validation):
        hashed.update(selection.digest())
    return Dataset(
        task=layout.task,
        classes=classes,
        train=train,
        validation=validation,
        test=test,
        passage_characters=passage_characters if layout.form is Form.PLAIN_TEXT else None,
        notes=reader.findings.notes,
        skipped=reader.findings.skipped,
        skipped_count=reader.findings.skipped_count,
        digest=hashed.digest(),
    )
