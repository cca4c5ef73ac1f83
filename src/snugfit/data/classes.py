"""The classes that a model learns, and what each example should teach it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.data.findings import Findings, MalformedError, listing, quoted
from snugfit.data.index import Index, Positions, Targets
from snugfit.data.labels import CHECK, MAX_CLASSES, Label, Labels, class_name, loosely, ordered
from snugfit.data.meanings import UNLABELLED, find_meaning, lacks_label, missing_labels, score_of
from snugfit.data.records import Spread, Target
from snugfit.data.tasks import Labelling
from snugfit.errors import DataError

Value = TypeVar("Value")


class Labelled:
    """An index's labels, once it is known what they mean."""

    def __init__(
        self,
        index: Index,
        labels: Labels,
        findings: Findings,
        deciding: Positions,
        given: Labelling | None,
        place: str,
    ) -> None:
        """The examples that are `deciding` lie at `place`."""
        self._index, self._labels, self._findings = index, labels, findings
        counts, self._is_given = self._counts(deciding), bool(given)
        try:
            self._meaning = find_meaning(counts, given, findings)
            self._may_lack = not given and self.has_classes and lacks_label(counts, findings)
        except MalformedError as error:
            raise DataError(f"{place} {error}.") from None

    @property
    def labelling(self) -> Labelling:
        return self._meaning.labelling

    @property
    def has_classes(self) -> bool:
        """One for each example."""
        return self.labelling is Labelling.CLASSES

    def keep_whole(self, classes: Sequence[str]) -> None:
        """For a model whose own classes have the separator in their names."""
        if any(self._meaning.separator in name for name in classes):
            self._meaning = dataclasses.replace(self._meaning, separator="")

    def with_labels(self, positions: Positions, classes: Sequence[str] | None = None) -> Positions:
        """Without those whose label says that they have none. With no `classes`, they decide."""
        if classes is None and self._is_given and self.has_classes:
            return positions
        numbers, found = self._labels.numbers, self._index.labels_at(positions)
        marks = missing_labels(numbers, self.labelling)
        if UNLABELLED in numbers:  # it may also be one score among others
            is_all = classes is not None and (found == numbers[UNLABELLED]).all()
            is_mark = self._may_lack if classes is None else self.has_classes or is_all
            marks += [UNLABELLED] * bool(is_mark)
        lacks = np.isin(found, [numbers[mark] for mark in marks if mark not in (classes or ())])
        for position in positions[lacks].tolist() if not lacks.all() else ():
            mark = next(mark for mark in marks if numbers[mark] == self._index.labels[position])
            cause = f"has {quoted(mark)} for no label"
            self._findings.skip(
                f"Rows left out, since each {cause}", f"{self._index.place(position)} {cause}."
            )
        kept: Positions = positions[~lacks]
        return kept

    def classes_of(self, positions: Positions) -> tuple[str, ...]:
        return ordered({name for names in self._names(positions).values() for name in names})

    def class_counts(self, positions: Positions, classes: Sequence[str]) -> tuple[int, ...]:
        totals, counts = dict.fromkeys(classes, 0), np.bincount(self._index.labels_at(positions))
        for number, names in self._names(positions).items():
            for name in totals.keys() & names:
                totals[name] += int(counts[number])
        return tuple(totals.values())

    def strata(self, positions: Positions) -> NDArray[np.uint32]:
        """Each example's place among the classes, if it has one."""
        if not self.has_classes:
            return np.zeros(len(positions), np.uint32)
        codes = self.targets(positions, self.classes_of(positions)).codes
        return codes[self._index.labels_at(positions)]

    def targets(self, positions: Positions, classes: Sequence[str]) -> Targets:
        """A label that is not among the classes gets the number after theirs."""
        values: list[Target] = [None] * len(self._labels.numbers)
        codes = np.zeros(len(values), np.uint32)
        places = {class_name(name): place for place, name in reversed(list(enumerate(classes)))}

        def target(label: Label) -> Target:
            if self.labelling is Labelling.SCORES:
                return score_of(label)
            found = sorted(places.get(name, len(classes)) for name in self._meaning.names(label))
            return found[0] if self.has_classes else tuple(found)

        for number, value in self._each(positions, target).items():
            values[number] = value
            codes[number] = (
                value if isinstance(value, int) else xxhash.xxh32_intdigest(repr(value).encode())
            )
        return Targets(values, codes)

    def spread(self, positions: Positions) -> Spread | None:
        if self.labelling is not Labelling.SCORES or not len(positions):
            return None
        table, found = np.zeros(len(self._labels.numbers)), self._each(positions, score_of)
        table[list(found)] = list(found.values())
        scores = table[self._index.labels_at(positions)]
        return Spread(*(float(f(scores)) for f in (np.min, np.max, np.mean, np.std)))

    def can_teach(self, positions: Positions) -> bool:
        return len(self._counts(positions)) > 1

    def require_teaching(self, train: Positions, place: str, hint: str) -> None:
        """Before any other split is read."""
        classes = self.classes_of(train)
        if len(classes) > MAX_CLASSES:
            raise DataError(f"{place} passes the limit of {MAX_CLASSES:,} classes. {CHECK}.")
        if not self.can_teach(train):
            label = next(iter(self._counts(train)), "")
            only = quoted(label if isinstance(label, str) else ", ".join(label))
            lack = f"class {only}, and training needs two classes"
            lack = lack if self.has_classes else f"label {only}, and training needs two"
            raise DataError(self._findings.explain(f"{place} has only the {lack} or more.{hint}"))
        counts = self.class_counts(train, classes)
        if rare := [name for name, count in zip(classes, counts, strict=True) if count == 1]:
            self._findings.note(f"Classes with a single example: {listing(rare)}.")

    def require_known(self, positions: Positions, classes: Sequence[str], owner: str) -> None:
        if self.has_classes and len(unknown := self._unknown(positions, classes)):
            raise self._not_a_class(unknown[:1], classes, owner)

    def refuse_other_spellings(
        self, positions: Positions, classes: Sequence[str], owner: str
    ) -> None:
        """A new class can be scored, as wrong. A misspelt one, or nothing but new ones, cannot."""
        unknown = self._unknown(positions, classes)
        if len(unknown) < len(positions):
            near = set(map(loosely, classes))
            unknown = self._having(unknown, lambda n: n not in classes and loosely(n) in near)
        if len(unknown):
            raise self._not_a_class(unknown[:1], classes, owner)

    def note_unknown(self, positions: Positions, classes: Sequence[str]) -> None:
        if len(unknown := self._unknown(positions, classes)):
            names = self._others(unknown, classes)
            self._findings.note(
                f"The model has no class for {listing(names)}, since it is not trained on any. "
                f"Such examples count as wrong: {len(unknown):,} of {len(positions):,}, such as "
                f"{self._index.place(int(unknown[0]))}."
            )

    def _counts(self, positions: Positions) -> dict[Label, int]:
        counts = np.bincount(self._index.labels_at(positions)).tolist()
        return {label: n for label, n in zip(self._labels.numbers, counts, strict=False) if n}

    def _each(self, positions: Positions, read: Callable[[Label], Value]) -> dict[int, Value]:
        """For the distinct labels of these examples, by their numbers."""
        numbers, labels, found = self._index.labels_at(positions), list(self._labels.numbers), {}
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            try:
                found[number] = read(labels[number])
            except MalformedError as error:
                place = self._index.place(int(positions[(numbers == number).argmax()]))
                raise DataError(f"{place} {error}.") from None
        return found

    def _names(self, positions: Positions) -> dict[int, tuple[str, ...]]:
        is_scored = self.labelling is Labelling.SCORES
        return {} if is_scored else self._each(positions, self._meaning.names)

    def _having(self, positions: Positions, test: Callable[[str], bool]) -> Positions:
        table = np.zeros(len(self._labels.numbers), np.bool_)
        table[[n for n, names in self._names(positions).items() if any(map(test, names))]] = True
        found: Positions = positions[table[self._index.labels_at(positions)]]
        return found

    def _unknown(self, positions: Positions, classes: Sequence[str]) -> Positions:
        known = set(map(class_name, classes))
        return self._having(positions, lambda name: name not in known)

    def _others(self, positions: Positions, classes: Sequence[str]) -> list[str]:
        known = set(map(class_name, classes))
        return [name for name in self.classes_of(positions) if name not in known]

    def _not_a_class(self, one: Positions, classes: Sequence[str], owner: str) -> DataError:
        name = self._others(one, classes)[0]
        near = [each for each in classes if loosely(each) == loosely(name)]
        hint = f"Is it {quoted(near[0])}?" if near else f"Those are {listing(classes, most=8)}."
        return DataError(
            f"{self._index.place(int(one[0]))} has the label {quoted(name)}, which is not among "
            f"the classes of {owner}. {hint}"
        )
