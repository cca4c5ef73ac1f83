"""Which folders are splits, and which are classes. No split is ever taken for a class."""

import enum
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from snugfit.data import files
from snugfit.data.files import shown
from snugfit.data.findings import Findings, listing
from snugfit.errors import DataError


class Split(enum.Enum):
    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"


Parts = dict[Split, list[Path]]
IsExample = Callable[[Path], bool]

_SPLITS = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing"), Split.TEST),
}
# Among folders, these too. None is for examples with no labels.
_FOLDER_WORDS = _SPLITS | {
    "trainval": Split.TRAIN,
    **dict.fromkeys(("validate", "evaluation"), Split.VALIDATION),
    **dict.fromkeys(("tests", "holdout", "heldout"), Split.TEST),
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled", "unsup"), None),
}
_NO_CLASSES = ["unknown"], ["images"], ["all"]  # alone in a split, for loaders that need a folder
_FILLERS = "set|dataset|data|split|images?|imgs?|files|folder|dir|samples"
# These are also words for things: "valid" beside "invalid", or "dev" beside "ops".
_COMMON_WORDS = {
    "train",
    "training",
    "valid",
    "dev",
    "testing",
    "tests",
    "evaluation",
    "prediction",
}


class ClassFolder(NamedTuple):
    path: Path
    name: str


def split_of(path: Path) -> Split | None:
    """As in train.csv, reviews_test.tsv or train-00001.jsonl."""
    words = re.findall("[a-z]+", files.stem_of(path))
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def split_named(word: str) -> Split | None:
    return _FOLDER_WORDS.get(word.strip().lower())


def by_split(paths: Iterable[Path]) -> Parts:
    parts: Parts = {}
    for path in paths:
        if split := split_of(path):
            parts.setdefault(split, []).append(path)
    return parts


def note_unused(paths: Iterable[Path], findings: Findings) -> None:
    for path in paths:
        findings.count("Ignored, since not named for a split", f"{shown(path)}.")


def unwrapped(root: Path) -> Path:
    """Past folders that hold only another folder, as archives and the hub make them."""
    seen = {os.path.realpath(root)}
    while len(inside := files.subfolders(root)) == 1 and not _holds(root, _is_data):
        inner = inside[0]
        is_last = _holds(inner, _is_example) and not _holds(inner, files.is_table)
        if is_last or inner.name.lower() in _SPLITS or os.path.realpath(inner) in seen:
            break
        seen.add(os.path.realpath(root := inner))
    return root


def split_folders(root: Path) -> tuple[Parts, list[Path]]:
    """The root's folders that are plainly splits, and those beside them. Or else it is TRAIN."""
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
    named = by_split(folders)
    is_clear = len(named) > 1 and all(len(part) == 1 for part in named.values())
    if is_clear and Split.TRAIN in named and _is_deeper(named[Split.TRAIN][0], []):
        return named, [folder for folder in folders if not split_of(folder)]
    return {Split.TRAIN: [root]}, []


