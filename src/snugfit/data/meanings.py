"""What labels mean: a class each, several classes, or a score. It is decided on all of them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from snugfit.data.findings import Findings, MalformedError, listing, quoted
from snugfit.data.labels import NUMBER, Label, class_name
from snugfit.data.tasks import Labelling

UNLABELLED = "-1"

# How spreadsheets and databases write a missing value, and what else is one among numbers.
_MISSING = re.compile(r"#(N/A|[A-Z/0]+[!?])|\\N")
_NO_NUMBERS = "nan", "na", "n/a", "null", "none", "-"

_DECIMAL_COMMA = re.compile(r"[-+]?[0-9]+,[0-9]+")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_SEPARATORS = "|;,"
_MIN_COUNTS = 20  # distinct labels, below which they are classes however rare

Counts = Mapping[Label, int]


@dataclass(frozen=True)
class Meaning:
    labelling: Labelling
    separator: str = ""  # between the labels in one cell
    has_vectors: bool = False  # a list has a 0 or a 1 for each class

    def names(self, label: Label) -> tuple[str, ...]:
        if self.labelling is Labelling.SCORES:
            return ()
        if isinstance(label, str):
            if self.labelling is Labelling.SEVERAL and not self.separator:
                return (label.removeprefix("[").removesuffix("]"),)
            return _split(label, self.separator) if self.separator else (label,)
        if self.labelling is Labelling.CLASSES:
            raise MalformedError("has several labels, where the training data has one a row")
        if self.has_vectors:
            return tuple(str(at) for at, flag in enumerate(label) if _flag(flag))
        return tuple(dict.fromkeys(label))


def missing_labels(labels: Collection[Label], labelling: Labelling) -> list[str]:
    """Those that say that there is none. A "-" does, unless there is a "+"."""
    cells = (label for label in labels if isinstance(label, str))
    words = _NO_NUMBERS if labelling is Labelling.SCORES else ["-"] * ("+" not in labels)
    return [cell for cell in cells if cell.lower() in words or _MISSING.fullmatch(cell)]


def score_of(label: Label) -> float:
    if isinstance(label, str) and _THOUSANDS.fullmatch(label):
        raise MalformedError(
            f"has the score {quoted(label)}, whose comma may mark decimals or thousands. Write it "
            "with a point, or with no separator"
        )
    if isinstance(label, str) and NUMBER.fullmatch(written := label.replace(",", ".")):
        if abs(score := float(written)) < 1e15:
            return score
        raise MalformedError(f"has the score {quoted(label)}, which is too large to learn")
    raise MalformedError(
        f"has the label {quoted(str(label))} among scores. Correct it, or pass --labels classes"
    )


def find_meaning(counts: Counts, given: Labelling | None, findings: Findings) -> Meaning:
    """Raises `MalformedError` where the labels could mean two things."""
    cells = [label for label in counts if isinstance(label, str)]
    lists = [label for label in counts if not isinstance(label, str)]
    labelling = given or (Labelling.SEVERAL if lists else _guess(cells, counts, findings))
    if labelling is not Labelling.SEVERAL:
        return Meaning(labelling)
    if lists:
        has_vectors = not cells and _are_vectors(lists)
        if not (given or has_vectors) and (odd := next(filter(_is_no_set, lists), None)):
            raise MalformedError(
                f"has labels such as {listing(odd)}, which look like probabilities, or like tags "
                "of single words. Neither can be learned. For classes, pass --labels several"
            )
        return Meaning(labelling, has_vectors=has_vectors)
    return Meaning(labelling, _separator(cells) or " ")


def lacks_label(counts: Counts, findings: Findings) -> bool:
    """Whether -1 marks rows with no label, as it does beside 0, 1 and so on."""
    others = {label: count for label, count in counts.items() if label != UNLABELLED}
    are_places = all(isinstance(label, str) and label.isdigit() for label in others)
    if UNLABELLED not in counts or not are_places or not others.keys() >= {"0", "1"}:
        return False
    if len(others) == 2 and 2 * counts[UNLABELLED] >= min(others.values()):
        raise MalformedError(
            "has the labels -1, 0 and 1, with -1 too common to be surely a mark for unlabelled "
            "rows. If it is a class, pass --labels classes. If not, remove those rows"
        )
    findings.note("A label of -1 means unlabelled. If it is a class, pass --labels classes.")
    return True


def _guess(cells: list[str], counts: Counts, findings: Findings) -> Labelling:
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    commas = [cell for cell in cells if _DECIMAL_COMMA.fullmatch(cell)]
    if commas and len(numbers) + len(commas) == len(cells):
        raise MalformedError(
            f"has labels such as {quoted(commas[0])}, which may be a score or two classes. Pass "
            "--labels scores, several or classes"
        )
    numeric = sum(counts[cell] for cell in numbers)
    if 2 * numeric > sum(counts.values()) and any(not float(cell).is_integer() for cell in numbers):
        findings.note("The labels are scores, since some are fractions. --labels overrides that.")
        return Labelling.SCORES
    singles = sum(counts[cell] == 1 for cell in cells)
    is_scattered = len(cells) > _MIN_COUNTS and 2 * singles > sum(counts.values())
    if is_scattered and len(numbers) == len(cells):
        raise MalformedError(
            f"has {len(cells):,} numbers as labels, most of them only once. Pass --labels scores "
            "or classes, or name another column with --label-column"
        )
    if (labelling := _by_parts(cells, findings)) is Labelling.CLASSES and is_scattered:
        raise MalformedError(
            f"has {len(cells):,} labels, most of them only once. If they are answers to write, "
            "pass --task lm with --label-column. If they are classes, pass --labels classes"
        )
    return labelling


def _by_parts(cells: list[str], findings: Findings) -> Labelling:
    if not (separator := _separator(cells)):
        return Labelling.CLASSES
    joined = [parts for cell in cells if len(parts := _split(cell, separator)) > 1]
    # A part of one class's name, as in "Paris, France", keeps its place and never stands alone.
    firsts, others = {parts[0] for parts in joined}, {p for parts in joined for p in parts[1:]}
    free = (firsts & others) | set(cells)
    uses = Counter(part for parts in joined for part in parts)
    if joined and 2 * sum(uses[part] for part in free) >= uses.total():
        findings.note(
            f"Rows have several labels, such as {listing(joined[0])}. --labels overrides that."
        )
        return Labelling.SEVERAL
    if any(count > 1 or part in free for part, count in uses.items()):
        findings.note(
            f"A label such as {quoted(separator.join(joined[0]))} is one class. If it is several, "
            "pass --labels several."
        )
    return Labelling.CLASSES


def _separator(cells: list[str]) -> str:
    return next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), "")


def _split(cell: str, separator: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(class_name, cell.split(separator)))))


def _flag(written: str) -> bool:
    return written in ("1", "true")


def _is_no_set(parts: tuple[str, ...]) -> bool:
    is_fraction = (NUMBER.fullmatch(part) and 0 < float(part) < 1 for part in parts)
    return len(set(parts)) < len(parts) - 1 or any(is_fraction)


def _are_vectors(lists: list[tuple[str, ...]]) -> bool:
    flags = {part for parts in lists for part in parts}
    return len(set(map(len, lists))) == 1 and flags <= {"0", "1", "true", "false"}
