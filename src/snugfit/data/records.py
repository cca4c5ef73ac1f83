"""Examples, and the data sets that hand them out one at a time."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from snugfit.data.tasks import Labelling, PixelRange, Task

# Entered with the bytes that a decoder is about to take outside the budget's allocator.
MakeRoom = Callable[[int], contextlib.AbstractContextManager[object]]


def no_room_needed(need_bytes: int) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext()


class Resources(NamedTuple):
    make_room: MakeRoom = no_room_needed
    swap_directory: Path | None = None  # for examples that cannot be read again where they lie


# A place in `Dataset.classes`, or their count for any other label. Or several such, or a score.
Target = int | tuple[int, ...] | float | None  # None in `predict`


class Picture(NamedTuple):
    path: Path
    label: Target
    data: bytes | None = None  # of one that lies inside a table, whose row `path` then names


class Text(NamedTuple):
    text: str
    label: Target
    pair: str = ""  # a second text


class Passage(NamedTuple):
    """Plain text, all of which is learned."""

    text: str
    is_whole: bool = True  # False for a piece of a plain text file, unless the file ends with it


class Completion(NamedTuple):
    prompt: str
    completion: str


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str = ""


class Turn(NamedTuple):
    role: str  # "system", "user", "assistant" or "tool"
    content: str
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""  # that a tool answers
    name: str = ""  # of that tool
    is_context: bool = False  # an answer that is read, and not learned

    @property
    def is_learned(self) -> bool:
        is_said = bool(self.content.strip() or self.calls or self.reasoning)
        return self.role == "assistant" and is_said and not self.is_context


class Conversation(NamedTuple):
    turns: tuple[Turn, ...]
    tools: str = ""  # a JSON list, in the form that chat templates take


Written = Text | Passage | Completion | Conversation


class Examples(Protocol):
    """An index into the user's files. An example is read when it is asked for, on any thread."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """One of the records above."""

    def place(self, index: int) -> str:
        """Where it is, for a message: a path, or such as "train.csv, line 7"."""


class SplitExamples(Examples, Protocol):
    def fingerprints(self) -> NDArray[np.uint64]:
        """Equal for copies of an example, whatever their labels."""


class Spread(NamedTuple):
    """Of the training examples' scores."""

    low: float
    high: float
    mean: float
    deviation: float


@dataclass(frozen=True, kw_only=True)
class Dataset:
    task: Task
    labelling: Labelling | None  # None for a language model
    classes: tuple[str, ...]  # none for that, or for scores
    class_counts: tuple[int, ...]  # among the training examples
    spread: Spread | None
    has_pairs: bool
    pixel_range: PixelRange | None  # of images with more than 8 bits
    train: SplitExamples
    validation: SplitExamples  # they choose the best model
    test: SplitExamples  # they only score it. There may be none
    passage_characters: int | None  # the most in a passage, if plain text was cut into them
    notes: tuple[str, ...]  # what the user should know, a sentence or two each
    skipped: tuple[str, ...]  # each file or row that is left out, with its place and the cause
    skipped_count: int  # the list has a limit
    digest: bytes  # of the examples that make the model, and their order, wherever the files lie
