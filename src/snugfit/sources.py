"""How frozen weights tell a GPU's budget that a storage's bytes are in a file already."""

from collections.abc import Callable

import torch

# Fills a buffer with the storage's bytes from an offset on. It is called on any thread.
Source = Callable[[memoryview, int], None]

_NAME = "_snugfit_source"


def set_source(storage: torch.UntypedStorage, source: Source) -> None:
    """The storage must never be written again."""
    vars(storage)[_NAME] = source


def source_of(storage: torch.UntypedStorage | None) -> Source | None:
    return getattr(storage, _NAME, None)