class ClassFolders:
    """`classes` has each split's, and `parts` the folders that hold those."""

    def __init__(self, root: Path, depth: int | None, is_example: IsExample) -> None:
        """With a `depth`, the classes are so far down from the root or from its splits."""
        self.parts: Parts = {}
        self.classes: dict[Split, list[ClassFolder]] = {}
        self._is_example, self._seen = is_example, set[str]()
        parts, self.unused = split_folders(root)
        for split, folders in parts.items():
            for _ in range((depth or 1) - 1):
                folders = [inner for folder in folders for inner in files.subfolders(folder)]
            for folder in folders:
                if depth:
                    self._add(split, folder, map(_named_as_is, files.subfolders(folder)))
                else:
                    self._search(split, folder)

    def _search(self, split: Split, folder: Path) -> None:
        if os.path.realpath(folder := self._unwrapped(folder)) in self._seen:
            return
        self._seen.add(os.path.realpath(folder))
        inside = files.subfolders(folder)
        splits = {each: _words(each) for each in inside if self._is_split(each, inside)}
        rest = [each for each in inside if each not in splits]
        if any(words.split is Split.TRAIN for words in splits.values()):
            self.unused += rest
        elif rest or not splits:
            self._add_classes(split, folder, rest)
        for each, words in splits.items():
            self._search(words.split, each) if words.split else self.unused.append(each)

    def _add_classes(self, split: Split, folder: Path, inside: list[Path]) -> None:
        if split is not Split.TRAIN and [each.name.lower() for each in inside] in _NO_CLASSES:
            inside = []
        named = [_words(each) for each in inside]
        if _name_classes_and_splits(named):  # cats_train, cats_test, dogs_train
            for each, words in zip(inside, named, strict=True):
                self._add(words.split or split, folder, [ClassFolder(each, "_".join(words.rest))])
            return
        levels = [
            [] if _holds(each, self._is_example) else files.subfolders(each) for each in inside
        ]
        if levels and all(level and all(map(_is_only_split, level)) for level in levels):
            if len(shared := _shared_names(map(files.subfolders, levels[0]))) > 1:
                raise DataError(
                    f"Each folder of {shown(folder)} has splits with {listing(shared)} in them. "
                    "Name one of those folders, or pass --class-depth 1 if they are the classes."
                )
            for inner in (inner for level in levels for inner in level):  # cat/train, cat/test
                self._add(
                    _words(inner).split or split, folder, [ClassFolder(inner, inner.parent.name)]
                )
            return
        if len(shared := _shared_names(levels)) > 1 and not any(map(is_annotation, shared)):
            upper = (shown(each.name) for each in inside)
            raise DataError(
                f"In {shown(folder)}, the classes could be {listing(upper)}, or else "
                f"{listing(shared)}, which each of those holds. Pass --class-depth 1 or 2. If the "
                "first are splits, call them train, val and test."
            )
        self._add(split, folder, map(_named_as_is, inside))

    def _add(self, split: Split, folder: Path, classes: Iterable[ClassFolder]) -> None:
        if folder not in self.parts.setdefault(split, []):
            self.parts[split].append(folder)
        self.classes.setdefault(split, []).extend(classes)

    def _unwrapped(self, folder: Path) -> Path:
        """A split that has only one class keeps it."""
        known = {each.name for each in self.classes.get(Split.TRAIN, ())}
        for _ in range(8):
            inside = files.subfolders(folder)
            if len(inside) != 1 or _holds(folder, self._is_example) or inside[0].name in known:
                break
            is_twin = inside[0].name.lower() == folder.name.lower()
            if not is_twin and (_words(inside[0]).is_split or _holds(inside[0], self._is_example)):
                break
            folder = inside[0]
        return folder

    def _is_split(self, folder: Path, siblings: list[Path]) -> bool:
        words = _words(folder)
        if not words.is_split or folder.name in {c.name for c in self.classes.get(Split.TRAIN, ())}:
            return False
        others = [each for each in siblings if each != folder]
        kinds = {found.split for found in map(_words, others) if found.is_split and not found.rest}
        if not words.rest and (folder.name.lower() not in _COMMON_WORDS or kinds - {words.split}):
            return True
        if _name_classes_and_splits([_words(each) for each in siblings]):
            return False
        if any(_words(each).rest == words.rest and _words(each).is_split for each in others):
            return True  # seg_train beside seg_test
        inner = self._unwrapped(folder)
        classes = set() if _holds(inner, self._is_example) else set(files.subfolders(inner))
        if any(each.name in {one.name for one in classes} for each in others):
            return True
        is_alone = not any(map(files.subfolders, others))
        return len(classes) > 1 and (is_alone or all(_words(each).is_split for each in others))


class _Words(NamedTuple):
    is_split: bool
    split: Split | None
    rest: tuple[str, ...]  # that say something else


def _words(folder: Path) -> _Words:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", folder.name).lower()
    glued = rf"\b({'|'.join(_FOLDER_WORDS)})(?:{_FILLERS})\b"
    words = re.sub(glued, r"\1", " ".join(re.findall(r"[^\W\d_]+", parted))).split()
    splits = {_FOLDER_WORDS[word] for word in words if word in _FOLDER_WORDS}
    rest = tuple(w for w in words if w not in _FOLDER_WORDS and not re.fullmatch(_FILLERS, w))
    split = Split.TRAIN if Split.TRAIN in splits else min(splits, key=str, default=None)
    return _Words(bool(splits), split, rest)


def is_annotation(name: str) -> bool:
    """Whether a folder in a class's has drawings on its examples, and not more of them."""
    return name.lower() in ("masks", "mask", "annotations", "ground_truth", "segmentations")


def _shared_names(levels: Iterable[list[Path]]) -> list[str]:
    names = [{shown(folder.name) for folder in level} for level in levels]
    return sorted(set.intersection(*names)) if len(names) > 1 else []


def _is_only_split(folder: Path) -> bool:
    words = _words(folder)
    return bool(words.split) and not words.rest


def _name_classes_and_splits(named: list[_Words]) -> bool:
    classes, splits = {words.rest for words in named}, {words.split for words in named}
    are_both = all(words.split and words.rest for words in named)
    return are_both and 1 < len(classes) < len(named) and len(splits) > 1


def _named_as_is(folder: Path) -> ClassFolder:
    return ClassFolder(folder, folder.name)


def _is_example(path: Path) -> bool:
    return files.is_image(path) or (files.is_text(path) and not split_of(path))


def _is_data(path: Path) -> bool:
    return files.is_image(path) or files.is_text(path) or files.is_table(path)


def _holds(folder: Path, test: IsExample) -> bool:
    return any(test(entry) and not os.path.isdir(entry) for entry in files.entries(folder))


def _is_deeper(train: Path, others: list[Path]) -> bool:
    if len(files.subfolders(train)) < 2 or any(map(files.is_image, files.entries(train))):
        return False
    return not any(map(files.subfolders, others))
