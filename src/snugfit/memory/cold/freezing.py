"""Hides the libraries' objects from the garbage collector, whose walks would bring them all back.

A frozen object is never collected with a cycle. So an object is frozen only if an imported module
holds it, and it leads to no tensor and no finalizer, except through a module or a class.
"""

import array
import gc
import inspect
import itertools
import operator
import sys
from types import FrameType, ModuleType

import torch

from snugfit.memory.cold.shutdown import note_freezing
from snugfit.memory.cpu.core import Core

# These hold tensors, or soon may.
_HOLDERS = torch.Tensor, torch.UntypedStorage, torch.nn.Module, torch.optim.Optimizer, FrameType


def freeze_libraries(core: Core) -> None:
    """It runs no code of the objects, and leaves alone what is frozen already."""
    is_chosen = _Choice().make()
    ids = array.array("Q", itertools.compress(is_chosen, is_chosen.values()))
    note_freezing()
    core.freeze_only(*ids.buffer_info(), gc.get_objects, gc.freeze)


class _Choice:
    """Goes through modules and classes, here called scopes, and takes or leaves each member."""

    def __init__(self) -> None:
        # The list must not outlive one call. Another thread's unfinished tuple would break in it.
        lists = map(operator.methodcaller("__call__"), [gc.get_objects])
        self._is_chosen = dict.fromkeys(map(id, itertools.chain.from_iterable(lists)), False)
        self._is_live_kind: dict[int, bool] = {}
        self._live: set[int] = set()  # members that lead to an object of such a kind
        self._scopes: list[object] = []
        self._namespaces: set[int] = set()  # of modules, which each function refers to

    def make(self) -> dict[int, bool]:
        for name, module in sys.modules.copy().items():
            if issubclass(type(module), ModuleType):
                namespace = object.__getattribute__(module, "__dict__")  # it may be lazy
                self._namespaces.add(id(namespace))
                is_loading = getattr(namespace.get("__spec__"), "_initializing", False)
                if name != "__main__" and not is_loading:
                    self._scopes.append(module)
        while self._scopes:
            if self._is_chosen.get(id(scope := self._scopes.pop())) is False:
                self._take_scope(scope)
        return self._is_chosen

    def _take_scope(self, scope: object) -> None:
        parts = gc.get_referents(scope)
        namespaces = [part for part in parts if type(part) is dict]
        self._is_chosen.update(dict.fromkeys(map(id, (scope, *namespaces)), True))
        members = parts + gc.get_referents(*namespaces)
        if not self._take(members):
            self._live.update([id(member) for member in members if not self._take([member])])

    def _take(self, level: list[object]) -> bool:
        """Chooses all that these objects lead to, or else none of it."""
        is_chosen, taken, scopes = self._is_chosen, list[object](), []
        while level:
            start = len(taken)
            for item in filter(gc.is_tracked, level):
                key, kind = id(item), type(item)
                if is_chosen.get(key, True) or key in self._namespaces:
                    continue
                if self._is_live(kind) or key in self._live:
                    is_chosen.update(dict.fromkeys(map(id, taken), False))
                    return False
                if issubclass(kind, type):
                    scopes.append(item)
                elif not issubclass(kind, ModuleType):
                    is_chosen[key] = True
                    taken.append(item)
            level = gc.get_referents(*taken[start:])
        self._scopes += scopes
        return True

    def _is_live(self, kind: type) -> bool:
        if (key := id(kind)) not in self._is_live_kind:
            has_finalizer = inspect.getattr_static(kind, "__del__", None) is not None
            self._is_live_kind[key] = has_finalizer or issubclass(kind, _HOLDERS)
        return self._is_live_kind[key]
