"""The native core, through ctypes. The records here mirror `native/core/core.h`."""

import array
import ctypes
import enum
import functools
import importlib.util
import itertools
import os
import struct
import sys
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int64, c_void_p, py_object
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from snugfit.errors import SnugfitError
from snugfit.trace.recording import BlockRecord


class Settings(ctypes.Structure):
    _fields_ = [
        (name, c_int64)
        for name in (
            "limit_bytes",
            "page_bytes",
            "smallest_bytes",
            "max_mappings",
            "drive_bytes_per_second",
            "jitter_microseconds",
            "forgetful",
        )
    ]


class Counters(ctypes.Structure):
    _fields_ = (
        ("written_bytes", c_int64),
        ("read_bytes", c_int64),
        ("evicted_bytes", c_int64),
        ("live_bytes", c_int64),
        ("peak_live_bytes", c_int64),
        ("fixed_bytes", c_int64),
        ("peak_fixed_bytes", c_int64),
        ("heap_bytes", c_int64),
        ("reread_bytes", c_int64),
        ("transfers", c_int64),
        ("largest_operator_bytes", c_int64),
        ("write_seconds", c_double),
        ("read_seconds", c_double),
        ("stall_seconds", c_double),
    )

    @property
    def max_fixed_bytes(self) -> int:
        """Resident memory that is not tensors: now, or at its highest in the last step."""
        return int(max(self.fixed_bytes, self.peak_fixed_bytes))


class Origin(enum.IntEnum):
    HEAP = 1
    FOREIGN = 2
    FILE = 3


class CoreOutOfMemory(Exception):
    """The core has no room: the drive failed with `errno`, or else `needed_bytes` do not fit."""

    def __init__(self, errno: int, needed_bytes: int) -> None:
        super().__init__(errno, needed_bytes)
        self.errno, self.needed_bytes = errno, needed_bytes


class _TrialError(Exception):
    """What torch is to raise for the failure that `hook_allocator` stages."""


class ProtectedError(Exception):
    """An operator cannot begin: these operands are dropped, or read-only and to be written."""

    def __init__(self, blocks: list[int]) -> None:
        self.blocks = blocks  # one for each operand, 0 where it is not in the way


class Outcome(NamedTuple):
    created: dict[int, int]  # the blocks that outlived the operator, by their address
    workspace_bytes: int
    hidden_bytes: int
    exported: int  # whether code outside torch can write to an operand


class Parking(NamedTuple):
    written_bytes: int
    shared_bytes: int  # left in memory, since a fork has the same pages


COOLING_REQUEST = -(2**63)  # of `next_pending_fault`

Finalizer = Callable[[int, object], None]  # for `Core.when_freed`

_OUTCOME = struct.Struct("qqqq")
_BLOCK_RECORD = struct.Struct("qqqqqq")
_MAX_CREATED = 1024
_PROTECTED = 1  # a status of `begin_operator`


class _Binding(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("codes", c_char_p), ("address", c_void_p), ("gil", c_int64))


def _check(status: int) -> None:
    if status:
        raise CoreOutOfMemory(-status, 0) if status < 0 else CoreOutOfMemory(0, status)


class _Status(c_int64):
    """As a function's result type, it raises `CoreOutOfMemory`."""

    def _check_retval_(self) -> None:
        _check(self.value)


_TYPES: dict[str, Any] = {
    "v": None,
    "?": c_bool,
    "q": c_int64,
    "d": c_double,
    "P": c_void_p,
    "O": py_object,
    "s": _Status,
}


def _load_functions(path: str) -> SimpleNamespace:
    """As `native/core/binding.h` describes them."""
    table = ctypes.CDLL(path).snugfit_bindings
    table.restype = ctypes.POINTER(_Binding)
    functions = {}
    for binding in itertools.takewhile(lambda binding: binding.name, table()):
        prototype = ctypes.PYFUNCTYPE if binding.gil else ctypes.CFUNCTYPE
        types = (_TYPES[code] for code in binding.codes.decode())
        functions[binding.name.decode()] = prototype(*types)(binding.address)
    return SimpleNamespace(**functions)


