"""Groups of options that several commands share, and the decorator that spreads them out."""

import contextlib
import dataclasses
import enum
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Option

from snugfit.cli.output import SwapDirOption
from snugfit.data.tasks import Hints, Labelling, PixelRange, Task
from snugfit.recipes.job import Source
from snugfit.weights.precision import Precision


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter that is a dataclass becomes its fields, which is what typer can read."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def flat(**options: Any) -> None:
        made = {name: groups[name](**{f: options.pop(f) for f in fields[name]}) for name in groups}
        command(**made, **options)

    spread = [
        field.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for field in (fields[name].values() if name in groups else [parameter])
    ]
    vars(flat)["__signature__"] = inspect.Signature(spread)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in spread}
    return flat


def positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a positive number")
    return value


Memory = Annotated[str, Option(metavar="SIZE", help="The budget: 900MiB, 2g, 60%.")]
WriteLimit = Annotated[
    str, Option(metavar="RATE", help="For swap and snapshots: 20GB/day, 0, unlimited.")
]
Compute = Annotated[
    str, Option(metavar="WHERE", help="cpu, auto, opencl, opencl:NAME or opencl@40%.")
]
Optimize = Annotated[
    str, Option(metavar="GOAL", help="Tune OpenCL's share for speed or for energy.")
]
BatchSize = Annotated[
    int | None,
    Option(min=1, metavar="N", help="[default: 16 images, 32 texts, or 4 for a language model]"),
]
ForwardBatchSize = Annotated[
    int | None, Option(min=1, metavar="N", help="[default: 16 texts to classify, else 4]")
]
MaxLength = Annotated[
    int | None,
    Option(min=8, metavar="N", help="Tokens in an example. [default: the model's, up to 512]"),
]
Products = Annotated[
    Precision, Option(help="Of the products with a language model's frozen weights.")
]
Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, metavar="N", help="For all that is random.")]


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str, Option(metavar="NAME_OR_PATH", help="A Hugging Face model, a folder or a GGUF file.")
    ]
    trust_remote_code: Trust = False
    allow_pickle: Annotated[
        bool, Option("--allow-pickle", help="Load weights that are not safetensors.")
    ] = False

    @property
    def source(self) -> Source:
        return Source(self.model, self.trust_remote_code, self.allow_pickle)


_Column = Annotated[str | None, Option(metavar="NAME", help="[default: detected]")]


@dataclass(frozen=True)
class FileOptions:
    text_column: _Column = None
    pair_column: Annotated[str | None, Option(metavar="NAME", help="A second text.")] = None
    label_column: Annotated[
        str | None, Option(metavar="NAME", help="Or a column for each class, as a,b,c.")
    ] = None
    image_column: _Column = None
    ignore_columns: Annotated[
        str, Option(metavar="NAMES", help="Fields to go without, as a,b,c.", show_default=False)
    ] = ""
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of text, such as gbk. [default: detected]")
    ] = None
    sheet: Annotated[str | None, Option(metavar="NAME", help="Of a workbook.")] = None
    class_depth: Annotated[
        int | None, Option(min=1, max=9, metavar="N", help="How many folders down the classes are.")
    ] = None

    @property
    def hints(self) -> Hints:
        return Hints(
            text=self.text_column,
            pair=self.pair_column,
            label=self.label_column,
            image=self.image_column,
            ignored=tuple(filter(None, self.ignore_columns.split(","))),
            encoding=self.encoding,
            sheet=self.sheet,
            class_depth=self.class_depth,
        )


def _pixel_range(text: str) -> PixelRange:
    with contextlib.suppress(ValueError):
        low, high = map(float, text.split(","))
        if -math.inf < low < high < math.inf:
            return low, high
    raise typer.BadParameter("--pixel-range takes a lower and a higher number, such as 0,4095")


@dataclass(frozen=True)
class MeaningOptions:
    """What a trained model knows already."""

    task: Annotated[Task | None, Option(help="[default: detected from the data]")] = None
    labels: Annotated[
        Labelling | None, Option(help="A class each, several, or a number. [default: detected]")
    ] = None
    pixel_range: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Of images with over 8 bits. [default: that of the data]"),
    ] = None

    def add_to(self, hints: Hints) -> Hints:
        ends = _pixel_range(self.pixel_range) if self.pixel_range else None
        return dataclasses.replace(hints, labelling=self.labels, pixel_range=ends)


class Device(str, enum.Enum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


@dataclass(frozen=True)
class BudgetOptions:
    memory: Memory = "auto"
    write_limit: WriteLimit = "auto"
    swap_dir: SwapDirOption = None
    device: Annotated[Device, Option(help="auto takes a CUDA GPU if there is one.")] = Device.AUTO
    gpu_memory: Annotated[
        str | None, Option(metavar="SIZE", help="The budget on a CUDA GPU. [default: auto]")
    ] = None
    compute: Compute = "cpu"
    optimize: Optimize = "speed"
