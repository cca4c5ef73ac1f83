"""The classes that a model learns, and each example's place among them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from snugfit.data.files import shown
from snugfit.data.findings import listing, quoted
from snugfit.data.index import Positions
from snugfit.data.labels import class_name, loosely, ordered
from snugfit.data.layout import CLASS_FOLDERS_HINT, Form, Layout, Split
from snugfit.data.reading import Reader
from snugfit.errors import DataError

ClassNumbers = NDArray[np.uint32]  # for each example of an index


def classes_of(reader: Reader, positions: Positions) -> tuple[str, ...]:
    names = list(reader.labels.numbers)
    counts = np.bincount(np.asarray(reader.index.labels, np.uint32)[positions])
    return ordered(names[number] for number in np.flatnonzero(counts))


def class_numbers(reader: Reader, classes: Sequence[str]) -> ClassNumbers:
    """A label that is not among the classes gets the number after theirs."""
    places = {class_name(name): place for place, name in reversed(list(enumerate(classes)))}
    table = np.array([places.get(name, len(classes)) for name in reader.labels.numbers], np.uint32)
    numbers: ClassNumbers = table[np.asarray(reader.index.labels, np.uint32)]
    return numbers


def require_classes_to_learn(reader: Reader, layout: Layout, train: Positions) -> None:
    """Before any other split is read."""
    if reader.empty_class_folders:
        folder = shown(reader.empty_class_folders[0])
        message = f"The class folder {folder} holds no images that can be read. Fill or remove it."
        raise DataError(reader.findings.explain(message))
    classes = classes_of(reader, train)
    if len(classes) < 2:
        hint = f" {CLASS_FOLDERS_HINT}" if layout.form is Form.CLASS_FOLDERS else ""
        raise DataError(
            reader.findings.explain(
                f"{shown(layout.parts[Split.TRAIN][0])} has only the class {quoted(classes[0])}, "
                f"and training needs two classes or more.{hint}"
            )
        )
    counts = np.bincount(class_numbers(reader, classes)[train])
    if rare := [name for name, count in zip(classes, counts, strict=True) if count == 1]:
        reader.findings.note(f"Classes with a single example: {listing(rare)}.")


def require_known(reader: Reader, positions: Positions, classes: Sequence[str], owner: str) -> None:
    if len(unknown := _unknown(reader, positions, classes)):
        raise _not_a_class(reader, int(unknown[0]), classes, owner)


def refuse_other_spellings(
    reader: Reader, positions: Positions, classes: Sequence[str], owner: str
) -> None:
    """A new class can be scored, as wrong. A misspelt one, or nothing but new ones, cannot."""
    unknown = _unknown(reader, positions, classes)
    near = set(map(loosely, classes))
    is_near = np.array([loosely(name) in near for name in reader.labels.numbers])
    if len(unknown) < len(positions):
        unknown = unknown[is_near[np.asarray(reader.index.labels, np.uint32)[unknown]]]
    require_known(reader, unknown, classes, owner)


def note_unknown(reader: Reader, positions: Positions, classes: Sequence[str]) -> None:
    if len(unknown := _unknown(reader, positions, classes)):
        reader.findings.note(
            f"The model has no class for {listing(classes_of(reader, unknown))}, since it is not "
            f"trained on any. Such examples count as wrong: {len(unknown):,} of "
            f"{len(positions):,}, such as {reader.index.place(int(unknown[0]))}."
        )


def _unknown(reader: Reader, positions: Positions, classes: Sequence[str]) -> Positions:
    unknown: Positions = positions[class_numbers(reader, classes)[positions] == len(classes)]
    return unknown


def _not_a_class(reader: Reader, position: int, classes: Sequence[str], owner: str) -> DataError:
    name = list(reader.labels.numbers)[reader.index.labels[position]]
    near = [each for each in classes if loosely(each) == loosely(name)]
    hint = f"Is it {quoted(near[0])}?" if near else f"Those are {listing(classes, most=8)}."
    return DataError(
        f"{reader.index.place(position)} has the label {quoted(name)}, which is not among the "
        f"classes of {owner}. {hint}"
    )
