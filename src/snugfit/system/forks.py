"""Hooks around a fork."""

import os
from collections.abc import Callable


def at_fork(**hooks: Callable[[], None]) -> None:
    """`os.register_at_fork`. A system that lacks it must get as far as a clear error."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
