"""From a path to a data set: for training, for evaluation, or as inputs to predict."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.data import files
from snugfit.data.files import shown
from snugfit.data.findings import Findings, listing, quoted
from snugfit.data.index import Index, Selection
from snugfit.data.labels import class_name, loosely, ordered
from snugfit.data.layout import CLASS_FOLDERS_HINT, Form, Layout, Split, find_layout, is_table_file
from snugfit.data.reading import Reader
from snugfit.data.records import Dataset, Examples, MakeRoom, no_room_needed
from snugfit.data.splitting import hold_out
from snugfit.data.tasks import Columns, Task
from snugfit.errors import DataError, OptionError, warn

Positions = NDArray[np.uint32]


def open_dataset(
    path: Path,
    task: Task | None,
    columns: Columns,
    *,
    make_room: MakeRoom = no_room_needed,
    passage_characters: int = 2000,
) -> Dataset:
    """Checks every example, so that a bad one is named before training."""
    findings = Findings()
    layout = find_layout(path, task, columns, findings)
    if Split.TRAIN not in layout.parts:
        raise DataError(f"{shown(path)} has held-out data, but nothing called train.")
    reader = Reader(path, layout.task, columns, findings, make_room)
    train = _read(reader, layout, Split.TRAIN, passage_characters)
    classes = _training_classes(reader, layout)
    held = [
        _read(reader, layout, split, passage_characters)
        for split in (Split.VALIDATION, Split.TEST)
        if _is_usable(reader, layout, split)
    ]
    labels = _renumber(reader, classes, "the training data") if classes else None
    if held:
        _note_overlap(reader.index, train, np.concatenate(held), findings)
    else:
        is_held = _choose_held_out(reader.index, labels, path, findings)
        train, held = train[~is_held], [train[is_held]]
    return _dataset(reader, layout.task, classes, labels, [train, *held])


def open_for_evaluation(
    path: Path,
    task: Task | None,
    columns: Columns,
    classes: Sequence[str],
    *,
    make_room: MakeRoom = no_room_needed,
    passage_characters: int = 2000,
) -> Dataset:
    """`held_out` is the test split, else the validation split, else all. `train` is empty."""
    findings = Findings()
    layout = find_layout(path, task, columns, findings)
    reader = Reader(path, layout.task, columns, findings, make_room)
    usable = (each for each in (Split.TEST, Split.VALIDATION) if _is_usable(reader, layout, each))
    split = next(usable, Split.TRAIN)
    if split not in layout.parts:
        raise DataError(f"{shown(path)} has no examples with labels.")
    held = _read(reader, layout, split, passage_characters)
    if layout.task is Task.LANGUAGE:
        return _dataset(reader, layout.task, (), None, [held[:0], held])
    labels = _renumber(reader, classes, "the model")
    return _dataset(reader, layout.task, tuple(classes), labels, [held[:0], held])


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


def _training_classes(reader: Reader, layout: Layout) -> tuple[str, ...]:
    if layout.task is Task.LANGUAGE:
        return ()
    if reader.empty_class_folders:
        folder = shown(reader.empty_class_folders[0])
        message = f"The class folder {folder} holds no images that can be read. Fill or remove it."
        raise DataError(reader.findings.explain(message))
    counts = np.bincount(np.array(reader.index.labels), minlength=len(reader.labels.numbers))
    classes = ordered(name for name, number in reader.labels.numbers.items() if counts[number])
    if len(classes) < 2:
        hint = f" {CLASS_FOLDERS_HINT}" if layout.form is Form.CLASS_FOLDERS else ""
        raise DataError(
            reader.findings.explain(
                f"{shown(layout.parts[Split.TRAIN][0])} has only the class {quoted(classes[0])}, "
                f"and training needs two classes or more.{hint}"
            )
        )
    if rare := [name for name in classes if counts[reader.labels.numbers[name]] == 1]:
        reader.findings.note(f"Classes with a single example to train on: {listing(rare)}.")
    return classes


def _renumber(reader: Reader, classes: Sequence[str], owner: str) -> NDArray[np.uint32]:
    """Each example's label as a place in `classes`."""
    places = {class_name(name): place for place, name in reversed(list(enumerate(classes)))}
    unknown = len(classes)
    table = np.array([places.get(name, unknown) for name in reader.labels.numbers], np.uint32)
    labels: NDArray[np.uint32] = table[np.asarray(reader.index.labels, np.uint32)]
    if (labels == unknown).any():
        position = int(np.argmax(labels == unknown))
        name = list(reader.labels.numbers)[reader.index.labels[position]]
        near = [each for each in classes if loosely(each) == loosely(name)]
        hint = f"Is it {quoted(near[0])}?" if near else f"Those are {listing(classes, most=8)}."
        raise DataError(
            f"{reader.index.place(position)} has the label {quoted(name)}, which is not among the "
            f"classes of {owner}. {hint}"
        )
    return labels


def _choose_held_out(
    index: Index, labels: NDArray[np.uint32] | None, path: Path, findings: Findings
) -> NDArray[np.bool_]:
    classes = np.zeros(len(index), np.uint32) if labels is None else labels
    is_held = hold_out(np.asarray(index.contents, np.uint64), classes)
    if is_held.any():
        return is_held
    is_held = hold_out(np.arange(len(index), dtype=np.uint64), classes)
    if not is_held.any():
        lack = "gives only one example" if labels is None else "has no class with two examples"
        message = f"{shown(path)} {lack}, so none can be held out for testing. Add more data."
        raise DataError(findings.explain(message))
    findings.note(
        "The examples are copies of one another, so the held-out ones are also trained on, and "
        "their scores will flatter the model."
    )
    return is_held


def _note_overlap(index: Index, train: Positions, held: Positions, findings: Findings) -> None:
    contents = np.asarray(index.contents, np.uint64)
    trained, tested = np.sort(contents[train]), contents[held]
    is_seen = trained[np.searchsorted(trained, tested).clip(max=len(trained) - 1)] == tested
    if is_seen.any():
        findings.note(
            f"Held-out examples that are also in the training data: {int(is_seen.sum()):,} of "
            f"{len(held):,}, such as {index.place(int(held[is_seen.argmax()]))}."
        )


def _dataset(
    reader: Reader,
    task: Task,
    classes: tuple[str, ...],
    labels: NDArray[np.uint32] | None,
    splits: list[Positions],
) -> Dataset:
    reader.labels.note_near_misses(reader.findings)
    selections = [Selection(reader.index, positions, labels) for positions in splits]
    hashed = xxhash.xxh3_128(ascii((task.value, classes)).encode())
    for selection in selections:
        hashed.update(selection.digest())
    return Dataset(
        task=task,
        classes=classes,
        train=selections[0],
        held_out=selections[1],
        test=selections[2] if len(selections) > 2 else None,
        notes=reader.findings.notes,
        skipped=reader.findings.skipped,
        skipped_count=reader.findings.skipped_count,
        digest=hashed.digest(),
    )
