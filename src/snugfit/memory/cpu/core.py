"""The native core, through ctypes. The records here mirror `native/core/core.h`."""

import ctypes
import enum
import functools
import importlib.util
import os
import struct
import sys
import weakref
from collections.abc import Callable
from ctypes import c_char_p, c_double, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any, NamedTuple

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
    """An operator cannot begin: these operands are dropped, or sealed and about to be written."""

    def __init__(self, blocks: list[int]) -> None:
        self.blocks = blocks  # one for each operand, 0 where it is not in the way


class Outcome(NamedTuple):
    created: dict[int, int]  # the blocks that outlived the operator, by their address
    workspace_bytes: int
    hidden_bytes: int
    exported: int  # whether code outside torch can write to an operand
    stall_seconds: float


Finalizer = Callable[[int, object], None]  # for `Core.when_freed`

_OUTCOME = struct.Struct("qqqqd")
_BLOCK_RECORD = struct.Struct("qqqqq")
_MAX_CREATED = 1024
_PROTECTED = 1  # a status

# The result type of each function, then its argument types.
_SIGNATURES: dict[str, tuple[type | None, ...]] = {
    "hook_allocator": (c_int64, py_object, py_object),
    "hooked_allocations": (c_int64,),
    "hooked_frees": (c_int64,),
    "fail_next_allocation": (None, c_int64),
    "hook_mutexes": (c_int64,),
    "reserve_generator": (None, c_int64, c_void_p, c_double),
    "release_generator": (c_int64, c_int64),
    "start": (c_int64, c_void_p, c_char_p),
    "stop": (None,),
    "counters": (None, c_void_p),
    "set_slack": (None, c_int64),
    "avoid_writes": (None, c_int64),
    "set_limit": (None, c_int64),
    "set_uncounted": (None, c_int64),
    "hold_allocations": (None, c_int64),
    "swap_changed_at": (c_int64,),
    "demote": (None, c_void_p, c_size_t),
    "make_room": (c_int64, c_size_t),
    "reserve": (c_int64, c_size_t),
    "is_in_operator": (c_int64,),
    "set_alarm": (None, py_object, c_int64),
    "adopt": (c_int64, c_void_p, c_size_t, c_int64),
    "set_source": (None, c_int64, c_int64, c_int64),
    "disown": (None, c_int64, py_object),
    "disown_at": (None, c_void_p, c_size_t),
    "export_block": (c_int64, c_void_p, c_size_t),
    "wire": (c_int64, c_void_p, c_size_t, c_void_p),
    "unwire": (None, c_int64),
    "wire_new_blocks": (None, c_int64),
    "expose": (None, c_void_p, c_size_t),
    "end_export": (None, c_int64, py_object),
    "watch_file": (None, c_void_p, c_size_t),
    "unwatch_file": (None, c_void_p, py_object),
    "hold": (None, c_int64, c_void_p, c_size_t, c_void_p),
    "release": (None, c_int64),
    "copy_out": (c_int64, c_void_p, c_void_p, c_size_t, c_int64),
    "release_zero_pages": (c_int64, c_void_p, c_size_t),
    "allocate_unbacked": (None, c_int64),
    "allocate_zeroed": (None, c_int64),
    "protect": (c_int64, c_int64),
    "unprotect": (None, c_int64),
    "drop": (c_int64, c_int64),
    "restore": (c_int64, c_int64, c_void_p),
    "next_pending_fault": (c_int64, c_int64),
    "stop_fault_server": (None,),
    "read_through": (c_int64, c_void_p, c_void_p, c_size_t),
    "split": (None, c_int64, c_double, c_double),
    "merge": (None, c_int64, c_double, c_double),
    "begin_step": (c_int64,),
    "end_step": (c_int64, c_void_p),
    "begin_operator": (c_int64, c_char_p, c_size_t, c_int64, c_void_p),
    "end_operator": (None, c_void_p, c_void_p, c_size_t, c_int64),
}


