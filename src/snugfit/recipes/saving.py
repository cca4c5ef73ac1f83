"""A model's folder: whole after a power cut, with a card that says how it was trained."""

import contextlib
import os
import shutil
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


def save_model(
    model: Model, card: Card, seen: Seen | None, folder: Path, *, keep_old: bool = False
) -> int:
    """Replaces the folder, which may be kept as `<folder>.previous`. Returns the bytes written.

    With no `seen`, it is a model that snugfit has not trained, and gets no card.
    """
    partial, old = (_beside(folder, end) for end in ("partial", "replaced"))
    try:
        finish_saving(folder)
        shutil.rmtree(partial, ignore_errors=True)
        model.network.save_pretrained(partial, **_saving_options(model))
        model.processor.save_pretrained(partial)
        make_portable(partial, model.processor)
        if seen:
            write_card(partial, card, seen)
        for weights in partial.glob("*.safetensors"):  # which only their owner could read
            with contextlib.suppress(OSError):  # FAT has no modes
                shutil.copymode(next(partial.glob("*config.json")), weights)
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
        shutil.rmtree(partial, ignore_errors=True)
        raise StorageError(f"The model cannot be saved in {folder}: {error}.") from error
    return size_bytes


def finish_saving(folder: Path) -> None:
    """A power cut between the two renames leaves the last whole model under another name."""
    if (replaced := _beside(folder, "replaced")).exists() and not folder.exists():
        replaced.rename(folder)
    shutil.rmtree(replaced, ignore_errors=True)


def _beside(folder: Path, ending: str) -> Path:
    return folder.with_name(f"{folder.name}.{ending}")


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
    return {"state_dict": state} | ({"save_embedding_layers": False} if is_adapter else {})


def _settle(path: Path) -> int:
    """Makes it durable, and takes it out of the page cache. Returns its size."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        durable.uncache(fd)
        return os.fstat(fd).st_size
    finally:
        os.close(fd)
