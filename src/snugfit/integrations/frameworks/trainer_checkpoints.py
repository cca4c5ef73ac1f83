"""Trainer's checkpoints. It has no hook for them, so its private methods are wrapped."""

import contextlib
import functools
import inspect
from pathlib import Path
from typing import Any

import transformers

from snugfit.errors import OptionError, SnugfitError
from snugfit.integrations.frameworks import trainer_loading
from snugfit.integrations.frameworks.packing import free_unwanted, packed
from snugfit.integrations.frameworks.pointers import OPTIMIZER, WEIGHTS
from snugfit.integrations.frameworks.trainer_saving import (
    OWN_FORMATS,
    STATE,
    Method,
    Save,
    sync_tree,
    weights_of,
)
from snugfit.integrations.frameworks.turns import turn_in
from snugfit.integrations.frameworks.unpacking import unpack_at_end
from snugfit.system import durable
from snugfit.system.patching import wrapped
from snugfit.system.wear import ledger

# Every private method of Trainer's that snugfit uses.
_PARAMETERS = {
    "_get_output_dir": ["trial"],
    "_issue_warnings_after_load": ["load_result"],
    "_load_best_model": [],
    "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
    "_load_optimizer_and_scheduler": ["checkpoint"],
    "_save": ["output_dir", "state_dict"],
    "_save_checkpoint": ["model", "trial"],
    "_save_optimizer_and_scheduler": ["output_dir"],
    "_save_rng_state": ["output_dir"],
}

# A trainer that has its own way to save or load a part keeps it.
_HANDLERS = {
    WEIGHTS: ("save_model", "_save", "_load_from_checkpoint", "_load_best_model"),
    OPTIMIZER: ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
}


def checkpoint_wrappers(trainer: Any, *, snapshots: bool) -> dict[str, Method]:
    """By the name of the method that each wraps, and takes as its first argument.

    Plain checkpoints that snugfit does not understand are left wholly to the trainer.
    """
    if refusal := _refusal(trainer, snapshots):
        if snapshots:
            raise refusal
        return {}
    checkpoints = _Checkpoints(trainer, snapshots)
    return {
        "train": checkpoints.train,
        "_save_checkpoint": checkpoints.save,
        "_load_from_checkpoint": checkpoints.load_weights,
        "_load_best_model": checkpoints.load_best_weights,
        "_load_optimizer_and_scheduler": checkpoints.load_optimizer,
    }


def _refusal(trainer: Any, snapshots: bool) -> SnugfitError | None:
    for name, expected in _PARAMETERS.items():
        method = getattr(transformers.Trainer, name, None)
        if not method or list(inspect.signature(method).parameters)[1:] != expected:
            return _unknown_version(f"Trainer.{name} is not what snugfit expects")
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return OptionError("DeepSpeed and FSDP write their own files. Pass snapshots=False.")
    args = trainer.args
    if snapshots and args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        return OptionError(
            "This hub_strategy uploads checkpoints, which the hub's users could not load. Choose "
            "another, or pass snapshots=False."
        )
    return None


