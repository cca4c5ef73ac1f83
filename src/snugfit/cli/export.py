"""`snugfit export`."""

import dataclasses
import enum
from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli import options
from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.output import JsonFlag, SwapDirOption, prepare_recipes, reporting_problems, show
from snugfit.units import format_size


class Precision(str, enum.Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


@options.grouped
def export(
    model: options.ModelOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    dtype: Annotated[Precision, typer.Option(help="Of the weights.")] = Precision.FLOAT32,
    memory: options.Memory = "auto",
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model that stands alone, with any LoRA merged in, under a memory budget.

    \b
    Example:
      snugfit export --model run --out my-model --dtype bfloat16
    """
    budget = options.BudgetOptions(memory, "auto", swap_dir, options.Device.CPU)
    with reporting_problems(as_json):
        prepare_recipes()
        with hosting(budget) as (runtime, host):
            from snugfit.recipes import using

            fields = using.export(model.source, out, dtype.value, host)
    merged = ", with its adapter merged" if fields["merged"] else ""
    rows = {"model": f"{out}: {format_size(fields['size_bytes'])} of {dtype.value}{merged}"}
    show(as_json, dataclasses.asdict(runtime.stats()) | fields, rows | memory_rows(runtime.stats()))
