"""From a path to a data set: for training, for evaluation, or as inputs to predict."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from snugfit.data import files
from snugfit.data.classes import Labelled
from snugfit.data.dividing import Splits, divide, divide_as_format_1
from snugfit.data.files import shown
from snugfit.data.findings import Findings
from snugfit.data.fingerprints import is_among
from snugfit.data.folders import Split
from snugfit.data.index import Positions, Selection
from snugfit.data.layout import Form, Layout, Survey, is_table_file
from snugfit.data.pixel_range import find_pixel_range
from snugfit.data.reading import Reader
from snugfit.data.records import Dataset, Examples, Picture, Resources
from snugfit.data.tasks import Hints, Labelling, Task
from snugfit.errors import DataError, OptionError, warn

_NONE: Positions = np.zeros(0, np.uint32)
_USUAL = Resources()


def open_dataset(
    path: Path,
    task: Task | None,
    hints: Hints,
    *,
    resources: Resources = _USUAL,
    passage_characters: int = 2000,
) -> Dataset:
    """Checks every example, so that a bad one is named before training."""
    data = _Opening(path, task, hints, resources, passage_characters)
    layout, reader = data.layout, data.reader
    if Split.TRAIN not in layout.parts:
        raise DataError(f"{shown(path)} has held-out data, but nothing called train.")
    train, offered = data.own_part(data.read(Split.TRAIN)), tuple[str, ...]()
    if labelled := data.settle_labels(Split.TRAIN, train):
        if reader.empty_class_folders:
            folder, kind = shown(reader.empty_class_folders[0]), _KINDS[layout.task]
            message = f"The class folder {folder} holds no {kind} that can be read."
            raise DataError(reader.findings.explain(f"{message} Fill or remove it."))
        train = labelled.with_labels(train)
        labelled.require_teaching(train, layout.place(Split.TRAIN), layout.hint)
        offered = labelled.classes_of(train)
    validation, test = (data.held_out(split, offered) for split in (Split.VALIDATION, Split.TEST))
    given = Splits(train, validation, test)
    if len(validation):
        _note_overlap(reader, given)
    splits = (divide_as_format_1 if hints.is_format_1 else divide)(reader, given, path)
    if not labelled:
        return data.dataset((), splits)
    labelled.require_known(validation, offered, "the training data")
    labelled.refuse_other_spellings(test, offered, "the training data")
    return data.dataset(labelled.classes_of(np.concatenate(splits[:2])), splits)


def open_for_evaluation(
    path: Path,
    task: Task | None,
    hints: Hints,
    classes: Sequence[str],
    *,
    resources: Resources = _USUAL,
    passage_characters: int = 2000,
) -> Dataset:
    """`test` is the test split, else the validation split, else all. The others are empty."""
    data = _Opening(path, task, hints, resources, passage_characters)
    for split in (Split.TEST, Split.VALIDATION, Split.TRAIN):
        if len(test := data.held_out(split, classes)):
            break
    else:
        raise DataError(data.reader.findings.explain(f"{shown(path)} has no examples with labels."))
    if labelled := data.reader.labelled:
        labelled.keep_whole(classes)
        labelled.refuse_other_spellings(test, classes, "the model")
    return data.dataset(tuple(classes), Splits(_NONE, _NONE, test))


def open_inputs(path: Path, task: Task, hints: Hints, *, resources: Resources = _USUAL) -> Examples:
    """Pictures or texts without labels. Each note, and each one left out, is a SnugfitWarning."""
    findings = Findings()
    reader = Reader(path, task, hints, findings, resources)
    is_file = not os.path.isdir(path)
    if is_file and files.is_image(path):
        if task is not Task.IMAGES:
            raise DataError(f"{shown(path)} is an image, but the model reads text.")
        reader.read_picture(Picture(path, None))
    elif is_file and (task is Task.IMAGES or hints.columns or is_table_file(path, hints)):
        reader.read_table(path, with_labels=False)
    elif hints.has_pairs:
        raise DataError(
            f"The model reads pairs of texts, so {shown(path)} must be a table of them."
        )
    else:
        reader.read_lines(path) if is_file else reader.read_folder(path)
    if not len(reader.index):
        raise DataError(findings.explain(f"{shown(path)} has no {_KINDS[task]} that can be read."))
    for entry in findings.skipped:
        warn(f"Left out: {entry}")
    for note in findings.notes:
        warn(note)
    return Selection(reader.index, np.arange(len(reader.index), dtype=np.uint32), None)


_KINDS = {Task.IMAGES: "images", Task.TEXT: "texts", Task.LANGUAGE: "texts"}


class _Opening:
    def __init__(
        self,
        path: Path,
        task: Task | None,
        hints: Hints,
        resources: Resources,
        passage_characters: int,
    ) -> None:
        if passage_characters < 1:
            raise OptionError(f"A passage needs a character or more, not {passage_characters}.")
        self._hints, self._passage_characters, findings = hints, passage_characters, Findings()
        self.layout: Layout = Survey(task, hints, findings, resources.make_room).layout(path)
        self.reader = Reader(path, self.layout.task, hints, findings, resources)
        self._marked = dict.fromkeys(Split, _NONE)

    def read(self, split: Split) -> Positions:
        reader, layout, start = self.reader, self.layout, len(self.reader.index)
        if layout.form is Form.CLASS_FOLDERS:
            reader.read_classes(layout.parts[split], layout.classes.get(split, ()))
        for path in layout.parts[split]:
            if layout.form is Form.TABLES:
                reader.read_table(path)
            elif layout.form is Form.PLAIN_TEXT:
                reader.read_plain_text(path, self._passage_characters)
        if len(reader.index) == start:
            message = f"{layout.place(split)} has no examples that can be used.{layout.hint}"
            raise DataError(reader.findings.explain(message))
        return np.arange(start, len(reader.index), dtype=np.uint32)

    def own_part(self, train: Positions) -> Positions:
        """Without the rows that a column of theirs puts in another split, unless that is all."""
        marked = {split: train[np.isin(train, self.reader.marked[split])] for split in Split}
        rest: Positions = np.setdiff1d(train, np.r_[marked[Split.VALIDATION], marked[Split.TEST]])
        if len(rest):
            self._marked = marked
        return rest if len(rest) else train

    def settle_labels(self, split: Split, positions: Positions) -> Labelled | None:
        """The first split to be read decides what they mean."""
        reader, layout = self.reader, self.layout
        if layout.task is not Task.LANGUAGE and not reader.labelled:
            is_plain = layout.form is Form.CLASS_FOLDERS or reader.declares_classes
            has_lists = any(isinstance(label, tuple) for label in reader.labels.numbers)
            usual = Labelling.CLASSES if is_plain and not has_lists else None
            meant = positions, self._hints.labelling or usual, layout.place(split)
            reader.labelled = Labelled(reader.index, reader.labels, reader.findings, *meant)
        return reader.labelled

    def held_out(self, split: Split, classes: Sequence[str]) -> Positions:
        """None, if it has no labels."""
        positions, is_there = self._marked[split], split in self.layout.parts
        if is_there and (split is Split.TRAIN or self._has_labels(split)):
            positions = np.r_[positions, self.read(split)]
        if split is Split.TRAIN:  # for an evaluation, whose rows may name their own splits
            own = self.own_part(positions)
            marked = (self._marked[each] for each in (Split.TEST, Split.VALIDATION))
            positions = next((part for part in marked if len(part)), own)
        if len(positions) and (labelled := self.settle_labels(split, positions)):
            positions = labelled.with_labels(positions, classes)
        if is_there and not len(positions):
            place = self.layout.place(split)
            self.reader.findings.note(f"{place} is not used, since it has no labels.")
        return positions

    def dataset(self, classes: tuple[str, ...], splits: Splits) -> Dataset:
        reader, layout, hints = self.reader, self.layout, self._hints
        labelled, targets, findings = reader.labelled, None, reader.findings
        reader.leftovers.note(findings)
        if labelled:
            every = np.concatenate(splits)
            reader.labels.note_near_misses(labelled.classes_of(every), findings)
            labelled.note_unknown(splits.test, classes)
            targets = labelled.targets(every, classes)
        train, validation, test = (Selection(reader.index, part, targets) for part in splits)
        hashed = xxhash.xxh3_128(ascii((layout.task.value, classes)).encode())
        for selection in (train, validation, *[test] * bool(hints.is_format_1 and test)):
            hashed.update(selection.digest())
        pixel_range = hints.pixel_range
        if not (pixel_range or hints.is_format_1):
            pixel_range = find_pixel_range(reader.pictures, splits.train, findings)
        return Dataset(
            task=layout.task,
            labelling=labelled.labelling if labelled else None,
            classes=classes,
            class_counts=labelled.class_counts(splits.train, classes) if labelled else (),
            spread=labelled.spread(splits.train) if labelled else None,
            has_pairs=reader.has_pairs,
            pixel_range=pixel_range,
            train=train,
            validation=validation,
            test=test,
            passage_characters=self._passage_characters if layout.form is Form.PLAIN_TEXT else None,
            notes=findings.notes,
            skipped=findings.skipped,
            skipped_count=findings.skipped_count,
            digest=hashed.digest(),
        )

    def _has_labels(self, split: Split) -> bool:
        layout = self.layout
        if layout.form is Form.CLASS_FOLDERS:
            return bool(layout.classes.get(split))
        return layout.task is Task.LANGUAGE or self.reader.is_labelled(layout.parts[split][0])


def _note_overlap(reader: Reader, given: Splits) -> None:
    fingerprints = np.asarray(reader.index.fingerprints, np.uint64)
    is_seen = is_among(fingerprints[given.validation], np.sort(fingerprints[given.train]))
    if is_seen.any():
        first = reader.index.place(int(given.validation[is_seen.argmax()]))
        reader.findings.note(
            f"Validation examples that are also in the training data: {int(is_seen.sum()):,} of "
            f"{len(is_seen):,}, such as {first}."
        )
