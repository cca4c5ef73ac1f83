"""Train unmodified PyTorch models inside a hard memory budget, with lossless delta snapshots."""

import importlib
from typing import TYPE_CHECKING, Any

from snugfit.errors import (
    BudgetError,
    DataError,
    SnapshotError,
    SnugfitError,
    SnugfitWarning,
    StorageError,
)

if TYPE_CHECKING:
    from snugfit import optim
    from snugfit.integrations.frameworks.attaching import attach
    from snugfit.integrations.frameworks.unpacking import unpack
    from snugfit.recipes.library import load, load_tokenizer
    from snugfit.runtime import Runtime
    from snugfit.snapshots.snapshots import Snapshots

__all__ = [
    "BudgetError",
    "DataError",
    "Runtime",
    "SnapshotError",
    "Snapshots",
    "SnugfitError",
    "SnugfitWarning",
    "StorageError",
    "attach",
    "load",
    "load_tokenizer",
    "optim",
    "unpack",
]

# These import torch, which the command's `--help` must not wait for.
_LATE = {
    "Runtime": "snugfit.runtime",
    "Snapshots": "snugfit.snapshots.snapshots",
    "attach": "snugfit.integrations.frameworks.attaching",
    "load": "snugfit.recipes.library",
    "load_tokenizer": "snugfit.recipes.library",
    "unpack": "snugfit.integrations.frameworks.unpacking",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return importlib.import_module("snugfit.optim")
    if name in _LATE:
        return getattr(importlib.import_module(_LATE[name]), name)
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
