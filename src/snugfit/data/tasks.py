"""What can be learned from files. This imports nothing heavy, since `--help` names the tasks."""

import enum
from dataclasses import dataclass


class Task(str, enum.Enum):
    IMAGES = "images"
    TEXT = "text"
    LANGUAGE = "lm"

    @property
    def description(self) -> str:
        return {
            Task.IMAGES: "image classification",
            Task.TEXT: "text classification",
            Task.LANGUAGE: "language modelling",
        }[self]


@dataclass(frozen=True, kw_only=True)
class Columns:
    """The names that the user gave. Those left out are detected."""

    text: str | None = None
    label: str | None = None
    image: str | None = None
