"""Trainer's way of writing a checkpoint, made durable, and with pointers if they are asked for."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from snugfit.integrations.frameworks.pointers import OPTIMIZER, WEIGHTS, Pointer, write_pointer
from snugfit.system import durable
from snugfit.system.patching import wrapped

Method = Callable[..., Any]

SCHEDULER = "scheduler.pt"
STATE = "trainer_state.json"  # Trainer writes it last, so a folder that has it is whole

# A model with one of these attributes saves adapters or quantized weights, in their own formats.
OWN_FORMATS = "peft_config", "hf_quantizer"


class Save:
    """One run of `Trainer._save_checkpoint`, which leaves out the parts that have a pointer.

    `stock_parts` are those that the trainer writes as `transformers` does.
    """

    def __init__(
        self, trainer: Any, folder: Path, pointers: dict[str, Pointer], stock_parts: set[str]
    ) -> None:
        self._trainer, self._folder, self._pointers = trainer, folder, pointers
        # Trainer writes in place, where a kill would spoil a checkpoint that is whole already.
        self._staged_parts = stock_parts if (folder / STATE).exists() else set(pointers)
        self.left_out: dict[str, Pointer] = {}
        self.is_committed = False

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with (
            wrapped(self._trainer, "_save", self._save_model),
            wrapped(self._trainer, "_save_optimizer_and_scheduler", self._save_optimizer),
            wrapped(self._trainer.state, "save_to_json", self._commit),
        ):
            yield

    def _is_staged(self, part: str, output_dir: str | None) -> bool:
        return part in self._staged_parts and Path(output_dir or "") == self._folder

    def _save_model(
        self, original: Method, /, output_dir: str | None = None, *args: Any, **kwargs: Any
    ) -> None:
        has_own_weights = any(value is not None for value in (*args, *kwargs.values()))
        if has_own_weights or not self._is_staged(WEIGHTS, output_dir):
            original(output_dir, *args, **kwargs)
            return
        with self._staging(WEIGHTS) as staging:
            original(str(staging), state_dict={} if WEIGHTS in self._pointers else None)

    def _save_optimizer(self, original: Method, /, output_dir: str) -> None:
        if not self._is_staged(OPTIMIZER, output_dir):
            original(output_dir)
            return
        with self._staging(OPTIMIZER) as staging:
            if OPTIMIZER in self._pointers:
                torch.save(self._trainer.lr_scheduler.state_dict(), staging / SCHEDULER)
            else:
                original(str(staging))

    @contextlib.contextmanager
    def _staging(self, part: str) -> Iterator[Path]:
        """What the block writes there enters the checkpoint whole, with the part's pointer."""
        staging = self._folder.with_name(f"_snugfit-staging-{self._trainer.args.process_index}")
        shutil.rmtree(staging, ignore_errors=True)  # what a kill left
        staging.mkdir()
        try:
            yield staging
            if pointer := self._pointers.get(part):
                write_pointer(staging / part, pointer)
                self.left_out[part] = pointer
            sync_tree(staging)
            for file in [path for path in staging.rglob("*") if path.is_file()]:
                target = self._folder / file.relative_to(staging)
                target.parent.mkdir(parents=True, exist_ok=True)
                os.replace(file, target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _commit(self, original: Method, /, json_path: str) -> None:
        """The folder becomes whole and durable, before Trainer deletes older ones."""
        if Path(json_path) != self._folder / STATE:
            original(json_path)
            return
        original(partial := f"{json_path}.{uuid.uuid4().hex}{durable.PARTIAL_SUFFIX}")
        sync_tree(self._folder)
        os.replace(partial, json_path)
        durable.sync(self._folder)
        durable.sync(self._folder.parent)
        self.is_committed = True


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        with contextlib.suppress(FileNotFoundError):  # another node's file, since renamed
            durable.sync(path)


def weights_of(model: Any) -> dict[str, Any]:
    """The state, and the keys that `from_pretrained` does not want in a file."""
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [key for key, source in ties.items() if state.get(key) is state.get(source)]
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {"state": model.state_dict(), "omitted": sorted({*tied, *ignored})}
