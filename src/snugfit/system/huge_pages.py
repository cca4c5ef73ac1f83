"""The kernel's transparent huge pages."""

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

_SETTINGS = Path("/sys/kernel/mm/transparent_hugepage")
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42


def policy() -> str:
    """`always`, `madvise` or `never`."""
    try:
        choices = (_SETTINGS / "enabled").read_text()
    except OSError:
        return "never"
    return choices.partition("[")[2].partition("]")[0]


def size_bytes() -> int:
    """2 MiB with pages of 4 KiB, 32 MiB with 16 KiB, and 512 MiB with 64 KiB. 0 with none."""
    try:
        return int((_SETTINGS / "hpage_pmd_size").read_text())
    except OSError:
        return 0


@contextlib.contextmanager
def no_larger_than(largest_bytes: int) -> Iterator[None]:
    """Turns larger ones off for this process. One touched byte would make a whole one resident."""
    if size_bytes() <= largest_bytes:
        yield
        return
    before = _prctl(_PR_GET_THP_DISABLE)  # whether they are off, and above that bit its options
    _prctl(_PR_SET_THP_DISABLE, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_THP_DISABLE, before & 1, before & ~1)


def _prctl(option: int, value: int = 0, flags: int = 0) -> int:
    arguments = map(ctypes.c_ulong, (value, flags, 0, 0))
    return int(ctypes.CDLL(None).prctl(option, *arguments))
