"""The calls of a step that may be replayed, and the storages that have been dropped.

Invariants:
- A dropped storage can always be made again: each of its ancestors is a call's output or a root.
- A storage that stands for a value is sealed, so the tape hears of every write before it happens.
- The backend knows what is dropped. `Value.dropped` may be set while the bytes are there, never the
  other way round, so an interrupt at any line loses nothing.

The step's thread and the fault_server both come here, under one lock. The program's operators run
without it.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from snugfit.memory.backend import Backend
from snugfit.memory.recompute.calls import Call, Value
from snugfit.torch_internals import OperatorInfo, bare_kernels


class Tape:
    def __init__(self, backend: Backend) -> None:
        self.replays = 0
        self.lock = threading.RLock()
        self._backend = backend
        self._order = itertools.count()
        self._cleared_at = -1  # in that order. Earlier calls have lost their roots
        self._unprotections = 0
        # Values own their calls, and calls their inputs. So all goes with the last storage that
        # could need it.
        self._homes: dict[int, Value] = {}  # by block
        self._roots: dict[int, weakref.ref[Value]] = {}  # by block
        self._calls: dict[int, weakref.ref[Call]] = {}  # by index

    def begin_call(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: Iterable[tuple[torch.Tensor, int, int]],
        overwritten: Mapping[int, Value],
    ) -> Call | None:
        """Before the operator runs. An operand is a tensor, its block and whether it is written."""
        with self.lock:
            values = {}
            copied = [id(args[place]) for place in info.row.hidden_writes]
            for tensor, block, written in operands:
                if not block or id(tensor) in copied:
                    continue
                value = overwritten.get(block)
                if value is None and not written:
                    value = self._value_of(tensor.untyped_storage(), block)
                if value is None or (value.call and value.call.order < self._cleared_at):
                    return None
                values[id(tensor)] = value
            return self._backend.record(info, args, kwargs, values, next(self._order))

    def end_call(
        self,
        call: Call,
        index: int,
        tensors: Sequence[torch.Tensor],
        blocks: Mapping[int, int],
    ) -> None:
        """After it has run. `tensors` is what it has produced, and `blocks` theirs by key."""
        with self.lock:
            if call.order < self._cleared_at:  # by the fault_server, while the operator ran
                return
            if call.draw and not call.draw.is_repeatable:
                return
            self._calls[index] = weakref.ref(call)
            remaining = dict(blocks)
            for index, tensor in enumerate(tensors):
                storage = tensor.untyped_storage()
                block = remaining.pop(self._backend.key(tensor), 0)
                if block and self._backend.protect(block):
                    value = self._homes[block] = Value(call, block)
                    value.home = weakref.ref(storage, functools.partial(self._homes.pop, block))
                    call.outputs.append((index, weakref.ref(value)))
                    value.strides = tensor.stride()

    def forget(self, index: int, block: int, *, may_drop: bool) -> None:
        """Frees the bytes of what the call at this index made in this block."""
        with self.lock:
            call = self._call_at(index)
            for _, reference in call.outputs if call else ():
                value = reference()
                if value is None or value.block != block:
                    continue
                value.held = None
                if may_drop and value.storage() is not None:
                    value.dropped = True
                    value.dropped = self._backend.drop(block)

    def replay(self, index: int, *, consumes: bool) -> None:
        """Makes a call again, if any of its outputs is missing."""
        with self.lock, bare_kernels():
            call = self._call_at(index)
            if call and _missing_outputs(call):
                self._make(call.inputs)
                self._replay(call, call.written if consumes else set())

    def clear_way(self, block: int, *, to_write: bool) -> Value | None:
        """Lifts a block's protection as far as an access needs. Returns the value that it ends."""
        with self.lock:
            value = self._homes.get(block)
            if value and value.dropped:
                with bare_kernels():
                    self._make([value])
            if not to_write:
                return None
            self._unprotections += 1
            if value:
                value.home = None
                self._homes.pop(block, None)
            elif root := self._root_at(block):
                self._give_up(root)
            self._backend.unprotect(block)
            return value

    def close(self) -> None:
        """Restores all that is dropped, and forgets every call."""
        with self.lock:
            if dropped := self._dropped():
                with bare_kernels():
                    self._make(dropped)
            self._clear()

    def _clear(self) -> None:
        self._cleared_at = next(self._order)
        for value in self._homes.copy().values():
            value.home = None
        if self._calls or self._roots:
            self._backend.unprotect(0)
        for table in (self._homes, self._roots, self._calls):
            table.clear()

    def _dropped(self) -> list[Value]:
        return [value for value in self._homes.copy().values() if value.dropped]

    def _call_at(self, index: int) -> Call | None:
        reference = self._calls.get(index)
        return reference() if reference else None

    def _root_at(self, block: int) -> Value | None:
        reference = self._roots.get(block)
        return reference() if reference else None

    def _value_of(self, storage: torch.UntypedStorage, block: int) -> Value | None:
        """None if it cannot be sealed, has changed at its ends, or aliases another storage."""
        known = self._homes.get(block) or self._root_at(block)
        if known and known.storage() is not storage:
            return None
        if known:
            return known if not known.edges or known.edges == self._backend.edges(storage) else None
        root = Value(None, block)
        root.held = storage
        self._roots[block] = weakref.ref(root)
        if not self._backend.protect(block):
            return None
        root.edges = self._backend.edges(storage)
        return root

    def _give_up(self, root: Value) -> None:
        """A root is about to be written, so the tape either goes on with a copy or starts over."""
        if self._dropped():
            with bare_kernels():
                self._copy_root(root)
        else:
            self._clear()

    def _copy_root(self, root: Value) -> None:
        assert root.held is not None
        root.held, root.edges = self._backend.duplicate(root.held, root.edges), None
        self._roots.pop(root.block, None)

    def _make(self, wanted: Iterable[Value]) -> None:
        """Replays, in their first order, the calls that these values lack. No plan is needed."""
        wanted = set(wanted)
        calls = _calls_for(wanted)
        # Holding the storages keeps the program from freeing one that is counted on.
        present = {v: v.storage() for call in calls for v in call.inputs}
        last_uses = {value: call for call in calls for value in call.inputs}
        for call in calls:
            done = {v for v in call.inputs if last_uses[v] is call and present[v] is None} - wanted
            for value in self._replay(call, call.written & done):
                if value not in last_uses and value not in wanted:
                    value.held = None
            for value in done:
                value.held = None

    def _replay(self, call: Call, consumed: set[Value]) -> Sequence[Value]:
        """Its inputs are present. Those that it writes are copied first, unless `consumed`."""
        storages, unprotections = {}, self._unprotections
        for value in call.inputs:
            if (
                value.edges
                and value.held is not None
                and value.edges != self._backend.edges(value.held)
            ):
                self._copy_root(value)
            storage = value.storage()
            if storage is None:  # another thread has just freed it
                self._make([value])
                storage = value.storage()
            assert storage is not None
            if value in consumed:
                value.held = None
            elif value in call.written:
                storage = self._backend.duplicate(storage)
            storages[value] = storage
        with self._backend.holding(storages.values()):
            tensors = call.run_again(storages, self._backend.run)
        if self._unprotections != unprotections:  # a signal handler may have changed an input
            del tensors, storages
            return self._replay(call, set())
        self.replays += 1
        missing = _missing_outputs(call)
        for value, index in missing.items():
            self._receive(value, tensors[index])
        return list(missing)

    def _receive(self, value: Value, tensor: torch.Tensor) -> None:
        if tensor.stride() != value.strides:  # tiles may have laid it out in another way
            tensor = self._backend.lay_out(tensor, value.strides)
        storage, home = tensor.untyped_storage(), value.home and value.home()
        if home is None:
            value.held = storage
            return
        self._backend.restore(value.block, storage)
        value.dropped = False


def _missing_outputs(call: Call) -> dict[Value, int]:
    return {
        value: index
        for index, reference in call.outputs
        if (value := reference()) and value.storage() is None
    }


def _calls_for(wanted: Iterable[Value]) -> list[Call]:
    calls: set[Call] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.call and value.call not in calls and value.storage() is None:
            calls.add(value.call)
            pending += value.call.inputs
    return sorted(calls, key=lambda call: call.order)
