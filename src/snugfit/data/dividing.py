"""Completes the user's splits: examples to train on, to choose the best model, and to score it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.data.files import shown
from snugfit.data.fingerprints import Hashes
from snugfit.data.index import Positions
from snugfit.data.reading import Reader
from snugfit.data.splitting import choose_test, choose_validation
from snugfit.errors import DataError


class Splits(NamedTuple):
    """Empty where there is none."""

    train: Positions
    validation: Positions
    test: Positions


def divide(reader: Reader, given: Splits, path: Path) -> Splits:
    """The test examples are set apart first, so that no later choice can read their labels."""
    splits = given if len(given.test) else _with_test(reader, given)
    if len(splits.validation):
        return splits
    return _with_validation(reader, splits, np.asarray(reader.index.fingerprints, np.uint64), path)


def divide_as_format_1(reader: Reader, given: Splits, path: Path) -> Splits:
    """As a run of that format was begun. It has test examples only beside validation files."""
    train, validation, test = given
    if len(validation):
        return given
    if len(test):
        return Splits(train, test, test[:0])
    return _with_validation(reader, given, np.asarray(reader.index.contents, np.uint64), path)


def _with_test(reader: Reader, given: Splits) -> Splits:
    """With none, if the rest could not be trained on."""
    fingerprints = np.asarray(reader.index.fingerprints, np.uint64)
    is_test = choose_test(np.asarray(reader.index.prompts)[given.train])
    if not is_test.any():  # a language model's examples may all ask the same
        is_test = choose_test(fingerprints[given.train])
    rest = given.train[~is_test]
    if not len(rest) or (reader.labelled and not reader.labelled.can_teach(rest)):
        return given
    if not len(given.validation) and not _tenth(reader, rest, fingerprints).any():
        return given
    return Splits(rest, given.validation, given.train[is_test])


def _with_validation(reader: Reader, splits: Splits, hashes: Hashes, path: Path) -> Splits:
    train, _, test = splits
    if (is_chosen := _tenth(reader, train, hashes)).any():
        return Splits(train[~is_chosen], train[is_chosen], test)
    if (is_chosen := _tenth(reader, train, np.arange(len(hashes), dtype=np.uint64))).any():
        reader.findings.note(
            "The examples are copies of one another, so those for validation are also trained on."
        )
        return Splits(train[~is_chosen], train[is_chosen], test)
    has_classes = reader.labelled and reader.labelled.has_classes
    lack = "has no class with two examples" if has_classes else "gives only one example"
    if not len(test):
        message = f"{shown(path)} {lack}, so none can be held out. Add more data."
        raise DataError(reader.findings.explain(message))
    reader.findings.note(f"The training data {lack}, so all of it also serves for validation.")
    return Splits(train, train, test)


def _tenth(reader: Reader, positions: Positions, hashes: Hashes) -> NDArray[np.bool_]:
    labelled = reader.labelled
    strata = labelled.strata(positions) if labelled else np.zeros(len(positions), np.uint32)
    return choose_validation(hashes[positions], strata)
