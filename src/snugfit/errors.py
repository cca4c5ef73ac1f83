"""The errors and the warning that snugfit raises."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any


class SnugfitError(Exception):
    """The base of every error that snugfit raises."""


class BudgetError(SnugfitError, RuntimeError):
    """The work does not fit in the budget. `minimum_bytes` is about the least in which it does."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return BudgetError, (str(self), self.minimum_bytes)


class StorageError(SnugfitError):
    """The swap folder cannot be used, or its drive is full or failing."""


class SnapshotError(SnugfitError):
    """A state cannot be saved, or a snapshot is missing, damaged or does not fit the state."""


class SnapshotStorageError(SnapshotError, StorageError):
    """The snapshot folder cannot be written, or its drive is full or failing."""


class DataError(SnugfitError):
    """The training data or the model cannot be read."""


class SizeError(SnugfitError, ValueError):
    """A size cannot be parsed, or is ambiguous."""


class OptionError(SnugfitError, ValueError):
    """An argument is none of the values that it may have."""


class SnugfitWarning(UserWarning):
    """The run goes on, but something about it needs to be known."""


@contextlib.contextmanager
def storage_errors(
    problem: str, advice: str = "", kind: type[StorageError] = StorageError
) -> Iterator[None]:
    """Raises an `OSError` as a `kind`: the problem, the system's reason, and then the advice."""
    try:
        yield
    except OSError as error:
        raise kind(f"{problem}: {error.strerror or error}. {advice}".rstrip()) from error


def warn(message: str) -> None:
    """Attributes the warning to the user's line, however many frames lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("snugfit.", "torch.", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SnugfitWarning, stacklevel=level)
