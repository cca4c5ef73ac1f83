"""Replaces an attribute of a module, a class or an instance for the length of a block."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def wrapped(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Calls go to `wrapper`, with the original before their arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replaced(owner, name, function)


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name)  # None if it is inherited
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)
