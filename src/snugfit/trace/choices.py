"""What an operator decides as it runs, such as a device's share. Recomputing must agree."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar

Choices = dict[Hashable, float]

_Result = TypeVar("_Result")
_current: ContextVar[Choices | None] = ContextVar("choices", default=None)


def run_with_choices(choices: Choices, run: Callable[[], _Result]) -> _Result:
    """The first run fills `choices` in, and later ones follow them."""
    token = _current.set(choices)
    try:
        return run()
    finally:
        _current.reset(token)


def current_choices() -> Choices:
    """Those of the running operator. If it will never be recomputed, nobody keeps them."""
    choices = _current.get()
    return {} if choices is None else choices
