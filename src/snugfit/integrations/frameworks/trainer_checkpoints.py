"""Trainer's checkpoints, with pointers in place of the weights and the optimizer's state.

Trainer has no hook for this, so every private method of its that snugfit uses is used here.
"""

import contextlib
import inspect
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.errors import OptionError, SnugfitError, warn
from snugfit.integrations.frameworks.packing import free_unwanted, load_part, packed
from snugfit.integrations.frameworks.pointers import (
    OPTIMIZER,
    STORE_NAME,
    WEIGHTS,
    Pointer,
    read_pointer,
    write_pointer,
)
from snugfit.integrations.frameworks.unpacking import unpack_best
from snugfit.system import durable
from snugfit.system.patching import wrapped

_Method = Callable[..., Any]

_PARAMETERS = {
    "_get_output_dir": ["trial"],
    "_issue_warnings_after_load": ["load_result"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
}

# A trainer that has its own way to save or load a part keeps it.
_HANDLERS = {
    WEIGHTS: ("save_model", "_save", "_load_from_checkpoint", "_load_best_model"),
    OPTIMIZER: ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
}

_SCHEDULER = "scheduler.pt"
_STATE = "trainer_state.json"  # Trainer writes it last, so a folder that has it is whole
_FOLDER = re.compile(r"checkpoint-(\d+)")


class Checkpoints:
    def __init__(self, trainer: Any) -> None:
        for name, expected in _PARAMETERS.items():
            method = getattr(transformers.Trainer, name, None)
            if not method or list(inspect.signature(method).parameters)[1:] != expected:
                raise _unknown_version(f"Trainer.{name} is not what snugfit expects")
        args = trainer.args
        if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise OptionError(
                "This hub_strategy uploads checkpoints, which would lack their snapshots. Choose "
                "another, or pass snapshots=False."
            )
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
            raise OptionError("DeepSpeed and FSDP write their own files. Pass snapshots=False.")
        self._trainer = trainer
        self._stock_parts = {
            part for part, names in _HANDLERS.items() if _is_stock(trainer, *names)
        }
        self._saves_as_stock = _is_stock(trainer, "_save_checkpoint")

    def wrappers(self) -> dict[str, _Method]:
        """By the name of the method that each wraps, and takes as its first argument."""
        return {
            "train": self._train,
            "_save_checkpoint": self._save_checkpoint,
            "_load_from_checkpoint": self._load_from_checkpoint,
            "_load_best_model": self._load_best_model,
            "_load_optimizer_and_scheduler": self._load_optimizer_and_scheduler,
        }

    def _train(self, original: _Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        if args and args[0] is True:
            args = _last_whole(Path(trainer.args.output_dir)), *args[1:]
        elif kwargs.get("resume_from_checkpoint") is True:
            kwargs["resume_from_checkpoint"] = _last_whole(Path(trainer.args.output_dir))
        result = original(*args, **kwargs)
        if best := trainer.state.best_model_checkpoint:
            unpack_best(Path(best, WEIGHTS), Path(best))  # for `from_pretrained`
            free_unwanted(Path(best).parent)  # Trainer may delete one more checkpoint as it ends
        return result

    def _save_checkpoint(self, original: _Method, /, model: Any, trial: Any) -> None:
        trainer = self._trainer
        root = Path(trainer._get_output_dir(trial))
        with packed(root, self._parts()) as pointers:
            save = _Save(trainer, root / f"checkpoint-{trainer.state.global_step}", pointers)
            with save.intercepting():
                original(model, trial)
            if save.left_out and not save.is_committed:
                save.settle()
                raise _unknown_version(f"Trainer._save_checkpoint did not write {_STATE}")
            if self._saves_as_stock and save.left_out != pointers:
                raise _unknown_version("Trainer._save_checkpoint writes its files in another way")

    def _parts(self) -> dict[str, Any]:
        trainer, parts = self._trainer, {}
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        # Adapters are small, quantizers have their own formats, and the hub needs real files.
        is_special = trainer.args.push_to_hub or any(
            getattr(model, name, None) for name in ("peft_config", "hf_quantizer")
        )
        if WEIGHTS in self._stock_parts and not is_special:
            parts[WEIGHTS] = _weights_of(model)
        if OPTIMIZER in self._stock_parts and not trainer.args.save_only_model:
            parts[OPTIMIZER] = trainer.optimizer.state_dict()
        return parts

    def _load_from_checkpoint(
        self, original: _Method, /, resume_from_checkpoint: str, model: Any = None
    ) -> None:
        if not self._load_weights(resume_from_checkpoint, model):
            original(resume_from_checkpoint, *([] if model is None else [model]))

    def _load_best_model(self, original: _Method, /) -> None:
        if not self._load_weights(self._trainer.state.best_model_checkpoint, None):
            original()

    def _load_weights(self, folder: str, model: Any) -> bool:
        """False if the checkpoint has plain ones."""
        trainer, path = self._trainer, Path(folder, WEIGHTS)
        if not (pointer := read_pointer(path)):
            return False
        model = trainer.model if model is None else model
        model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)
        result = model.load_state_dict(load_part(path, pointer)["state"], strict=False)
        if result.missing_keys or result.unexpected_keys:
            trainer._issue_warnings_after_load(result)
        return True

    def _load_optimizer_and_scheduler(self, original: _Method, /, checkpoint: str | None) -> None:
        if checkpoint is None or not (pointer := read_pointer(Path(checkpoint, OPTIMIZER))):
            original(checkpoint)
            return
        self._trainer.optimizer.load_state_dict(load_part(Path(checkpoint, OPTIMIZER), pointer))
        schedule = torch.load(Path(checkpoint, _SCHEDULER), weights_only=True)
        self._trainer.lr_scheduler.load_state_dict(schedule)


class _Save:
    """One run of `Trainer._save_checkpoint`, which leaves out the parts that have a pointer."""

    def __init__(self, trainer: Any, folder: Path, pointers: dict[str, Pointer]) -> None:
        self._trainer, self._folder, self._pointers = trainer, folder, pointers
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

    def settle(self) -> None:
        for name, pointer in self.left_out.items():
            write_pointer(self._folder / name, pointer)
        for path in self._folder.rglob("*"):
            durable.sync(path)
        durable.sync(self._folder)

    def _leaves_out(self, part: str, output_dir: str | None) -> bool:
        if output_dir and Path(output_dir) == self._folder and part in self._pointers:
            self.left_out[part] = self._pointers[part]
            return True
        return False

    def _save_model(
        self, original: _Method, /, output_dir: str | None = None, state_dict: Any = None
    ) -> None:
        if state_dict is not None:
            original(output_dir, state_dict=state_dict)
        elif not self._leaves_out(WEIGHTS, output_dir):
            original(output_dir)
        else:
            # An empty file of weights must never be in the folder, which may be whole already.
            staging = self._folder.parent / STORE_NAME / "staging"
            shutil.rmtree(staging, ignore_errors=True)
            original(str(staging), state_dict={})
            (staging / WEIGHTS).unlink(missing_ok=True)
            shutil.copytree(staging, self._folder, copy_function=shutil.move, dirs_exist_ok=True)
            shutil.rmtree(staging)

    def _save_optimizer(self, original: _Method, /, output_dir: str) -> None:
        if self._leaves_out(OPTIMIZER, output_dir):
            torch.save(self._trainer.lr_scheduler.state_dict(), self._folder / _SCHEDULER)
        else:
            original(output_dir)

    def _commit(self, original: _Method, /, json_path: str) -> None:
        """The folder becomes whole and durable, before Trainer deletes older ones."""
        if Path(json_path) != self._folder / _STATE:
            original(json_path)
            return
        original(partial := f"{json_path}{durable.PARTIAL_SUFFIX}")
        self.settle()
        Path(partial).rename(json_path)
        durable.sync(self._folder)
        durable.sync(self._folder.parent)
        self.is_committed = True


def _is_stock(trainer: Any, *names: str) -> bool:
    """Whether neither a subclass nor a patch has replaced any of these methods."""
    return all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(transformers.Trainer, name)
        for name in names
    )


def _weights_of(model: Any) -> dict[str, Any]:
    """The state, and the keys that `from_pretrained` does not want in a file."""
    state = model.state_dict(keep_vars=True)
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    tied = [key for key, source in ties.items() if state.get(key) is state.get(source)]
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {"state": model.state_dict(), "omitted": sorted({*tied, *ignored})}


def _last_whole(root: Path) -> str | bool:
    """Trainer would take the last, even if a kill has left it unfinished.

    With none that is whole it is True, which leaves the error to Trainer.
    """
    found = [(int(m[1]), path) for path in root.glob("*/") if (m := _FOLDER.fullmatch(path.name))]
    whole = [(step, path) for step, path in found if (path / _STATE).exists()]
    if whole and max(whole) != max(found):
        warn(f"{max(found)[1]} was never finished. Resuming from {max(whole)[1]} instead.")
    return str(max(whole)[1]) if whole else True


def _unknown_version(problem: str) -> SnugfitError:
    return SnugfitError(
        f"snugfit cannot keep snapshots for transformers {transformers.__version__}: {problem}. "
        "Upgrade snugfit, or pass snapshots=False, which keeps the budget and plain checkpoints."
    )
