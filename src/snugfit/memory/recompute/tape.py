"""The calls of a step that may be recomputed, and the storages that have been dropped.

Invariants:
- A dropped storage can always be made again: each of its ancestors is a call's output, or a root
  that the tape holds.
- A storage that stands for a value is read-only, so the tape hears of each write beforehand.
- The backend knows what is dropped. `Value.dropped` may be set while the bytes are there, never the
  other way round, so an interrupt at any line loses nothing.

The step's thread and the fault server both come here, under `lock`. The program's operators run
without it.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from snugfit.memory.backend import Backend, Taping
from snugfit.memory.recompute.calls import Call, Value
from snugfit.memory.tiling.overlap import is_dense
from snugfit.torch_internals import OperatorInfo, bare_kernels, in_backward, storage_bytes

# What a call and its values take, besides their copies of small operands.
_CALL_BYTES = 2000


class Tape:
    def __init__(self, backend: Backend) -> None:
        self.recomputed, self.spent_seconds = 0, 0.0  # operators and their time, in the whole run
        self.lock = threading.RLock()
        self.in_use: list[Iterable[Value]] = []  # by the recomputations that are under way
        # Since the tape was last cleared.
        self.own_bytes = 0
        self.recorded_seconds = self.recomputed_seconds = 0.0
        self.clock = 0  # the order of the call that has run last
        self._backend = backend
        self._order = itertools.count()
        self._cleared_at = -1  # in that order. Earlier calls have lost their roots
        self.unprotections = 0  # rises before each write to a storage that stands for a value
        # Values own their calls, and calls their inputs. So all goes with the last storage that
        # could need it.
        self._homes: dict[int, Value] = {}  # by block
        self._roots: dict[int, weakref.ref[Value]] = {}  # by block

    @property
    def is_protecting(self) -> bool:
        return bool(self._homes or self._roots)

    def resident_values(self) -> list[Value]:
        return [value for value in self._homes.copy().values() if not value.dropped]

    def begin_call(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        operands: Iterable[tuple[torch.Tensor, int, int]],
        overwritten: Mapping[int, Value],
        taping: Taping,
    ) -> Call | None:
        """Before the operator runs. An operand is a tensor, its block and whether it is written."""
        # Native code may fill a new buffer by a system call, which would fail if it were read-only.
        if taping is Taping.SPECULATIVE and "empty" in info.name:
            return None
        with self.lock:
            values: dict[int, Value | None] = {}
            copied = [id(args[place]) for place in info.row.hidden_writes]
            for tensor, block, written in operands:
                if not block or id(tensor) in copied:
                    continue
                value = overwritten.get(block) if overwritten else None
                if value is None and not written:
                    value = self._value_of(tensor.untyped_storage(), block)
                if value is None:
                    if not (written and _fills_storage(info, tensor, args)):
                        return None
                elif value.call and value.call.order < self._cleared_at:
                    return None
                values[id(tensor)] = value
            call = self._backend.record(info, args, kwargs, values, next(self._order))
            for used in call.inputs:
                used.users.append(weakref.ref(call))
            if taping is Taping.PLANNED and not self.keep_inputs(call):
                return None
            return call

    def end_call(
        self, call: Call, tensors: Sequence[torch.Tensor], blocks: Mapping[int, int]
    ) -> None:
        """After it has run. `tensors` is what it has produced, and `blocks` gives their indexes."""
        with self.lock:
            if call.order < self._cleared_at:  # by the fault server, while the operator ran
                return
            if call.draw and not call.draw.is_repeatable:
                return
            for block, index in blocks.items():
                if self._backend.protect(block):
                    storage = tensors[index].untyped_storage()
                    value = self._homes[block] = Value(call, block, storage_bytes(storage))
                    value.home = weakref.ref(storage, functools.partial(self._homes.pop, block))
                    call.outputs.append((index, weakref.ref(value)))
                    value.strides = tensors[index].stride()
            self.clock = call.order
            self.own_bytes += call.copied_bytes + _CALL_BYTES
            self.recorded_seconds += call.seconds

    def value_in(self, block: int) -> Value | None:
        """The call's output that this block stands for."""
        return self._homes.get(block)

    def defer(self, call: Call, result: torch.Tensor, block: int) -> bool:
        """Ends a call that has not run. Its result is unbacked, or dropped and written in place."""
        with self.lock:
            storage, overwritten = result.untyped_storage(), self._homes.get(block)
            if call.order < self._cleared_at or not self._backend.protect(block):
                return False
            value = Value(call, block, result.nbytes)
            value.home = weakref.ref(storage, functools.partial(self._homes.pop, block))
            value.strides, value.dropped = result.stride(), True
            call.outputs.append((0, weakref.ref(value)))
            self.own_bytes += call.copied_bytes + _CALL_BYTES
            self._homes[block] = value
            if overwritten:
                overwritten.home = None
            return bool(overwritten or self._backend.drop(block))

    def storage_of(self, value: Value) -> torch.UntypedStorage:
        """Recomputes it if it is missing. The caller has the lock, and runs bare kernels."""
        held = value.held
        if value.edges and held is not None and value.edges != self._backend.edges(held):
            self._copy_root(value)
        storage = value.storage()
        if storage is None:
            self._make([value])
            storage = value.storage()
        assert storage is not None
        return storage

    def keep_inputs(self, call: Call) -> bool:
        """Holds the roots that a call comes from, back through its ancestors. False if one is gone.

        An ancestor that has lost a root, but is still there itself, becomes a root.
        """
        pending = [call]
        while pending:
            last = pending[-1]
            if earlier := [v.call for v in last.inputs if v.call and v.call.has_inputs is None]:
                pending += earlier
            elif pending.pop().has_inputs is None:
                lacking = [v for v in last.inputs if not (v.call and v.call.has_inputs)]
                storages = [value.storage() for value in lacking]
                if is_whole := all(storage is not None for storage in storages):
                    for value, storage in zip(lacking, storages, strict=True):
                        self._hold_as_root(value, storage)
                last.has_inputs = is_whole
        return bool(call.has_inputs)

    def drop_output(self, call: Call, output: int, may_drop: Callable[[int], bool]) -> None:
        """Frees a recomputed copy of a call's result, and the program's own if its block may go."""
        with self.lock:
            value = call.outputs[output][1]() if output < len(call.outputs) else None
            if value and value.call:
                value.held = None
                if value.storage() is not None and may_drop(value.block):
                    self.drop(value)

    def drop(self, value: Value) -> bool:
        """The caller has the lock, or knows that its holder stands still."""
        call = value.call
        if call and call.order > self._cleared_at and (call.has_inputs or self.keep_inputs(call)):
            value.dropped = True
            value.dropped = self._backend.drop(value.block)
        return value.dropped

    def recompute(self, call: Call, *, consumes: bool) -> None:
        """Makes a call again, if any of its outputs is missing."""
        with self.lock:
            is_known = call.order > self._cleared_at and call.has_inputs
            if is_known and _missing_outputs(call):
                with bare_kernels():
                    self._recompute(call, call.written if consumes else set())

    def clear_way(self, block: int, *, to_write: bool) -> Value | None:
        """Lifts a block's protection as far as an access needs. Returns the value that it ends."""
        with self.lock:
            value = self._homes.get(block)
            if value and value.dropped:
                with bare_kernels():
                    self._make([value])
            if not to_write:
                return None
            self.unprotections += 1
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

    def release(self) -> bool:
        """Forgets every call, unless something is still dropped."""
        with self.lock:
            if is_unused := not self._dropped():
                self._clear()
            return is_unused

    def _clear(self) -> None:
        self._cleared_at = next(self._order)
        self.unprotections += 1
        for value in self._homes.copy().values():
            value.home = None
        if self.own_bytes or self._roots:
            self._backend.unprotect(0)
        self._homes.clear()
        self._roots.clear()
        self.own_bytes, self.recorded_seconds, self.recomputed_seconds = 0, 0.0, 0.0

    def _dropped(self) -> list[Value]:
        return [value for value in self._homes.copy().values() if value.dropped]

    def _hold_as_root(self, value: Value, storage: torch.UntypedStorage | None) -> None:
        value.held = storage
        if value.call:
            value.call = None
            self._roots[value.block] = weakref.ref(value)
            self._homes.pop(value.block, None)

    def _root_at(self, block: int) -> Value | None:
        reference = self._roots.get(block)
        return reference() if reference else None

    def _value_of(self, storage: torch.UntypedStorage, block: int) -> Value | None:
        """None if it cannot be protected, has changed at its ends, or aliases another storage."""
        known = self._homes.get(block) or self._root_at(block)
        if known and known.dropped and known.home and known.home() is storage:
            return known  # only a chain's operators are recorded before their operands are restored
        if known and known.storage() is not storage:
            return None
        if known:
            return known if not known.edges or known.edges == self._backend.edges(storage) else None
        root = Value(None, block)
        root.home = weakref.ref(storage)
        self._roots[block] = weakref.ref(root)
        if not self._backend.protect(block):
            return None
        root.edges = self._backend.edges(storage)
        return root

    def _give_up(self, root: Value) -> None:
        """A root is about to be written. If a dropped value comes from it, the tape takes a copy.

        An update inside backward writes a weight when all that came from it has been used.
        """
        if root.held is not None:
            if not (self.in_use or in_backward() or self._dropped()):
                self._clear()
                return
            calls = _calls_from(root)
            if self.in_use or any(value.dropped for call in calls for value in _outputs(call)):
                with bare_kernels():
                    self._copy_root(root)
                return
            for call in calls:
                call.has_inputs = False
        root.home = root.held = None
        self._roots.pop(root.block, None)

    def _copy_root(self, root: Value) -> None:
        assert root.held is not None
        root.held, root.edges = self._backend.duplicate(root.held, root.edges), None
        root.home = None
        self._roots.pop(root.block, None)

    def _make(self, wanted: Iterable[Value]) -> None:
        """Recomputes, in their first order, the calls that these values lack. No plan is needed."""
        wanted = set(wanted)
        calls = _calls_for(wanted)
        # Holding the storages keeps the program from freeing one that is counted on.
        present = {v: v.storage() for call in calls for v in call.inputs}
        last_uses = {value: call for call in calls for value in call.inputs}
        depth = len(self.in_use)
        try:
            self.in_use += last_uses, wanted
            for call in calls:
                ending = {value for value in call.inputs if last_uses[value] is call}
                done = {value for value in ending if present[value] is None} - wanted
                for value in self._recompute(call, call.written & done):
                    if value not in last_uses and value not in wanted:
                        value.held = None
                for value in done:
                    value.held = None
                for value in ending:
                    del last_uses[value], present[value]
        finally:
            del self.in_use[depth:]

    def _recompute(self, call: Call, consumed: set[Value]) -> Sequence[Value]:
        """Inputs that it writes are copied first, unless they are `consumed`."""
        storages, unprotections = {}, self.unprotections
        for value in call.inputs:
            storage = self.storage_of(value)
            if value in consumed and value.call:
                storage = storage if value.held is storage else self._backend.duplicate(storage)
                value.held = None
            elif value in call.written:
                storage = self._backend.duplicate(storage)
            storages[value] = storage
        missing = _missing_outputs(call)
        started = perf_counter()
        with self._backend.holding(storages.values()):
            tensors = call.run_again(storages, self._backend.run, missing.values())
        self.spent_seconds += perf_counter() - started
        if self.unprotections != unprotections:  # a signal handler may have changed an input
            del tensors, storages
            return self._recompute(call, set())
        self.recomputed += 1
        self.recomputed_seconds += call.seconds
        self.clock = call.order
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


