"""The options that `train` and `plan` share."""

import math
from pathlib import Path
from typing import Annotated

import typer


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a positive number")
    return value


Model = Annotated[
    str, typer.Option(metavar="NAME_OR_DIR", help="A Hugging Face model, or its folder.")
]
Data = Annotated[Path, typer.Option(metavar="DIR", help="A folder of class folders.")]
Memory = Annotated[str, typer.Option(metavar="SIZE", help="The budget, such as 900MiB, 2g or 60%.")]
WriteLimit = Annotated[
    str,
    typer.Option(metavar="RATE", help="For swap and snapshots, such as 20GB/day, 0 or unlimited."),
]
Epochs = Annotated[int | None, typer.Option(min=1, help="[default: 3, or as --max-steps needs]")]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="Stop after this many.")]
BatchSize = Annotated[int, typer.Option(min=1, help="The most images in a step.")]
LearningRate = Annotated[
    float | None,
    typer.Option(callback=_positive, help="[default: 1e-3 with batch norm, else 1e-4]"),
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1)]
ImageSize = Annotated[
    int | None, typer.Option(min=8, help="Pixels a side. [default: the model's own]")
]
SaveMinutes = Annotated[float, typer.Option(callback=_positive, help="Save a snapshot this often.")]
SaveSteps = Annotated[int | None, typer.Option(min=1, help="Save every so many too.")]
Restart = Annotated[bool, typer.Option("--restart", help="Start over, though DIR has snapshots.")]
Compute = Annotated[
    str, typer.Option(metavar="WHERE", help="cpu, auto, opencl, opencl:NAME or opencl@40%.")
]
Optimize = Annotated[
    str, typer.Option(metavar="GOAL", help="Tune a device's share for speed or for energy.")
]
