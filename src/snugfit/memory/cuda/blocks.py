"""The accounts of a GPU's storages. Nothing here moves memory."""

import functools
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from snugfit.memory.cuda.tiers import Piece, Transfer
from snugfit.sources import source_of
from snugfit.torch_internals import storage_address, storage_bytes
from snugfit.trace.recording import BlockRecord

_LEFT_ALONE = "_snugfit_left_alone"  # set on a storage


@dataclass(slots=True, eq=False)
class Block:
    """A storage that may move. While it is not present it has no memory at all.

    So an access that goes unseen fails. In a storage that had only shrunk, it would read on into
    another tensor.
    """

    number: int
    key: int  # the storage's `id`
    reference: weakref.ref[torch.UntypedStorage]
    size_bytes: int
    born_in_step: int  # 0 if none made it
    changed_in_step: int
    steps_between_changes: int = 0
    is_present: bool = True  # it has its memory, though its bytes may be on their way
    is_dropped: bool = False
    is_read_only: bool = False
    has_moved: bool = False
    pins: int = 0
    rest: torch.UntypedStorage | None = None  # its last bytes, if those stay on the GPU
    pieces: list[Piece] = field(default_factory=list)  # a copy of its first bytes, in order
    transfer: Transfer | None = None
    held: torch.UntypedStorage | None = None  # itself, so that it outlives its transfer
    resident_bytes: int = 0  # as last counted

    def storage(self) -> torch.UntypedStorage | None:
        return self.reference()

    @property
    def is_in_file(self) -> bool:
        """As a frozen weight is. It can leave with no write."""
        return source_of(self.reference()) is not None

    @property
    def rest_bytes(self) -> int:
        return 0 if self.rest is None else storage_bytes(self.rest)

    @property
    def saved_bytes(self) -> int:
        return self.pieces[-1].start + len(self.pieces[-1].extent) if self.pieces else 0


class Ledger:
    def __init__(self, smallest_bytes: int) -> None:
        self.smallest_bytes = smallest_bytes  # smaller storages never move
        self.blocks: dict[int, Block] = {}  # by number
        self.resident: OrderedDict[int, Block] = OrderedDict()  # the longest unused first
        self.resident_bytes = 0
        self.operators = 0  # of the trace, that have ended
        self._by_key: dict[int, Block] = {}
        self._numbers = itertools.count(1)
        self._steps, self._in_step = 0, False
        self.is_recording = False  # only a traced step needs the records of blocks that end
        self._first_traced = 0
        self._ended: dict[int, BlockRecord] = {}
        # Filled by the storages' weak references, on any thread, and with no Python code.
        self.dead: dict[int, object] = {}

    def find(self, storage: torch.UntypedStorage) -> Block | None:
        block = self._by_key.get(id(storage))
        return block if block and block.reference() is storage else None

    def find_or_add(self, storage: torch.UntypedStorage) -> Block | None:
        return self.find(storage) or self.add(storage, is_new=False)

    def add(self, storage: torch.UntypedStorage, *, is_new: bool) -> Block | None:
        """None if the storage cannot move."""
        size_bytes = storage_bytes(storage)
        if size_bytes < self.smallest_bytes or _LEFT_ALONE in vars(storage):
            return None
        if not storage.resizable() or not _has_memory(storage):
            return None
        return self._enter(storage, size_bytes, is_new=is_new)

    def add_absent(self, storage: torch.UntypedStorage, size_bytes: int) -> None:
        """It has neither memory nor contents yet."""
        block = self._enter(storage, size_bytes, is_new=True)
        block.is_present = False
        self.recount(block)

    def _enter(self, storage: torch.UntypedStorage, size_bytes: int, *, is_new: bool) -> Block:
        number, step = next(self._numbers), self._steps * (is_new and self._in_step)
        reference = weakref.ref(storage, functools.partial(self.dead.__setitem__, number))
        block = Block(number, id(storage), reference, size_bytes, step, step)
        self.blocks[number] = self._by_key[block.key] = block
        self.recount(block)
        return block

    def remove(self, block: Block) -> None:
        del self.blocks[block.number]
        if self._by_key.get(block.key) is block:
            del self._by_key[block.key]
        block.is_present, block.rest = False, None
        self.recount(block)
        if self.is_recording:
            self._ended[block.number] = self._record(block, self.operators)

    def leave_alone(self, storage: torch.UntypedStorage) -> None:
        vars(storage)[_LEFT_ALONE] = True

    def take_dead(self) -> Iterator[Block]:
        """Each stays listed until the next is asked for, so a Ctrl-C loses none."""
        for number in self.dead.copy():
            if block := self.blocks.get(number):
                yield block
            self.dead.pop(number, None)

    def recount(self, block: Block) -> None:
        resident_bytes = block.size_bytes * block.is_present + block.rest_bytes
        self.resident_bytes += resident_bytes - block.resident_bytes
        block.resident_bytes = resident_bytes
        if resident_bytes:
            self.resident[block.number] = block
        else:
            self.resident.pop(block.number, None)

    def touch(self, block: Block) -> None:
        if block.resident_bytes:
            self.resident.move_to_end(block.number)

    def note_change(self, block: Block) -> None:
        if block.changed_in_step != self._steps:
            block.steps_between_changes = self._steps - block.changed_in_step
            block.changed_in_step = self._steps

    def is_changing(self, block: Block) -> bool:
        """A change is expected again for twice as long as the last one took to come."""
        patience = max(2 * block.steps_between_changes, 2)
        return block.changed_in_step > 0 and self._steps - block.changed_in_step <= patience

    def begin_step(self) -> None:
        self._steps, self._in_step = self._steps + 1, True

    def end_step(self) -> None:
        self._in_step = False

    def begin_trace(self) -> None:
        self.is_recording, self.operators, self._ended = True, 0, {}
        self._first_traced = next(self._numbers)

    def end_trace(self) -> dict[int, BlockRecord]:
        """Every block that has existed since `begin_trace`."""
        if not self.is_recording:
            return {}
        records, self._ended, self.is_recording = self._ended, {}, False
        return records | {number: self._record(b, -1) for number, b in self.blocks.items()}

    def _record(self, block: Block, ended: int) -> BlockRecord:
        older = block.born_in_step != self._steps or block.number < self._first_traced
        return BlockRecord(
            block.size_bytes, ended, older, block.is_in_file, self.is_changing(block)
        )


def _has_memory(storage: torch.UntypedStorage) -> bool:
    """The zeros that some gradients are made of have only a size."""
    try:
        return bool(storage_address(storage))
    except RuntimeError:
        return False
