"""The examples that have had a part in making a model, and which of some others are among them."""

import enum
from array import array
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from snugfit.data.fingerprints import Hashes, all_shingles, is_among, tiling_shingles
from snugfit.data.records import Dataset, Passage, SplitExamples
from snugfit.data.tasks import Task


class Role(enum.IntEnum):
    """What an example has been to a model."""

    TRAINED = enum.auto()
    VALIDATION = enum.auto()  # it helped to choose the best step
    TEST = enum.auto()  # nothing
    UNKNOWN = enum.auto()


def _no_hashes() -> Hashes:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, kw_only=True, eq=False)
class Seen:
    """Fingerprints and shingles, sorted."""

    trained: Hashes = field(default_factory=_no_hashes)
    validation: Hashes = field(default_factory=_no_hashes)
    is_complete: bool = True  # False if some of the model's training has left no record

    def after(self, dataset: Dataset) -> "Seen":
        """Once the model has also been trained on this."""
        return Seen(
            trained=_add(self.trained, dataset.train, dataset.passage_characters),
            validation=_add(self.validation, dataset.validation, dataset.passage_characters),
            is_complete=self.is_complete,
        )

    def roles(self, examples: SplitExamples, task: Task) -> NDArray[np.uint8]:
        """A `Role` for each."""
        rest = Role.TEST if self.is_complete else Role.UNKNOWN
        roles, fingerprints = np.full(len(examples), rest, np.uint8), examples.fingerprints()
        known = {Role.VALIDATION: self.validation, Role.TRAINED: self.trained}  # the last one wins
        for role, hashes in known.items():
            roles[is_among(fingerprints, hashes)] = role
        for index in np.flatnonzero(roles == rest).tolist() if task is Task.LANGUAGE else ():
            if isinstance(example := examples[index], Passage):
                shingles = all_shingles(example.text)
                for role, hashes in known.items():
                    if is_among(shingles, hashes).any():
                        roles[index] = role
        return roles


def _add(known: Hashes, examples: SplitExamples, passage_characters: int | None) -> Hashes:
    shingles = array("Q")
    if passage_characters:
        for index in range(len(examples)):
            shingles.extend(tiling_shingles(examples[index].text, passage_characters).tolist())
    hashes: Hashes = np.concatenate(
        [known, examples.fingerprints(), np.asarray(shingles, np.uint64)]
    )
    hashes.sort()
    return np.delete(hashes, np.flatnonzero(hashes[1:] == hashes[:-1]))
