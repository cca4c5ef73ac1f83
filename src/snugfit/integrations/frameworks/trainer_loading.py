"""Trainer's way of reading a checkpoint, taught pointers and the keys that saving renames."""

import copy
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.errors import SnugfitError, warn
from snugfit.integrations.frameworks.packing import load_part
from snugfit.integrations.frameworks.pointers import OPTIMIZER, WEIGHTS, read_pointer
from snugfit.integrations.frameworks.trainer_saving import OWN_FORMATS, SCHEDULER, STATE
from snugfit.system.patching import wrapped

_FOLDER = re.compile(r"checkpoint-(\d+)")


def last_whole(root: Path) -> str | bool:
    """Trainer would take the last, even if a kill has left it unfinished.

    With none that is whole it is True, which leaves the error to Trainer.
    """
    found = [(int(m[1]), path) for path in root.glob("*/") if (m := _FOLDER.fullmatch(path.name))]
    whole = [(step, path) for step, path in found if (path / STATE).exists()]
    if whole and max(whole) != max(found):
        warn(f"{max(found)[1]} was never finished. Resuming from {max(whole)[1]} instead.")
    return str(max(whole)[1]) if whole else True


def load_weights(trainer: Any, folder: Path, model: Any, load_plain: Callable[[], None]) -> None:
    model = trainer.model if model is None else model
    model = trainer.accelerator.unwrap_model(model, keep_torch_compile=False)

    def finish(report: Callable[[Any], None], /, load_result: Any) -> None:
        if load_result.missing_keys and load_result.unexpected_keys:
            load_result = _load_renamed(folder, model, load_result)
        report(load_result)

    if pointer := read_pointer(folder / WEIGHTS):
        result = model.load_state_dict(load_part(folder / WEIGHTS, pointer)["state"], strict=False)
        if result.missing_keys or result.unexpected_keys:
            trainer._issue_warnings_after_load(result)
    else:
        with wrapped(trainer, "_issue_warnings_after_load", finish):
            load_plain()


def load_optimizer(trainer: Any, folder: Path) -> bool:
    """False if the checkpoint has no pointer for it."""
    if not (pointer := read_pointer(folder / OPTIMIZER)):
        return False
    trainer.optimizer.load_state_dict(load_part(folder / OPTIMIZER, pointer))
    trainer.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER, weights_only=True))
    return True


def _load_renamed(folder: Path, model: Any, result: Any) -> Any:
    """Loads the weights that Trainer has skipped, and returns what is still missing.

    `save_pretrained` gives some models' weights their older names and shapes. `from_pretrained`
    converts them back, and Trainer does not.
    """
    own = model.state_dict()
    is_special = any(getattr(model, name, None) for name in OWN_FORMATS)
    is_wrapped = not own.keys() >= set(result.missing_keys)
    if is_special or is_wrapped or not isinstance(model, transformers.PreTrainedModel):
        return result
    kind: Any = type(model)
    types = [own[key].dtype for key in result.missing_keys if own[key].is_floating_point()]
    try:
        with torch.random.fork_rng(devices=[]):
            saved, report = kind.from_pretrained(
                folder,
                config=copy.deepcopy(model.config),
                dtype=functools.reduce(torch.promote_types, types, model.dtype),
                output_loading_info=True,
            )
    except SnugfitError:
        raise
    except (TypeError, ValueError, RuntimeError, OSError) as error:
        raise SnugfitError(
            f"Trainer skipped {len(result.missing_keys)} weights of {folder}, such as "
            f"{result.missing_keys[0]}, and from_pretrained cannot convert them: {error}. Check "
            "that the checkpoint is of this model."
        ) from error
    never_saved = model._keys_to_ignore_on_save or ()
    wanted = set(result.missing_keys).difference(report["missing_keys"], never_saved)
    found = {key: value for key, value in saved.state_dict().items() if key in wanted}
    model.load_state_dict(found, strict=False)
    missing = [key for key in result.missing_keys if key not in found]
    return type(result)(missing, sorted(report["unexpected_keys"]))