class Core:
    """The one core of this process. Calls release the GIL. Blocks are named by number."""

    def __init__(self, path: str) -> None:
        self._library = library = ctypes.CDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, f"sf_{name}")
            function.restype, function.argtypes = result, arguments

        self.fail_next_allocation: Callable[[bool], None] = library.sf_fail_next_allocation
        self.hook_mutexes: Callable[[], int] = library.sf_hook_mutexes
        self.reserve_generator: Callable[[int, int, float], None] = library.sf_reserve_generator
        self.release_generator: Callable[[int], int] = library.sf_release_generator
        self.stop: Callable[[], None] = library.sf_stop
        self.set_slack: Callable[[int], None] = library.sf_set_slack
        self.avoid_writes: Callable[[bool], None] = library.sf_avoid_writes
        self.set_limit: Callable[[int], None] = library.sf_set_limit
        self.set_uncounted: Callable[[int], None] = library.sf_set_uncounted
        self.hold_allocations: Callable[[bool], None] = library.sf_hold_allocations
        self.swap_changed_at: Callable[[], int] = library.sf_swap_changed_at
        self.demote: Callable[[int, int], None] = library.sf_demote
        self.set_source: Callable[[int, int, int], None] = library.sf_set_source
        self.adopt: Callable[[int, int, Origin], int] = library.sf_adopt
        self.disown: Finalizer = library.sf_disown
        self.disown_at: Callable[[int, int], None] = library.sf_disown_at
        self.export_block: Callable[[int, int], int] = library.sf_export_block
        self.unwire: Callable[[int], None] = library.sf_unwire
        self.wire_new_blocks: Callable[[bool], None] = library.sf_wire_new_blocks
        self.expose: Callable[[int, int], None] = library.sf_expose
        self.end_export: Finalizer = library.sf_end_export
        self.watch_file: Callable[[int, int], None] = library.sf_watch_file
        self.unwatch_file: Finalizer = library.sf_unwatch_file
        self.release: Callable[[int], None] = library.sf_release
        self.copy_out: Callable[[int, int, int, int], int] = library.sf_copy_out
        self.release_zero_pages: Callable[[int, int], int] = library.sf_release_zero_pages
        self.allocate_unbacked: Callable[[bool], None] = library.sf_allocate_unbacked
        self.allocate_zeroed: Callable[[bool], None] = library.sf_allocate_zeroed
        self.protect: Callable[[int], int] = library.sf_protect
        self.unprotect: Callable[[int], None] = library.sf_unprotect
        self.drop: Callable[[int], int] = library.sf_drop
        self.next_pending_fault: Callable[[int], int] = library.sf_next_pending_fault
        self.stop_fault_server: Callable[[], None] = library.sf_stop_fault_server
        self.split: Callable[[int, float, float], None] = library.sf_split
        self.merge: Callable[[int, float, float], None] = library.sf_merge
        self.is_in_operator: Callable[[], int] = library.sf_is_in_operator
        self.begin_step: Callable[[], int] = library.sf_begin_step

        def with_gil(name: str, argument: type) -> Callable[[Any], int]:
            return ctypes.PYFUNCTYPE(c_int64, argument)((f"sf_{name}", ctypes.PyDLL(path)))

        self.is_faulting = with_gil("is_faulting", c_size_t)  # still true at the next line
        self.pause_main_thread = with_gil("pause_main_thread", c_int64)
        self.free_nodes_iteratively = with_gil("free_nodes_iteratively", py_object)

        self._ids = (c_int64 * _MAX_CREATED)()
        self._created = (c_int64 * (2 * _MAX_CREATED))()
        self._outcome = ctypes.create_string_buffer(_OUTCOME.size)
        self._references: dict[int, weakref.ref[object]] = {}
        self._prune_at = 0
        self._on_alarm: Callable[[], None] | None = None
        self._alarm = self._ring  # never freed: a call of it may be pending

    def hook_allocator(
        self, no_room: type[Exception], no_drive: type[Exception], probe: Callable[[], object]
    ) -> bool:
        """Becomes torch's allocator. `probe` makes a tensor, to prove that torch plays along."""
        hook = self._library.sf_hook_allocator
        try:
            is_hooked = bool(hook(_TrialError, _TrialError))
            return is_hooked and self._sees(probe) and self._can_refuse(probe)
        finally:
            hook(no_room, no_drive)

    def start(self, settings: Settings, swap_directory: Path) -> None:
        if errno := self._library.sf_start(ctypes.byref(settings), os.fsencode(swap_directory)):
            raise CoreOutOfMemory(errno, 0)

    def counters(self) -> Counters:
        counters = Counters()
        self._library.sf_counters(ctypes.byref(counters))
        return counters

    def make_room(self, size_bytes: int = 0) -> None:
        """Evicts until the process may grow by this much."""
        if status := self._library.sf_make_room(size_bytes):
            raise _out_of_memory(status)

    def reserve(self, size_bytes: int) -> None:
        """The same, and the running operator's allocations then leave that much alone."""
        if status := self._library.sf_reserve(size_bytes):
            raise _out_of_memory(status)

    def wire(self, address: int, size_bytes: int) -> int:
        """Keeps a block resident and writable until `unwire`. Returns it, or 0 if there is none."""
        block = c_int64()
        if status := self._library.sf_wire(address, size_bytes, ctypes.byref(block)):
            raise _out_of_memory(status)
        return block.value

    def hold(self, ticket: int, address: int, size_bytes: int) -> range:
        """Makes writers wait until `release`. Returns the addresses for which it can do that."""
        held = (c_size_t * 2)()
        self._library.sf_hold(ticket, address, size_bytes, held)
        return range(held[0], held[0] + held[1])

    def read_through(self, to: int, address: int, size_bytes: int) -> None:
        """Copies without making the source resident."""
        if status := self._library.sf_read_through(to, address, size_bytes):
            raise _out_of_memory(status)

    def restore(self, block: int, address: int) -> None:
        """Gives a dropped block the frames of the new block at this address."""
        if status := self._library.sf_restore(block, address):
            raise _out_of_memory(status)

    def set_alarm(self, callback: Callable[[], None] | None) -> None:
        """Has the main thread call `callback`, again and again, while memory is short."""
        self._on_alarm = callback
        self._library.sf_set_alarm(self._alarm, callback is not None)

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

    def end_step(self) -> dict[int, BlockRecord]:
        """Returns every block that existed during the step."""
        address = c_void_p()
        count = self._library.sf_end_step(ctypes.byref(address))
        records = ctypes.string_at(address, count * _BLOCK_RECORD.size) if count else b""
        return {block: BlockRecord(*rest) for block, *rest in _BLOCK_RECORD.iter_unpack(records)}

    def begin_operator(self, operands: list[int], headroom_bytes: int) -> list[int]:
        """Makes operands resident and pins them. Returns their blocks, 0 where there is none.

        `operands` holds three numbers for each: its address, its bytes, and whether it is written.
        """
        count = len(operands) // 3
        if count > len(self._ids):
            self._ids = (c_int64 * count)()
        packed = struct.pack(f"{len(operands)}q", *operands)
        if status := self._library.sf_begin_operator(packed, count, headroom_bytes, self._ids):
            raise (
                ProtectedError(self._ids[:count])
                if status == _PROTECTED
                else _out_of_memory(status)
            )
        return self._ids[:count]

    def end_operator(self, is_counted: bool) -> Outcome:
        """Unpins. Replays and tiles are not operators of the step."""
        self._library.sf_end_operator(self._outcome, self._created, _MAX_CREATED, is_counted)
        workspace_bytes, hidden_bytes, count, exported, stall_seconds = _OUTCOME.unpack(
            self._outcome
        )
        pairs = self._created[: 2 * count]
        created = dict(zip(pairs[1::2], pairs[::2], strict=True))
        return Outcome(created, workspace_bytes, hidden_bytes, exported, stall_seconds)

    def _sees(self, probe: Callable[[], object]) -> bool:
        counts = self._library.sf_hooked_allocations, self._library.sf_hooked_frees
        before = [count() for count in counts]
        probe()
        return all(count() > old for count, old in zip(counts, before, strict=True))

    def _can_refuse(self, probe: Callable[[], object]) -> bool:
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


def _out_of_memory(status: int) -> CoreOutOfMemory:
    return CoreOutOfMemory(-status, 0) if status < 0 else CoreOutOfMemory(0, status)
