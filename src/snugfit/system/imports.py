"""Acting on a module once someone else has imported it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextlib.contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Calls `action` at once if the module is there, or else when the block has imported it.

    If one of snugfit's own modules is the importer, `action` waits for it, and so can use it.
    """
    if name in sys.modules:
        action()
        yield
        return
    watcher = _Watcher(name, action)
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        watcher.retire()


class _Watcher:
    """A finder that finds nothing itself, and hears when the others' loaders have finished."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._loading: set[str] = set()

    def retire(self) -> None:
        # A new list, since an import may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if self not in finders or not (name == self._name or name.startswith("snugfit.")):
            return None
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader:
                    self._listen_to(spec.loader)
                return spec
        return None

    def _listen_to(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            loader.exec_module = execute
            self._loading.add(name := module.__name__)
            try:
                execute(module)
            finally:
                self._loading.discard(name)
            if not self._loading and self._name in sys.modules and self in sys.meta_path:
                self.retire()
                self._action()

        loader.exec_module = exec_module
