"""Keeps a script that is only being measured from saving what it has trained.

Once armed, checkpoints and files that Python opens for writing go nowhere. A script that would go
on to change or delete an older file, as to rotate its checkpoints, is stopped first.
"""

import builtins
import contextlib
import io
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from snugfit.snapshots.snapshots import Snapshots
from snugfit.system import credit
from snugfit.system.imports import after_import
from snugfit.system.patching import wrapped

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR

# The audit events that change files, with how many of their first arguments are paths.
_CHANGES = {"os.remove": 1, "os.rename": 2, "os.truncate": 1, "shutil.rmtree": 1}


class SaveGuard:
    def __init__(self, stop: Callable[[str], object]) -> None:
        """`stop` gets the path that the script is about to change, and does not return."""
        self.exempt_thread: int | None = None
        self._stop, self._is_armed, self._process = stop, False, os.getpid()
        self._made: dict[str, None] = {}  # by the script, in this order

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def skip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return None if self._applies() else original(*args, **kwargs)

        def save(original: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            is_skipped = self._applies() and isinstance(f, str | os.PathLike)
            return None if is_skipped else original(obj, f, *args, **kwargs)

        def patch_safetensors() -> None:
            stack.enter_context(wrapped(sys.modules["safetensors.torch"], "serialize_file", skip))

        sys.addaudithook(self._audit)
        with contextlib.ExitStack() as stack:
            for module in (torch, torch.serialization):
                stack.enter_context(wrapped(module, "save", save))
            for module in (builtins, io):
                stack.enter_context(wrapped(module, "open", self._open))
            stack.enter_context(wrapped(Snapshots, "save", skip))
            stack.enter_context(after_import("safetensors.torch", patch_safetensors))
            yield

    def arm(self) -> None:
        self._is_armed = sys.dont_write_bytecode = True

    def remove_empty_folders(self) -> None:
        """An empty `checkpoint-1` would mislead the real run."""
        for path in reversed(list(self._made)):
            with contextlib.suppress(OSError):
                os.rmdir(path)

    def _applies(self) -> bool:
        if not self._is_armed or os.getpid() != self._process:
            return False
        modules = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        is_accounting = any(module is vars(credit) for module in modules)
        return not is_accounting and threading.get_ident() != self.exempt_thread

    def _open(
        self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        makes_file = set(mode) & set("wax") and not kwargs.get("opener")
        if makes_file and _ordinary_path(file) and self._applies():
            file, mode = os.devnull, mode.replace("x", "w")
        return original(file, mode, *args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.mkdir" or (event == "open" and args[2] & _WRITING_FLAGS):
            if (path := _ordinary_path(args[0])) and not os.path.lexists(path):
                self._made[path] = None
            elif path and event == "open" and os.path.isfile(path):
                self._before_change(path)
        elif event in _CHANGES:
            for path in filter(None, map(_ordinary_path, args[: _CHANGES[event]])):
                if os.path.lexists(path):
                    self._before_change(path)

    def _before_change(self, path: str) -> None:
        if path not in self._made and self._applies():
            self._stop(path)


def _ordinary_path(file: object) -> str | None:
    """None for a descriptor, a device or shared memory."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(file))
    return None if path.startswith(("/dev/", "/proc/")) else path
