"""Train unmodified PyTorch models inside a hard memory budget."""

from typing import TYPE_CHECKING, Any

from snugfit.errors import BudgetError, DataError, SnugfitError, SnugfitWarning, StorageError

if TYPE_CHECKING:
    from snugfit.runtime import Runtime

__all__ = ["BudgetError", "DataError", "Runtime", "SnugfitError", "SnugfitWarning", "StorageError"]


def __getattr__(name: str) -> Any:
    # `Runtime` imports torch, which the command's `--help` must not wait for.
    if name == "Runtime":
        from snugfit.runtime import Runtime

        return Runtime
    raise AttributeError(f"module 'snugfit' has no attribute {name!r}")
