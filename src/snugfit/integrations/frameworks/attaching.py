"""`attach`: the one line that a script adds."""

import weakref
from typing import Any

from snugfit.errors import OptionError
from snugfit.runtime import Runtime, entered_runtime

_LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_attached: "weakref.WeakKeyDictionary[Any, bool]" = weakref.WeakKeyDictionary()  # to `snapshots`
_started: "weakref.WeakKeyDictionary[Runtime, int | str]" = weakref.WeakKeyDictionary()


def attach(trainer: Any, memory: int | str | None = None, *, snapshots: bool = False) -> Runtime:
    """Gives a Hugging Face or Lightning `Trainer` a memory budget.

        trainer = Trainer(...)
        snugfit.attach(trainer, memory="1GiB")

    The budget is written as for `Runtime`, and holds from here until the process ends. Inside a
    `Runtime`'s block, leave `memory` out, and that one is used. Checkpoints are plain files, or
    with `snapshots=True` delta snapshots. Returns the runtime, for its `stats()`.
    """
    current = entered_runtime()
    if current and memory is not None and current not in _started:
        raise OptionError("A Runtime is active, and has its own budget. Leave `memory` out.")
    if current and memory in (None, _started.get(current)):
        _hook(trainer, snapshots)
        return current

    memory = "auto" if memory is None else memory
    runtime = Runtime(memory)  # a bad size is refused while the trainer is untouched
    _hook(trainer, snapshots)
    if current:
        current.__exit__()
    _started[runtime] = memory
    return runtime.__enter__()


def _hook(trainer: Any, snapshots: bool) -> None:
    """The framework is told from the class, so that the other one is never imported."""
    packages = ("transformers", *_LIGHTNING_PACKAGES)
    homes = [kind.__module__ for kind in type(trainer).__mro__ if kind.__name__ == "Trainer"]
    package = next((p for p in packages for home in homes if home.startswith(f"{p}.")), None)
    if package is None:
        raise OptionError(
            f"attach() takes a Trainer of transformers or of Lightning, not a "
            f"{type(trainer).__name__}. For a loop of your own, use snugfit.Runtime."
        )
    if trainer in _attached:
        if _attached[trainer] != snapshots:
            raise OptionError(f"This trainer is attached already, with snapshots={not snapshots}.")
        return
    if package == "transformers":
        from snugfit.integrations.frameworks.trainer import hook_trainer

        hook_trainer(trainer, snapshots=snapshots)
    else:
        from snugfit.integrations.frameworks.lightning import hook_lightning

        hook_lightning(trainer, package, snapshots=snapshots)
    _attached[trainer] = snapshots
