"""Writes a model that stands alone: for transformers, or for llama.cpp and Ollama."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from snugfit.data.tasks import Task
from snugfit.errors import DataError, OptionError, storage_errors
from snugfit.recipes.cards import Card
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from snugfit.recipes.models import adapters, hub
from snugfit.recipes.saving import save_folder, save_model
from snugfit.recipes.using import load_trained, seen_by
from snugfit.system import durable

_GGUF_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16", "q8_0": "Q8_0"}


def export(source: Source, out: Path, dtype: str, host: Host) -> dict[str, Any]:
    """As safetensors."""
    _prepare(out)
    model = load_trained(source, host)
    had_adapter, card = model.merge(), Card(**model.usage)
    seen, kind = seen_by(source), getattr(torch, dtype)
    size_bytes = save_model(model, card, seen, out.resolve(), None, dtype=kind)
    return {"model_dir": str(out), "merged": had_adapter, "dtype": dtype, "size_bytes": size_bytes}


def export_gguf(
    source: Source, out: Path, dtype: str | None, host: Host, *, adapter_only: bool
) -> dict[str, Any]:
    """`out` is a folder, or the file itself if it is named so."""
    from gguf import GGMLQuantizationType

    from snugfit.recipes.modelfile import write_modelfile
    from snugfit.weights.gguf import header, writing

    is_file = out.suffix.lower() == ".gguf"
    file = out if is_file else out / ("adapter.gguf" if adapter_only else "model.gguf")
    modelfile = file.with_name("Modelfile")
    if is_file and modelfile.exists():
        modelfile = file.with_suffix(".Modelfile")
    _prepare(out, *[modelfile] * is_file)
    model: Any = load_trained(source, host)
    if model.task is not Task.LANGUAGE:
        raise OptionError(f"{source.name} is for {model.task.description}, which GGUF is not.")
    base = model.network.name_or_path
    name, had_adapter = Path(base).absolute().name.removesuffix(".gguf"), model.has_adapter
    if adapter_only:
        draft = writing.draft_adapter(model.network, name, *_adapter_of(model, source))
    else:
        model.merge()
        origin = header.read_header(path) if (path := hub.gguf_file(base)) else None
        wanted = GGMLQuantizationType[_GGUF_TYPES[dtype]] if dtype else None
        draft = writing.draft_model(model.network, model.processor, name, origin, wanted)

    def write(folder: Path) -> None:
        draft.write(folder / file.name)
        if not adapter_only:
            write_modelfile(folder / modelfile.name, file.name, model)

    return {
        "model_dir": str(file.parent),
        "file": str(file),
        "modelfile": None if adapter_only else str(modelfile),
        "merged": had_adapter and not adapter_only,
        "dtype": ", ".join(draft.types),
        "size_bytes": _save_files(file.parent, write)
        if is_file
        else save_folder(out.resolve(), write),
    }


def _prepare(*paths: Path) -> None:
    for path in paths:
        with storage_errors(f"{path} cannot be written"):
            if path.is_file() or (path.exists() and any(path.iterdir())):
                state = "exists" if path.is_file() else "is not empty"
                raise OptionError(f"{path} {state}. Choose another --out.")
            path.parent.mkdir(parents=True, exist_ok=True)


def _save_files(folder: Path, write: Callable[[Path], None]) -> int:
    """Into a folder that has other files. Each appears whole, or not at all."""
    with storage_errors(f"The model cannot be saved in {folder}"):
        with tempfile.TemporaryDirectory(prefix=".snugfit-", dir=folder) as temporary:
            size_bytes = save_folder(whole := Path(temporary, "whole"), write)
            for path in whole.iterdir():
                path.rename(folder / path.name)
        durable.sync(folder)
    return size_bytes


def _adapter_of(model: Any, source: Source) -> tuple[dict[str, Any], float]:
    """Its matrices by the weights that they add to, and its alpha."""
    if not model.has_adapter:
        raise OptionError(f"{source.name} has no adapter. Leave out --adapter-only.")
    layers = adapters.plain_layers(model.network)
    # Other kinds of layer would be in the vision tower, which no text has trained.
    trained = (
        n for n, w in model.network.named_parameters() if w.requires_grad and "vision" not in n
    )
    if len([*trained]) != 2 * sum("vision" not in name for name in layers):
        raise DataError(f"{source.name} has more than plain LoRA, so it can only be merged.")
    matrices = {f"{name}.weight": adapters.low_rank_of(layer) for name, layer in layers.items()}
    return matrices, model.network.peft_config[adapters.NAME].lora_alpha