class Core:
    """The one core of this process. Blocks are named by number.

    It has every function of `native/core/api.cpp`. The methods here wrap those that take buffers.
    """

    def __init__(self, path: str) -> None:
        self._native = _load_functions(path)
        self.evictions = c_int64.from_address(self._native.evictions())
        self._ids = (c_int64 * _MAX_CREATED)()
        self._created = (c_int64 * (2 * _MAX_CREATED))()
        self._outcome = ctypes.create_string_buffer(_OUTCOME.size)
        self._references: dict[int, weakref.ref[object]] = {}
        self._prune_at = 0
        self._on_alarm: Callable[[], None] | None = None
        self._alarm = self._ring  # never freed: a call of it may be pending
        for name, function in vars(self._native).items():
            if not hasattr(self, name):
                setattr(self, name, function)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def hook_allocator(
        self, no_room: type[Exception], no_drive: type[Exception], probe: Callable[[], object]
    ) -> bool:
        """Becomes torch's allocator. `probe` makes a tensor, to prove that torch plays along."""
        hook = self._native.hook_allocator
        try:
            return hook(_TrialError, _TrialError) and self._sees(probe) and self._can_fail(probe)
        finally:
            hook(no_room, no_drive)

    def start(self, settings: Settings, swap_directory: Path) -> None:
        self._native.start(ctypes.byref(settings), os.fsencode(swap_directory))

    def counters(self) -> Counters:
        counters = Counters()
        self._native.counters(ctypes.byref(counters))
        return counters

    def wire(self, address: int, size_bytes: int) -> int:
        """Keeps a block resident and writable until `unwire`. Returns it, or 0 if there is none."""
        block = c_int64()
        self._native.wire(address, size_bytes, ctypes.byref(block))
        return block.value

    def hold(self, ticket: int, address: int, size_bytes: int) -> range:
        """Makes writers wait until `release`. Returns the addresses for which it can do that."""
        held = (c_int64 * 2)()
        self._native.hold(ticket, address, size_bytes, held)
        return range(held[0], held[0] + held[1])

    def park_heap(self, directory: Path, max_bytes: int) -> Parking:
        """Writes the heap to a file, and maps that in its place."""
        parking = (c_int64 * 2)()
        self._native.park_heap(os.fsencode(directory), max_bytes, parking)
        return Parking(*parking)

    def set_alarm(self, callback: Callable[[], None] | None) -> None:
        """Has the main thread call `callback`, again and again, while memory is short."""
        self._on_alarm = callback
        self._native.set_alarm(self._alarm, callback is not None)

    def when_freed(self, owner: object, finalizer: Finalizer, argument: int) -> None:
        """Calls `finalizer` when `owner` dies. For a storage, that is before its memory is freed.

        Unlike `weakref.finalize` this runs no Python code, where a Ctrl-C would cancel the call.
        """
        reference = weakref.ref(owner, functools.partial(finalizer, argument))
        self._references[id(reference)] = reference
        if len(self._references) > self._prune_at:
            for key, other in self._references.copy().items():
                if other() is None:
                    self._references.pop(key, None)
            self._prune_at = 2 * len(self._references) + 64

    def end_trace(self) -> dict[int, BlockRecord]:
        """Returns every block that has existed since `begin_trace`."""
        address = c_void_p()
        count = self._native.end_trace(ctypes.byref(address))
        records = ctypes.string_at(address, count * _BLOCK_RECORD.size) if count else b""
        return {block: BlockRecord(*rest) for block, *rest in _BLOCK_RECORD.iter_unpack(records)}

    def begin_operator(self, operands: list[int], headroom_bytes: int) -> list[int]:
        """Makes operands resident and pins them. Returns their blocks, 0 where there is none.

        `operands` holds three numbers for each: its address, its bytes, and whether it is written.
        """
        count = len(operands) // 3
        if count > len(self._ids):
            self._ids = (c_int64 * count)()
        packed = array.array("q", operands).tobytes()
        if status := self._native.begin_operator(packed, count, headroom_bytes, self._ids):
            if status == _PROTECTED:
                raise ProtectedError(self._ids[:count])
            _check(status)
        return self._ids[:count]

    def end_operator(self, is_counted: bool) -> Outcome:
        """Unpins. Recomputations and tiles are not counted among the trace's operators."""
        self._native.end_operator(self._outcome, self._created, _MAX_CREATED, is_counted)
        workspace_bytes, hidden_bytes, count, exported = _OUTCOME.unpack(self._outcome)
        pairs = self._created
        created = {pairs[2 * index + 1]: pairs[2 * index] for index in range(count)}
        return Outcome(created, workspace_bytes, hidden_bytes, exported)

    def _sees(self, probe: Callable[[], object]) -> bool:
        counts = self.hooked_allocations, self.hooked_frees
        before = [count() for count in counts]
        probe()
        return all(count() > old for count, old in zip(counts, before, strict=True))

    def _can_fail(self, probe: Callable[[], object]) -> bool:
        self.fail_next_allocation(True)
        try:
            probe()
        except Exception as error:
            return isinstance(error, _TrialError)
        return False

    def _ring(self) -> None:
        if self._on_alarm:
            self._on_alarm()


@functools.cache
def load_core() -> Core:
    if sys.platform != "linux":
        raise SnugfitError(f"snugfit's memory budget needs Linux, and this is {sys.platform}.")
    spec = importlib.util.find_spec("snugfit.memory._core")
    if spec is None or spec.origin is None:
        raise SnugfitError("snugfit's native core is not built. Install the package with pip.")
    return Core(spec.origin)
