"""Examples, and the data sets that hand them out one at a time."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from snugfit.data.tasks import Task

# Entered with the bytes that a decoder is about to take outside the budget's allocator.
MakeRoom = Callable[[int], contextlib.AbstractContextManager[object]]


def no_room_needed(need_bytes: int) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


class Picture(NamedTuple):
    path: Path
    label: int | None  # a place in `Dataset.classes`, or None for an input to `predict`


class Text(NamedTuple):
    text: str
    label: int | None


class Passage(NamedTuple):
    """Plain text, all of which is learned."""

    text: str
    is_whole: bool = True  # False for a piece of a plain text file, unless the file ends with it


class Completion(NamedTuple):
    prompt: str
    completion: str


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"
    content: str


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]


class Examples(Protocol):
    """An index into the user's files. An example is read when it is asked for, on any thread."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """One of the records above."""

    def place(self, index: int) -> str:
        """Where it is, for a message: a path, or such as "train.csv, line 7"."""


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task
    classes: tuple[str, ...]  # none for a language model
    train: Examples
    held_out: Examples  # the validation files, else the test files, else a stable tenth
    test: Examples | None  # only where there are validation files as well
    notes: tuple[str, ...]  # what the user should know, a sentence or two each
    skipped: tuple[str, ...]  # each file or row that is left out, with its place and the cause
    skipped_count: int  # the list has a limit
    digest: bytes  # of the examples and their order, wherever the files lie