def _fills_storage(info: OperatorInfo, tensor: torch.Tensor, args: tuple[Any, ...]) -> bool:
    """Whether an operator that works in place leaves none of the old bytes of this operand."""
    return (
        info.row.overwrites
        and tensor is args[0]
        and not tensor.storage_offset()
        and tensor.nbytes == storage_bytes(tensor.untyped_storage())
        and is_dense(tensor)
    )


def _missing_outputs(call: Call) -> dict[Value, int]:
    return {
        value: index
        for index, reference in call.outputs
        if (value := reference()) and value.storage() is None
    }


def _outputs(call: Call) -> list[Value]:
    """Without those that have become roots."""
    return [value for _, output in call.outputs if (value := output()) and value.call]


def _calls_from(root: Value) -> set[Call]:
    """Those that could not be made again without it."""
    calls: set[Call] = set()
    pending = [root]
    while pending:
        for user in pending.pop().users:
            if (call := user()) and call.has_inputs is not False and call not in calls:
                calls.add(call)
                pending += _outputs(call)
    return calls


def _calls_for(wanted: Iterable[Value]) -> list[Call]:
    calls: set[Call] = set()
    pending = list(wanted)
    while pending:
        value = pending.pop()
        if value.call and value.call not in calls and value.storage() is None:
            calls.add(value.call)
            pending += value.call.inputs
    return sorted(calls, key=lambda call: call.order)