class _Checkpoints:
    def __init__(self, trainer: Any, snapshots: bool) -> None:
        self._trainer, self._snapshots = trainer, snapshots
        self._stock_parts = {
            part for part, names in _HANDLERS.items() if _is_stock(trainer, *names)
        }
        self._saves_as_stock = _is_stock(trainer, "_save_checkpoint")
        self._resumed: Path | None = None
        self._saved: Path | None = None  # the last checkpoint of this call of `train`

    def train(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        trainer, self._resumed, self._saved = self._trainer, None, None
        root = Path(trainer.args.output_dir)
        if args and args[0] is True:
            args = trainer_loading.last_whole(root), *args[1:]
        elif kwargs.get("resume_from_checkpoint") is True:
            kwargs["resume_from_checkpoint"] = trainer_loading.last_whole(root)
        result = original(*args, **kwargs)
        if trainer.args.should_save:
            if self._saved:
                unpack_at_end(self._saved)
            if best := trainer.state.best_model_checkpoint:
                unpack_at_end(Path(best), parts=[WEIGHTS])  # for `from_pretrained`
                free_unwanted(Path(best).parent)  # Trainer may delete one more as it ends
        trainer.accelerator.wait_for_everyone()  # any rank may now read them
        return result

    def save(self, original: Method, /, model: Any, trial: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        root = Path(trainer._get_output_dir(trial))
        with contextlib.ExitStack() as stack:
            if trainer.args.world_size > 1 and self._saves_as_stock:
                stack.enter_context(wrapped(trainer, "_save_rng_state", self._save_rng_state))
            if not trainer.args.should_save:
                original(model, trial, **kwargs)
                return
            durable.make_directory(root)
            if trainer.args.process_index == 0:  # ranks meet in a save, so they take no turns
                stack.enter_context(turn_in(root))
            folder = root / f"checkpoint-{trainer.state.global_step}"
            self._write(folder, functools.partial(original, model, trial, **kwargs))
            self._saved = folder
            ledger.charge(root, sum(p.stat().st_size for p in folder.glob("*") if p.is_file()))
            free_unwanted(folder)
            free_unwanted(root)  # for pointers of version 1

    def load_weights(
        self, original: Method, /, resume_from_checkpoint: str, model: Any = None
    ) -> None:
        self._resumed = Path(resume_from_checkpoint)
        arguments = resume_from_checkpoint, *([] if model is None else [model])
        load_plain = functools.partial(original, *arguments)
        trainer_loading.load_weights(self._trainer, self._resumed, model, load_plain)

    def load_best_weights(self, original: Method, /) -> None:
        best = Path(self._trainer.state.best_model_checkpoint)
        trainer_loading.load_weights(self._trainer, best, None, original)

    def load_optimizer(self, original: Method, /, checkpoint: str | None) -> None:
        if not (checkpoint and trainer_loading.load_optimizer(self._trainer, Path(checkpoint))):
            original(checkpoint)

    def _write(self, folder: Path, save_checkpoint: Method) -> None:
        with packed(folder, self._parts(), after=self._saved or self._resumed) as pointers:
            save = Save(self._trainer, folder, pointers, self._stock_parts)
            with save.intercepting():
                save_checkpoint()
        if save.left_out and not save.is_committed:
            sync_tree(folder)
            raise _unknown_version(f"Trainer._save_checkpoint did not write {STATE}")
        if self._saves_as_stock and save.left_out != pointers:
            raise _unknown_version("Trainer._save_checkpoint writes its files in another way")

    def _parts(self) -> dict[str, Any]:
        """What goes into a snapshot. The last checkpoint is plain."""
        trainer = self._trainer
        parts: dict[str, Any] = {}
        if not self._snapshots or trainer.control.should_training_stop:
            return parts
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        is_special = any(getattr(model, name, None) for name in OWN_FORMATS)
        if WEIGHTS in self._stock_parts and not (is_special or trainer.args.push_to_hub):
            parts[WEIGHTS] = weights_of(model)
        if OPTIMIZER in self._stock_parts and not trainer.args.save_only_model:
            parts[OPTIMIZER] = trainer.optimizer.state_dict()
        return parts

    def _save_rng_state(self, original: Method, /, output_dir: str) -> None:
        """Each rank writes its own. The checkpoint is not whole until all are durable."""
        original(output_dir)
        for path in Path(output_dir).glob(f"rng_state_{self._trainer.args.process_index}.*"):
            durable.sync(path)
        durable.sync(Path(output_dir))
        self._trainer.accelerator.wait_for_everyone()


def _is_stock(trainer: Any, *names: str) -> bool:
    """Whether neither a subclass nor a patch has replaced any of these methods."""
    return all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(transformers.Trainer, name)
        for name in names
    )


def _unknown_version(problem: str) -> SnugfitError:
    return SnugfitError(
        f"snugfit cannot keep snapshots for transformers {transformers.__version__}: {problem}. "
        "Upgrade snugfit, or pass snapshots=False, which keeps the budget and plain checkpoints."
    )
