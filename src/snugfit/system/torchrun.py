"""What `torchrun` tells the processes that it starts. Reading it needs no torch."""

import os


def rank() -> int | None:
    """None unless this process is one of several."""
    return _number("RANK") if (_number("WORLD_SIZE") or 1) > 1 else None


def local_rank() -> int:
    """Among the ranks on this machine."""
    return _number("LOCAL_RANK") or 0


def local_count() -> int:
    return _number("LOCAL_WORLD_SIZE") or 1


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
