"""`split`, `salloc` and `merge` for a GPU's storages, and the room that they make.

A storage keeps its identity, and so its views, ties and version counter. Its address changes.
Callers hold the gate's lock.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

import torch

from snugfit.errors import DataError, StorageError
from snugfit.memory.cuda.blocks import Block, Ledger
from snugfit.memory.cuda.budget import GpuBudget
from snugfit.memory.cuda.device import Gpu, is_out_of_memory
from snugfit.memory.cuda.fragments import cheapest_to_clear
from snugfit.memory.cuda.spill import ALIGNMENT_BYTES
from snugfit.memory.cuda.tiers import Tiers
from snugfit.memory.recompute.calls import bytes_of
from snugfit.sources import source_of
from snugfit.system.signals import Uninterrupted
from snugfit.torch_internals import bare_kernels, resize_storage, storage_address, swap_memory
from snugfit.units import round_up

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _moving(
    method: Callable[Concatenate["VTensors", _Arguments], _Result],
) -> Callable[Concatenate["VTensors", _Arguments], _Result]:
    """It runs to its end, on the compute stream, and its own operators are not traced."""

    @functools.wraps(method)
    def move(self: "VTensors", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if self._is_moving:
            return method(self, *args, **kwargs)
        with Uninterrupted(), bare_kernels(), self.gpu.on(self.gpu.compute):
            try:
                self._is_moving = True
                return method(self, *args, **kwargs)
            finally:
                self._is_moving = False

    return move


class VTensors:
    """The executor's `Backend`."""

    def __init__(self, gpu: Gpu, budget: GpuBudget, ledger: Ledger, tiers: Tiers) -> None:
        self.gpu, self.budget, self.ledger, self.tiers = gpu, budget, ledger, tiers
        self.evicted_bytes = 0  # outside any plan
        self.prepare_to_move: Callable[[], bool] = lambda: True  # false if nothing may move now
        self._avoids_writes = self._is_moving = False
        # Each by number, and in order.
        self._leaving: dict[int, Block] = {}
        self._arriving: dict[int, Block] = {}
        self._awaited: dict[int, Block] = {}  # their merges wait for room

    def avoid_writes(self, avoids_writes: bool) -> None:
        self._avoids_writes = avoids_writes

    def split(self, number: int, start: float, stop: float) -> None:
        self._awaited.pop(number, None)
        block = self.ledger.blocks.get(number)
        if block and block.is_present and not block.pins and number not in self._leaving:
            self._split(block, round_up(round(stop * block.size_bytes), ALIGNMENT_BYTES))

    def merge(self, number: int, start: float, stop: float) -> None:
        """All of a storage returns at once."""
        if block := self.ledger.blocks.get(number):
            self._awaited[number] = block
            self.catch_up()

    def catch_up(self) -> None:
        """Takes note of what has died or has finished moving, and starts the merges that fit."""
        if self.ledger.dead:
            with Uninterrupted():
                for block in self.ledger.take_dead():
                    self._forget(block)
        for moving in (self._leaving, self._arriving):
            while moving and (block := next(iter(moving.values()))).transfer:
                if not block.transfer.has_succeeded():
                    break
                self._finish(block)
        while self._awaited and self._try_merge(block := next(iter(self._awaited.values()))):
            self._awaited.pop(block.number, None)

    def bring(self, blocks: Sequence[Block]) -> None:
        """Makes pinned blocks ready for the compute stream. The allocator may refuse."""
        for block in blocks:
            if not block.is_present or block.number in self._leaving:
                self.make_room(block.size_bytes * (not block.is_present))
                self._merge(block)
        for block in blocks:
            if block.transfer:
                self._finish(block)
            self.ledger.touch(block)

    def note_write(self, block: Block) -> None:
        self.ledger.note_change(block)
        if block.pieces:
            self._discard_copy(block)

    def make_room(self, size_bytes: int) -> None:
        """As far as it can. A step that avoids writes uses up the slack first."""
        is_short = self._shortage(size_bytes) > 0 and self._await_room(size_bytes) > 0
        if is_short and self.prepare_to_move():
            self.evict(self._shortage(size_bytes), only_saved=self._avoids_writes)

    def evict(self, size_bytes: int, *, only_saved: bool = False) -> bool:
        """Frees this much if it can, the longest unused first. Returns whether it freed any."""
        target_bytes = (before := self.ledger.resident_bytes) - size_bytes
        while self._leaving and self.ledger.resident_bytes > target_bytes:
            self._finish(next(iter(self._leaving.values())))
        idle = [block for block in self.ledger.resident.values() if not block.pins]
        if self.tiers.pool.is_full:
            idle.sort(key=lambda block: not block.is_in_file)
        if self._avoids_writes:
            saved = [b for b in idle if b.saved_bytes >= b.size_bytes or b.is_in_file]
            idle = saved if only_saved else list(dict.fromkeys(saved + idle))
        short_bytes, victims = self.ledger.resident_bytes - target_bytes, []
        for block in idle:
            if short_bytes <= 0:
                break
            short_bytes -= block.resident_bytes
            victims.append(block)
        self.take_out(victims)
        return self.ledger.resident_bytes < before

    def make_gap(self, size_bytes: int) -> bool:
        """The allocator has refused this much. Returns whether anything was freed for it."""
        before = self.ledger.resident_bytes
        self.make_room(size_bytes)
        self.finish(self._leaving.values())
        if self.ledger.resident_bytes == before:
            idle = {
                storage_address(memory): block
                for block in self.ledger.resident.values()
                if (memory := block.storage() if block.is_present else block.rest) is not None
                and not block.pins
            }
            unreserved_bytes = self.budget.cap_bytes - self.gpu.usage().reserved_bytes
            places = cheapest_to_clear(
                self.gpu.large_segments(), idle, size_bytes, unreserved_bytes
            )
            self.take_out([idle[address] for address in places])
        return self.ledger.resident_bytes < before

    @_moving
    def take_out(self, blocks: Iterable[Block]) -> None:
        """All of each, and at once."""
        for block in blocks:
            if block.resident_bytes and block.number not in self._leaving:
                self.evicted_bytes += block.resident_bytes
                self._split(block, block.size_bytes)
        self.finish(self._leaving.values())

    def finish(self, blocks: Iterable[Block]) -> None:
        for block in list(blocks):
            if block.transfer:
                self._finish(block)

    @_moving
    def drop(self, block: Block) -> None:
        self.finish([block])
        self._discard_copy(block)
        block.is_dropped, block.rest = True, None
        self._release(block)

    @_moving
    def restore(self, block: Block, source: torch.UntypedStorage) -> None:
        if (storage := self.salloc(block)) is not None:
            bytes_of(storage).copy_(bytes_of(source))
            block.is_dropped = False

    @_moving
    def donate(self, donor: Block, heir: Block) -> bool:
        """Drops one, and gives its memory to another that has none yet."""
        self.finish([donor])
        storages = donor.storage(), heir.storage()
        if donor.pins or not (donor.is_present and swap_memory(*storages)):
            return False
        heir.is_present = heir.has_moved = True
        self.ledger.recount(heir)
        self.drop(donor)
        return True

    def salloc(self, block: Block) -> torch.UntypedStorage | None:
        """Gives a storage memory from torch's allocator, if it is still alive."""
        if (storage := block.storage()) is not None:
            resize_storage(storage, block.size_bytes)
            block.is_present = block.has_moved = True
            self.ledger.recount(block)
        return storage

    def forget(self, block: Block) -> None:
        """It is dead, or has been brought and stays where it is."""
        with Uninterrupted():
            self._forget(block)

    @_moving
    def shrink_pool(self) -> None:
        self.finish(self.ledger.blocks.values())
        slab = self.tiers.pool.last_slab()
        for block in self.ledger.blocks.values():
            self._demote(block, slab.start)
        self.tiers.pool.shrink()

    def _forget(self, block: Block) -> None:
        self._awaited.pop(block.number, None)
        if block.pieces:
            self._discard_copy(block)
        self.ledger.remove(block)

    def _shortage(self, size_bytes: int) -> int:
        return self.ledger.resident_bytes + size_bytes - self.budget.room_bytes

    def _await_room(self, size_bytes: int) -> int:
        """Waits for what is leaving anyway. Returns how much is still short."""
        while (short_bytes := self._shortage(size_bytes)) > 0:
            if self.budget.widen(short_bytes):
                continue
            if not self._leaving:
                break
            self._finish(next(iter(self._leaving.values())))
        return short_bytes

    def _try_merge(self, block: Block) -> bool:
        if block.is_dropped or (block.is_present and block.number not in self._leaving):
            return True
        if not block.is_present and self._await_room(block.size_bytes) > 0:
            return False
        try:
            self._merge(block)
        except RuntimeError as error:  # its operator will make room
            if not is_out_of_memory(error):
                raise
        return True

    @_moving
    def _split(self, block: Block, leaving_bytes: int) -> None:
        """Starts to take its first bytes out. Those that have a copy go at once."""
        if (storage := block.storage()) is None:
            return
        self.finish([block])
        if block.is_present and leaving_bytes < block.size_bytes:
            block.rest = self._copy_of(bytes_of(storage)[leaving_bytes:])
            self.ledger.recount(block)
        source, offset = storage, 0
        if not block.is_present and block.rest is not None:
            source, offset = block.rest, block.size_bytes - block.rest_bytes
        start, stop = block.saved_bytes, block.size_bytes - block.rest_bytes * block.is_present
        if start >= stop:
            self._release(block)
            return
        make_room = functools.partial(self._make_room_in_pool, block)
        pieces = self.tiers.place(start, stop, source_of(storage), make_room)
        data = bytes_of(source)
        block.transfer = self.tiers.send(pieces, data[start - offset :] if start else data, start)
        block.pieces, block.held = block.pieces + pieces, storage
        self._leaving[block.number] = block

    @_moving
    def _merge(self, block: Block) -> None:
        assert not block.is_dropped
        if block.number in self._leaving:
            self._finish(block, may_release=not block.is_present)
        if not block.is_present and (storage := self.salloc(block)) is not None:
            data = bytes_of(storage)
            if block.rest is not None:
                away_bytes = block.size_bytes - block.rest_bytes
                data[away_bytes:].copy_(bytes_of(block.rest))
                data = data[:away_bytes]
            block.transfer, block.held = self.tiers.fetch(block.pieces, data), storage
            self._arriving[block.number] = block
            self.ledger.touch(block)
        block.rest = None
        self.ledger.recount(block)

    @_moving
    def _finish(self, block: Block, *, may_release: bool = True) -> None:
        """Has the compute stream wait for its transfer. If the drive fails, nothing is lost."""
        assert block.transfer
        is_leaving = block.number in self._leaving
        try:
            self.tiers.finish(block.transfer)
        except (StorageError, DataError):
            if is_leaving:
                self._stay(block)
            else:
                block.transfer = self.tiers.fetch_again(block.transfer)
            raise
        (self._leaving if is_leaving else self._arriving).pop(block.number)
        if is_leaving and may_release:
            self._release(block)
        block.transfer = block.held = None

    def _stay(self, block: Block) -> None:
        """Undoes a split whose write has failed."""
        if block.is_present:
            block.rest = None
        valid_bytes = 0 if block.is_present else block.size_bytes - block.rest_bytes
        self.tiers.free([piece for piece in block.pieces if piece.start >= valid_bytes])
        block.pieces = [piece for piece in block.pieces if piece.start < valid_bytes]
        block.transfer = block.held = None
        del self._leaving[block.number]
        self.ledger.recount(block)

    def _release(self, block: Block) -> None:
        """Frees its memory, or its rest if it has only that."""
        if not block.is_present:
            block.rest = None
        elif (storage := block.storage()) is not None:
            resize_storage(storage, 0)
        block.is_present = False
        self.ledger.recount(block)

    def _copy_of(self, data: torch.Tensor) -> torch.UntypedStorage | None:
        """None if there is no room for it."""
        try:
            return None if self._await_room(len(data)) > 0 else data.clone().untyped_storage()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return None

    def _discard_copy(self, block: Block) -> None:
        pieces, block.pieces = block.pieces, []
        self.tiers.free(pieces)

    def _make_room_in_pool(self, newcomer: Block) -> bool:
        """The pool is for what changes. The rest needs to be written to the drive only once."""
        is_changing = self.ledger.is_changing
        for block in self.ledger.blocks.values() if is_changing(newcomer) else ():
            if block is newcomer or block.transfer or all(p.on_drive for p in block.pieces):
                continue
            if not is_changing(block):
                self._demote(block, 0)
                return True
            if block.is_present:
                self._discard_copy(block)
                return True
        return False

    def _demote(self, block: Block, start: int) -> None:
        """Moves its pieces from this place in the pool onward to the drive."""
        for piece in list(block.pieces):
            if not piece.on_drive and piece.extent.start >= start:
                index = block.pieces.index(piece)
                block.pieces[index : index + 1] = self.tiers.demote(
                    piece, source_of(block.storage())
                )
