"""The saved-tensor tracker: finds the storages that only built-in autograd nodes hold.

It accounts for every owner: of the storage, and of each tensor on it. One that it cannot explain,
be it a variable, a hook's list, a custom function or C++ code, keeps it from being dropped.
"""

import functools
import weakref
from collections import defaultdict
from typing import Any

import torch

from snugfit.memory.backend import Backend, Launch
from snugfit.memory.cpu.core import load_core
from snugfit.memory.operands import tensors_in
from snugfit.memory.recompute import shortcuts
from snugfit.memory.recompute.calls import produced
from snugfit.memory.recompute.generators import can_reserve
from snugfit.memory.recompute.tape import Tape
from snugfit.torch_internals import (
    OperatorInfo,
    is_built_in,
    references,
    saved_self,
    saved_tensors,
    storage_users,
)

_Counts = tuple[int, int]


class _Watched:
    """One storage, and how many times autograd holds each tensor on it."""

    __slots__ = ("due", "holds", "since", "storage")

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.since = self.due = 0  # the indexes of its last saving, and of the next look
        self.holds: dict[int, list[Any]] = {}  # by `id`: a weak reference, and the count

    def add(self, tensor: torch.Tensor, base: torch.Tensor | None) -> None:
        hold = self.holds.get(id(tensor))
        if hold is None or hold[0]() is not tensor:
            hold = self.holds[id(tensor)] = [weakref.ref(tensor), 0]
            if base is not None:  # a view holds its base
                self.add(base, None)
        hold[1] += 1

    def unexplained(self, own_references: int = 0) -> tuple[_Counts, _Counts] | None:
        """The most owners that autograd does not explain: of a tensor, and of the storage."""
        storage = self.storage()
        native = python = tensors = 0
        for reference, count in self.holds.values():
            if found := references(reference):
                tensors += 1
                native, python = max(native, found[0] - count), max(python, found[1])
        if storage is None or not tensors:
            return None
        users, variables = storage_users(storage)
        return (native, python), (users - tensors, variables - own_references)


@functools.cache
def _saved_only_counts() -> tuple[_Counts, _Counts] | None:
    """What `unexplained` gives if only autograd holds it. None if this torch cannot tell."""
    with torch.inference_mode(False), torch.enable_grad():
        saved = torch.ones(2, device="cpu", requires_grad=True).clone()
        watched = _Watched(saved.untyped_storage())
        node = saved.sin().grad_fn
    try:
        watched.add(*next(saved_tensors(node), (saved, None)))
        held = watched.unexplained()
        del saved
        alone = watched.unexplained()
    except (AttributeError, RuntimeError, TypeError):
        return None
    return alone if alone != held else None


@functools.cache
def _free_iteratively(kind: type) -> None:
    """Looking at a node gives it a Python object, and torch would free a chain of those by
    recursion. A custom function's node has one in plain PyTorch too."""
    if is_built_in(kind):
        load_core().free_nodes_iteratively(kind)


def problem_with_recomputing() -> str | None:
    """Why nothing can be recomputed with this torch, as a clause."""
    if _saved_only_counts() is None:
        return "this torch does not show who holds a tensor"
    return None if can_reserve() else "this torch does not show who uses a random generator"


class SavedTensors:
    """Follows one step."""

    def __init__(self, backend: Backend) -> None:
        self.saved_only_from: dict[int, int] = {}  # by block: the first operator that saw it so
        self._backend = backend
        self._created: dict[int, int] = {}  # the step's blocks, by their key
        self._watched: dict[int, _Watched] = {}
        self._due: defaultdict[int, list[int]] = defaultdict(list)

    def note_results(
        self, info: OperatorInfo, args: tuple[Any, ...], launch: Launch, tape: Tape
    ) -> tuple[int, ...]:
        """Completes the launch's call. Returns the blocks that recomputing it would give again."""
        result, call, created = launch.result, launch.call, self._created
        created |= launch.created
        if not (launch.is_recomputable and launch.blocks):
            return ()
        original = None
        if launch.created and args and result is args[0] and (node := _node_of(result)):
            original = saved_self(node)
        made = produced(info, args, result, original)
        results: dict[int, int] = {}
        for index, tensor in enumerate(made):
            if (block := created.get(self._backend.key(tensor))) in launch.blocks:
                results.setdefault(block, index)
        if call and results:
            call.original_place = None if original is None else len(made) - 1
            call.seconds = shortcuts.seconds_again(info, args, result, launch.seconds)
            tape.end_call(call, made, results)
        return tuple(results)

    def note_node(self, result: Any, index: int | None) -> tuple[int, ...]:
        """Watches what an operator's node has saved of the step's blocks, and returns those.

        With the operator's `index`, `look` will find from when only autograd holds each.
        """
        if not (node := _node_of(result)):
            return ()
        blocks = []
        for tensor, base in saved_tensors(node):
            if block := self._created.get(self._backend.key(tensor)):
                watched = self._watched.get(block) or _Watched(tensor.untyped_storage())
                self._watched[block] = watched
                watched.add(tensor, base)
                blocks.append(block)
                if index is not None and block not in self.saved_only_from:
                    watched.since, watched.due = index, index + 1
                    self._due[watched.due].append(block)
        return tuple(blocks)

    def is_saved_only(self, block: int) -> bool:
        watched = self._watched.get(block)
        own_references = self._backend.own_references(block)
        return bool(watched and watched.unexplained(own_references) == _saved_only_counts())

    def was_saved_only(self, block: int) -> bool:
        """Now, or at an earlier look. A running backward node also holds what it has unpacked."""
        if block not in self.saved_only_from and self.is_saved_only(block):
            self.saved_only_from[block] = 0
        return block in self.saved_only_from

    def look_at_all(self) -> None:
        for block in self._watched:
            self.was_saved_only(block)

    def look(self, index: int) -> None:
        """Before the operator with this index. What stays held is looked at ever less often."""
        for block in self._due.pop(index, ()):
            watched = self._watched.get(block)
            if watched is None or watched.due != index:
                continue
            counts = watched.unexplained(self._backend.own_references(block))
            if counts == _saved_only_counts():
                self.saved_only_from[block] = index
            elif counts:
                watched.due = index + 1 + (index - watched.since) // 4
                self._due[watched.due].append(block)
            else:
                del self._watched[block]


def _node_of(result: Any) -> Any:
    returned = tensors_in(result)
    if node := returned[0].grad_fn if returned and torch.is_grad_enabled() else None:
        _free_iteratively(node.__class__)
    return node
