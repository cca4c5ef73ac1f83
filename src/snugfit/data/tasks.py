"""What can be learned from files. This imports nothing heavy, since `--help` names the tasks."""

import enum
from dataclasses import dataclass, replace


class Task(str, enum.Enum):
    IMAGES = "images"
    TEXT = "text"
    LANGUAGE = "lm"

    @property
    def description(self) -> str:
        return self.describe(Labelling.CLASSES)

    def describe(self, labelling: "Labelling | None") -> str:
        if self is Task.LANGUAGE:
            return "language modelling"
        noun = "image" if self is Task.IMAGES else "text"
        if labelling is Labelling.SCORES:
            return f"{noun} regression"
        return f"{'multi-label ' * (labelling is Labelling.SEVERAL)}{noun} classification"


class Labelling(str, enum.Enum):
    """What an example's label is."""

    CLASSES = "classes"
    SEVERAL = "several"
    SCORES = "scores"


PixelRange = tuple[float, float]  # the values that are black and white


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What the user has said of the data, or a model expects of it. The rest is detected."""

    text: str | None = None  # this and the next three are names of columns
    pair: str | None = None
    label: str | None = None
    image: str | None = None
    ignored: tuple[str, ...] = ()
    labelling: Labelling | None = None
    has_pairs: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    class_depth: int | None = None
    pixel_range: PixelRange | None = None
    is_format_1: bool = False  # a run of that format goes on with the examples that it began with

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.text, self.pair, self.label, self.image) if name]

    def for_format_1(self) -> "Hints":
        settled = replace(self, labelling=Labelling.CLASSES, has_pairs=False, class_depth=1)
        return replace(settled, is_format_1=True)
