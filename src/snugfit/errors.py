"""The errors and the warning that snugfit raises."""

from typing import Any


class SnugfitError(Exception):
    """The base of every error that snugfit raises."""


class BudgetError(SnugfitError):
    """The work does not fit in the budget. No budget under `minimum_bytes` can run it."""

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return BudgetError, (str(self), self.minimum_bytes)


class StorageError(SnugfitError):
    """The swap folder cannot be used, or its drive is full or failing."""


class DataError(SnugfitError):
    """The training data or the model cannot be read."""


class SizeError(SnugfitError, ValueError):
    """A size cannot be parsed, or is ambiguous."""


class SnugfitWarning(UserWarning):
    """The run goes on, but something about it needs to be known."""
