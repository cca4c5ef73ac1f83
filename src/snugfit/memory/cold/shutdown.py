"""Keeps Python's shutdown from reading a parked heap back, only to free it.

Large installed packages are taken out of `sys.modules`, so that their modules are not cleared. What
they hold is then never finalized. So if the program has left anything unfinished, such as a file
that is open for writing, the shutdown is the usual one, whatever memory that takes.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import os
import stat
import sys
from collections import Counter
from pathlib import Path

_LARGE_PACKAGE_MODULES = 50

_is_frozen = False


def note_freezing() -> None:
    global _is_frozen
    if not _is_frozen:
        _is_frozen = True
        await_shutdown()


def await_shutdown() -> None:
    """To be called again by whoever has run the exit handlers early."""
    if _is_frozen:
        atexit.register(id, _AfterExitHandlers())


class _AfterExitHandlers:
    """`atexit` lets go of its arguments once the last handler has run."""

    def __del__(self) -> None:
        if sys._getframe().f_back:  # the program goes on, as in a fork that clears the handlers
            return
        if _has_file_to_finish() or _has_object_to_finish():
            gc.unfreeze()
        else:
            _spare_large_packages()


def _spare_large_packages() -> None:
    sizes = Counter(name.partition(".")[0] for name in sys.modules.copy())
    large = {name for name, size in sizes.items() if size >= _LARGE_PACKAGE_MODULES}
    large = set(filter(_is_installed, large))
    names = [name for name in sys.modules.copy() if name.partition(".")[0] in large]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name) for name in names]))


def _has_file_to_finish() -> bool:
    """By its descriptor, so that a writer in any language is found."""
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            status, is_writable = link.stat(), link.lstat().st_mode & stat.S_IWUSR
            is_named_file = stat.S_ISREG(status.st_mode) and status.st_nlink
            if int(link.name) > 2 and is_writable and is_named_file:
                return True
    return False


def _has_object_to_finish() -> bool:
    """A writer to a pipe or a socket, or one of the program's own that has a `__del__`."""
    objects = gc.get_objects()
    for item in objects:
        if type(item) is io.BufferedWriter:
            with contextlib.suppress(OSError, ValueError):  # it is closed, or has no descriptor
                if item.fileno() > 2:
                    return True
    kinds = {id(kind): kind for kind in map(type, objects)}.values()
    modules = {
        base.__module__ for kind in kinds for base in kind.__mro__ if "__del__" in vars(base)
    }
    packages = {str(name).partition(".")[0] for name in modules} - {"snugfit"}
    return not all(name in sys.stdlib_module_names or _is_installed(name) for name in packages)


def _is_installed(package: str) -> bool:
    folders = str(getattr(sys.modules.get(package), "__file__", "")).split(os.sep)
    return "site-packages" in folders or "dist-packages" in folders
