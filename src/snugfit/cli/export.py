"""`snugfit export`."""

import dataclasses
import enum
import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from snugfit.cli import options
from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.output import JsonFlag, SwapDirOption, prepare_recipes, reporting_problems, show
from snugfit.cli.pulse import pulse
from snugfit.errors import OptionError
from snugfit.units import format_size


class Format(str, enum.Enum):
    SAFETENSORS = "safetensors"
    GGUF = "gguf"


class Dtype(str, enum.Enum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    Q8_0 = "q8_0"


@options.grouped
def export(
    model: options.ModelOptions,
    out: Annotated[
        Path, Option(metavar="PATH", help="A new or empty folder, or a new .gguf file.")
    ],
    format: Annotated[
        Format | None, Option(help="gguf is for llama.cpp and Ollama. [default: safetensors]")
    ] = None,
    dtype: Annotated[
        Dtype | None,
        Option(help="[default: float32, or for gguf the least that keeps the training]"),
    ] = None,
    adapter_only: Annotated[
        bool, Option("--adapter-only", help="Write the LoRA alone, for llama.cpp's --lora.")
    ] = False,
    memory: options.Memory = "auto",
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model that stands alone, with any LoRA merged in, under a memory budget.

    \b
    Examples:
      snugfit export --model run --out my-model --format gguf
      snugfit export --model run --out my-model --dtype bfloat16
    """
    budget = options.BudgetOptions(memory, "auto", swap_dir, options.Device.CPU)
    is_gguf = format is Format.GGUF or (not format and out.suffix.lower() == ".gguf")
    with reporting_problems(as_json):
        if not is_gguf and (adapter_only or dtype is Dtype.Q8_0):
            option = "--adapter-only" if adapter_only else "--dtype q8_0"
            raise OptionError(f"{option} needs --format gguf.")
        if adapter_only and dtype not in (None, Dtype.FLOAT32):
            raise OptionError("An adapter is written in float32. Leave out --dtype.")
        prepare_recipes()
        with hosting(budget, spares_drive=True) as (runtime, host):
            from snugfit.recipes import exporting

            pulse.begin(f"writing {out.name!r}")
            if is_gguf:
                fields = exporting.export_gguf(
                    model.source, out, dtype and dtype.value, host, adapter_only=adapter_only
                )
            else:
                fields = exporting.export(model.source, out, (dtype or Dtype.FLOAT32).value, host)
    merged = ", with its adapter merged" if fields["merged"] else ""
    size = format_size(fields["size_bytes"])
    rows = {"model": f"{fields.get('file', out)}: {size} of {fields['dtype']}{merged}"}
    if modelfile := fields.get("modelfile"):
        rows["for Ollama"] = f"ollama create my-model -f {shlex.quote(modelfile)}"
    show(as_json, dataclasses.asdict(runtime.stats()) | fields, rows | memory_rows(runtime.stats()))
