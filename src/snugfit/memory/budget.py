"""How a budget is divided, and what is said when it cannot be met."""

import errno
import mmap
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from snugfit.errors import BudgetError, SnugfitError, StorageError
from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.units import MIB, format_size, round_up

# Small allocations are checked in batches, and the kernel's count lags by some pages per CPU.
_GUARD_BYTES = 8 * MIB + min(os.cpu_count() or 1, 16) * 32 * mmap.PAGESIZE

_TRACED_SLACK_BYTES = 24 * MIB

# Lightning looks for them in an error's `args`.
_TORCHS_WORDS = " (DefaultCPUAllocator: can't allocate memory)"


class OutOfMemoryError(BudgetError, torch.OutOfMemoryError):
    """An allocation did not fit. Loops that halve the batch know it by its class or its words."""

    __module__, __qualname__ = BudgetError.__module__, BudgetError.__qualname__  # in a traceback

    def __init__(self, message: str, minimum_bytes: int) -> None:
        super().__init__(message + _TORCHS_WORDS, minimum_bytes)

    def __str__(self) -> str:
        return str(self.args[0]).removesuffix(_TORCHS_WORDS)


@dataclass
class Budget:
    total_bytes: int
    swap_directory: Path

    entry_peak_bytes: int = 0  # before the budget began, as far as it is within it
    has_cooled: bool = False  # the libraries' pages have been dropped
    returning_bytes: Callable[[], int] = int  # of cold memory, that a step will bring back

    # `Neighbours` keeps these up to date.
    worker_bytes: int = 0  # that child processes need
    yielded_bytes: int = 0  # that "auto" has given up to other programs
    ceded_bytes: int = 0  # the part of both that tensors can make way for

    def __str__(self) -> str:
        shares = {"child processes": self.worker_bytes, "other programs": self.yielded_bytes}
        taken = [f"{name} take {format_size(size)}" for name, size in shares.items() if size]
        total = format_size(self.total_bytes)
        return f"{total}, of which {' and '.join(taken)}" if taken else total

    @property
    def limit_bytes(self) -> int:
        """No allocation takes resident memory past this."""
        return self.total_bytes - _GUARD_BYTES

    def slack_bytes(self, fixed_bytes: int, *, traced: bool) -> int:
        """What is kept free for the watchdog to react in. Untraced code can surprise it more."""
        room_bytes = max(self.limit_bytes - self.ceded_bytes - fixed_bytes, 0)
        return (
            min(_TRACED_SLACK_BYTES, room_bytes // 8) if traced else min(96 * MIB, room_bytes // 3)
        )

    def room_bytes(self, fixed_bytes: int, *, traced: bool) -> int:
        """What is left for tensors and workspaces."""
        free_bytes = self.slack_bytes(fixed_bytes, traced=traced) + self.ceded_bytes
        return max(self.limit_bytes - free_bytes - fixed_bytes, 0)

    def total_for(self, fixed_bytes: int, room_bytes: int) -> int:
        """A budget that leaves a traced step this much room, and a little for the heap to grow."""
        margin_bytes = _TRACED_SLACK_BYTES + 3 * _GUARD_BYTES
        return self._total_with(fixed_bytes + room_bytes + margin_bytes)

    def explain(self, failure: CoreOutOfMemory, subject: str, advice: str = "") -> SnugfitError:
        """The error for the user. `subject` completes the sentence "... needs at least"."""
        if failure.errno == errno.ENOMEM:
            return OutOfMemoryError(
                f"{subject} is out of memory. The kernel gave it none, although the budget of "
                f"{format_size(self.total_bytes)} has room. "
                "Check `ulimit -v` and vm.max_map_count.",
                self.total_bytes,
            )
        if failure.errno:
            return StorageError(self._drive_problem(failure.errno))
        minimum_bytes = self._total_with(failure.needed_bytes + _GUARD_BYTES)
        return OutOfMemoryError(
            f"{subject} needs at least {format_size(minimum_bytes)}, but the budget is "
            f"{format_size(self.total_bytes)}, so it is out of memory. Raise memory{advice}.",
            minimum_bytes,
        )

    def _total_with(self, own_bytes: int) -> int:
        total_bytes = own_bytes + self.returning_bytes() + self.worker_bytes
        return round_up(max(total_bytes, self.entry_peak_bytes + _GUARD_BYTES), MIB)

    def _drive_problem(self, code: int) -> str:
        problem = f"Swapping to {self.swap_directory} failed: {os.strerror(code)}"
        if code == errno.ENOSPC and self.swap_directory.exists():
            problem += f" ({format_size(shutil.disk_usage(self.swap_directory).free)} free)"
        return f"{problem}. No tensor is lost. Free some space, set swap_dir, or raise memory."


class AllocatorError(SnugfitError):
    """torch raises a subclass of this, with the core's text, when an allocation fails.

    So the user gets a `BudgetError` or a `StorageError` on any thread and from any call, traced or
    not. The core picks the subclass, as `except` in Python 3.10 goes by the class raised.
    """

    budget: ClassVar[Budget]
    failure: CoreOutOfMemory

    def __new__(cls, text: str) -> "AllocatorError":
        numbers = re.search(r"error (\d+), needs (\d+) bytes", text)
        failure = (
            CoreOutOfMemory(int(numbers[1]), int(numbers[2])) if numbers else CoreOutOfMemory(0, 0)
        )
        explained = cls.budget.explain(failure, "A new tensor", " or use a smaller batch")
        error = Exception.__new__(cls, *explained.args)
        vars(error).update(vars(explained), failure=failure)
        return error

    def __init__(self, text: str) -> None:
        """`__new__` has done everything."""


class NoRoomError(AllocatorError, OutOfMemoryError):
    pass


class NoDriveError(AllocatorError, StorageError):
    def __reduce__(self) -> tuple[type[StorageError], tuple[str]]:
        return StorageError, (str(self),)
