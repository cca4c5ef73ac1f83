"""Keeps a script that is only being measured from saving what it has trained.

No saver of tensors replaces an older file, and what one makes is removed at the end. Once the guard
is armed, savers and files that Python opens for writing go nowhere. A script that would go on to
change or delete an older file, as to rotate its checkpoints, is stopped first.
"""

import builtins
import contextlib
import functools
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

# What writes tensors natively to the file that is its second argument.
_SCRIPTED = (
    torch.jit.ScriptFunction,
    torch.jit.ScriptModule,
    *torch.jit.ScriptModule.__subclasses__(),
)
_TORCH_SAVERS = torch, torch.serialization, torch.jit, torch.export, *_SCRIPTED
_SAFETENSORS_MODULES = "safetensors.torch", "safetensors.numpy"


class SaveGuard:
    def __init__(self, stop: Callable[[str], object]) -> None:
        """`stop` gets the path that the script is about to change, and does not return."""
        self.exempt_thread: int | None = None
        self._stop, self._is_armed, self._process = stop, False, os.getpid()
        self._made: dict[str, bool] = {}  # by the script, in this order: whether it is to go

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        def skip(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return None if self._applies() else original(*args, **kwargs)

        def patch_safetensors(name: str) -> None:
            stack.enter_context(wrapped(sys.modules[name], "serialize_file", self._save))

        sys.addaudithook(self._audit)
        with contextlib.ExitStack() as stack:
            for owner in _TORCH_SAVERS:
                stack.enter_context(wrapped(owner, "save", self._save))
            for name in _SAFETENSORS_MODULES:
                stack.enter_context(after_import(name, functools.partial(patch_safetensors, name)))
            for module in (builtins, io):
                stack.enter_context(wrapped(module, "open", self._open))
            stack.enter_context(wrapped(Snapshots, "save", skip))
            yield

    def arm(self) -> None:
        self._is_armed = sys.dont_write_bytecode = True

    def clean_up(self) -> None:
        """An empty `last.ckpt` or `checkpoint-1` would mislead the real run."""
        if os.getpid() == self._process:
            for path, is_to_go in reversed(list(self._made.items())):
                with contextlib.suppress(OSError):
                    os.remove(path) if is_to_go and os.path.isfile(path) else os.rmdir(path)

    def _applies(self) -> bool:
        if not self._is_armed or os.getpid() != self._process:
            return False
        modules = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe()))
        is_accounting = any(module is vars(credit) for module in modules)
        return not is_accounting and threading.get_ident() != self.exempt_thread

    def _save(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Before training, a script may save a cache and load it again."""
        file = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if (path := _ordinary_path(file)) and os.getpid() == self._process:
            if self._is_armed or (os.path.lexists(path) and path not in self._made):
                return None
            self._made[path] = True
        return original(*args, **kwargs)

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
                self._made[path] = self._made.get(path) or self._applies()
            elif path and event == "open" and os.path.isfile(path):
                self._before_change(path)
        elif event in _CHANGES:
            paths = list(map(_ordinary_path, args[: _CHANGES[event]]))
            for path in paths:
                if path and os.path.lexists(path):
                    self._before_change(path)
            source, target = paths[0], paths[-1]
            if source and source in self._made and target and not os.path.lexists(target):
                self._made[target] = self._made[source]
            elif target and source not in self._made:  # an older file may take its place
                self._made.pop(target, None)

    def _before_change(self, path: str) -> None:
        if path not in self._made and self._applies():
            self._stop(path)


def _ordinary_path(file: object) -> str | None:
    """None for a descriptor, a device or shared memory."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    path = os.path.abspath(os.fsdecode(file))
    return None if path.startswith(("/dev/", "/proc/")) else path
