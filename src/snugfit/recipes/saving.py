"""A model's folder: whole after a power cut, with a card that says how it was trained."""

import contextlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from snugfit.data.seen import Seen
from snugfit.errors import StorageError
from snugfit.recipes.cards import Card, write_card
from snugfit.recipes.models.base import Model
from snugfit.recipes.models.portable import make_portable
from snugfit.report.files import put_aside
from snugfit.system import durable
from snugfit.system.wear import ledger
from snugfit.weights.safetensors_files import write_tensors


def save_model(
    model: Model,
    card: Card,
    seen: Seen | None,
    folder: Path,
    readme: str | None,
    *,
    keep_old: bool = False,
    dtype: torch.dtype = torch.float32,
) -> int:
    """With no `seen`, it is a model that snugfit has not trained, and gets no card."""

    def write(partial: Path) -> None:
        _write_weights(model, partial, dtype)
        model.processor.save_pretrained(partial)
        make_portable(partial, model.processor)
        if seen:
            write_card(partial, card, seen)
        if readme:
            (partial / "README.md").write_text(readme, encoding="utf-8")
        for weights in partial.glob("*.safetensors"):  # which only their owner could read
            with contextlib.suppress(OSError):  # FAT has no modes
                shutil.copymode(next(partial.glob("*config.json")), weights)

    return save_folder(folder, write, keep_old=keep_old)


def save_folder(folder: Path, write: Callable[[Path], None], *, keep_old: bool = False) -> int:
    """Replaces the folder, which may be kept as `<folder>.previous`. Returns the bytes written."""
    partial, old = (_beside(folder, end) for end in ("partial", "replaced"))
    try:
        finish_saving(folder)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        write(partial)
        size_bytes = sum(_settle(path) for path in partial.rglob("*"))
        ledger.charge(folder.parent, size_bytes)
        durable.sync(partial)
        if folder.exists() and keep_old:
            put_aside(folder, _beside(folder, "previous"))
        elif folder.exists():
            folder.rename(old)
        partial.rename(folder)
        durable.sync(folder.parent)
        finish_saving(folder)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"The model cannot be saved in {folder}: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return size_bytes


def finish_saving(folder: Path) -> None:
    """A power cut between the two renames leaves the last whole model under another name."""
    if (replaced := _beside(folder, "replaced")).exists() and not folder.exists():
        replaced.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


def _beside(folder: Path, ending: str) -> Path:
    return folder.with_name(f"{folder.name}.{ending}")


def _write_weights(model: Model, folder: Path, dtype: torch.dtype) -> None:
    """Buffers, such as rotary frequencies, stay precise."""
    network = model.network
    if model.has_adapter or not model.precision:
        for weight in network.parameters() if dtype is not torch.float32 else ():
            weight.data = weight.data.to(dtype)
        network.save_pretrained(folder, **_saving_options(model))
        return
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.dynamic_module_utils import custom_object_save

    # `save_pretrained` would need every frozen weight in memory.
    network.config.dtype, network.config.architectures = dtype, [type(network).__name__]
    if network._auto_class:  # it has code of its own
        custom_object_save(network, folder, config=network.config)
    network.config.save_pretrained(folder)
    network.generation_config.save_pretrained(folder)
    names = {
        id(tensor): name for name, tensor in reversed(network.state_dict(keep_vars=True).items())
    }
    state = {n: t for n, t in network.state_dict(keep_vars=True).items() if names[id(t)] == n}
    write_tensors(folder / "model.safetensors", revert_weight_conversion(network, state), dtype)


def _saving_options(model: Model) -> dict[str, Any]:
    """safetensors takes each tensor's address, which would pin a GPU's tensors there."""
    is_adapter = model.has_adapter
    copies: dict[int, torch.Tensor] = {}  # tied weights stay tied
    state = {}
    for name, tensor in model.network.state_dict(keep_vars=True).items():
        if tensor.requires_grad or "lora_" in name or not is_adapter:
            if id(tensor) not in copies:
                copies[id(tensor)] = tensor.detach().cpu()
            state[name] = copies[id(tensor)]
    # Otherwise peft asks the hub whether the vocabulary has changed.
    return {"state_dict": model.as_saved(state)} | (
        {"save_embedding_layers": False} if is_adapter else {}
    )


def _settle(path: Path) -> int:
    """Makes it durable, and takes it out of the page cache. Returns its size."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        durable.uncache(fd)
        return os.fstat(fd).st_size
    finally:
        os.close(fd)
