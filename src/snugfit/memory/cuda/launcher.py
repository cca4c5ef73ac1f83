"""Runs an operator with its operands on the GPU. Out of memory, it makes room and retries."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from snugfit.errors import BudgetError, warn
from snugfit.memory.cuda.blocks import Block
from snugfit.memory.cuda.device import is_out_of_memory, requested_bytes
from snugfit.memory.cuda.operators import Operator, OperatorProfile, OperatorProfiles
from snugfit.memory.cuda.vtensors import VTensors
from snugfit.memory.recompute.generators import Draw, drawing
from snugfit.torch_internals import (
    bare_kernels,
    existing_tensors,
    saved_in_graphs,
    storage_bytes,
    storages_in,
)
from snugfit.units import MIB

_Result = TypeVar("_Result")

_FIRST_RELIEF_BYTES = 4 * MIB  # evicted blindly where nothing better is known. It then doubles
_OPERATORS_PER_LOOK = 256  # at the memory that no block accounts for

# Tensors of up to this size have segments of their own, so room for a larger one is none for them.
_SMALL_BYTES, _SMALL_TEMPORARIES = MIB, 6


class Launch(NamedTuple):
    result: Any
    created: list[int]  # blocks
    profile: OperatorProfile
    draw: Draw | None


class _Unrepeatable(Exception):
    """An operator ran out of memory, and may have written some of its result already."""


class _Pinned:
    __slots__ = ("_blocks",)

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks

    def __enter__(self) -> None:
        for block in self._blocks:
            block.pins += 1

    def __exit__(self, *exception: object) -> None:
        for block in self._blocks:
            block.pins -= 1


class Launcher:
    def __init__(self, vtensors: VTensors) -> None:
        self.exact = True
        self.retries = 0
        self.largest_bytes = 0  # of an operator's results and workspace
        self.is_timing = self.is_in_kernel = False
        self.profiles = OperatorProfiles()
        self._vtensors, self._gpu = vtensors, vtensors.gpu
        self._ledger, self._budget = vtensors.ledger, vtensors.budget
        self._launches = 0

    def blocks_of(self, storages: Iterable[torch.UntypedStorage]) -> list[Block | None]:
        return list(map(self._ledger.find_or_add, storages))

    def find_tensors(self) -> None:
        """Takes on those that were made, or resized, where no gate saw it."""
        for block in self._ledger.blocks.values():  # none has a copy, since none has moved yet
            if block.is_present and (storage := block.storage()) is not None:
                block.size_bytes = storage_bytes(storage)
                self._ledger.recount(block)
        tensors = list(existing_tensors())
        self.blocks_of(filter(self._gpu.owns, storages_in([*tensors, *saved_in_graphs(tensors)])))
        self.look_at_memory()

    def launch(
        self, operator: Operator, blocks: Sequence[Block | None], state: torch.Tensor | None = None
    ) -> Launch:
        """`blocks` are those of its operands. A recomputation gives its random `state`."""
        profile = self.profiles.of(operator)
        needed = [block for block in blocks if block]
        with _Pinned(needed):
            if operator.chooses_by_room or not operator.is_repeatable:
                self._prove_room(needed, profile, has_temporaries=not operator.is_repeatable)
            result, draw = self._insist(
                operator, needed, lambda: self._attempt(operator, blocks, profile, state)
            )
        if operator.info.resizes:
            self._forget_resized(operator, blocks)
        made = [s for s in operator.made_storages(result, self._gpu) if not self._ledger.find(s)]
        created = [block.number for s in made if (block := self._ledger.add(s, is_new=True))]
        self._launches += 1
        if not profile.is_measured or self._launches % _OPERATORS_PER_LOOK == 0:
            profile.is_measured = True
            taken_bytes = profile.result_bytes + profile.workspace_bytes
            self.largest_bytes = max(self.largest_bytes, taken_bytes)
            self.look_at_memory()
        return Launch(result, created, profile, draw)

    def run(
        self,
        subject: object,
        blocks: Sequence[Block],
        work: Callable[[], _Result],
        size_bytes: int = 0,
    ) -> _Result:
        """For work that is no operator. It allocates `size_bytes`, and can be repeated."""

        def attempt() -> _Result:
            self._vtensors.make_room(size_bytes)
            return work()

        with _Pinned(blocks):
            return self._insist(subject, blocks, attempt)

    @contextlib.contextmanager
    def holding(self, subject: object, blocks: Sequence[Block]) -> Iterator[None]:
        """They are present at its start, and only work that names them can take them out."""
        with _Pinned(blocks):
            self._insist(subject, blocks, lambda: None)
            yield

    def unpin_all(self) -> None:
        """Between operators. A Ctrl-C may have cut one short before it could."""
        for block in self._ledger.blocks.values():
            block.pins = 0

    def look_at_memory(self) -> None:
        self._vtensors.catch_up()
        self._budget.observe(self._gpu.usage(), self._ledger.resident_bytes)

    def fit_under_cap(self) -> None:
        """The cap stops only new reservations, so older ones above it have to be emptied."""
        self.look_at_memory()
        self._vtensors.make_room(0)
        self._gpu.release_cache()
        while (excess_bytes := self._gpu.usage().reserved_bytes - self._budget.cap_bytes) > 0:
            if not (self._vtensors.prepare_to_move() and self._vtensors.evict(excess_bytes)):
                return
            self._gpu.release_cache()

    def give_up_exactness(self, operator: object) -> None:
        if self.exact:
            self.exact = False
            warn(
                f"{operator} was refused a workspace on the GPU, and did without. Its results may "
                "differ from plain PyTorch's in their last bits. More gpu_memory keeps them "
                "identical."
            )

    def _insist(
        self, subject: object, blocks: Sequence[Block], work: Callable[[], _Result]
    ) -> _Result:
        vtensors, relief_bytes, has_compacted = self._vtensors, _FIRST_RELIEF_BYTES, False
        while True:
            try:
                vtensors.bring(blocks)
                return work()
            except _Unrepeatable as failure:
                raise self._explain(subject, blocks, *failure.args) from None
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                asked_bytes = requested_bytes(error)
            self.retries += 1
            self.look_at_memory()
            if self._budget.widen(asked_bytes):
                continue
            if not vtensors.prepare_to_move():
                raise self._explain(subject, blocks, asked_bytes)
            if asked_bytes and vtensors.make_gap(asked_bytes):
                continue
            if vtensors.evict(relief_bytes := max(2 * relief_bytes, asked_bytes)):
                if not asked_bytes:  # the driver may have refused a library, which has no cache
                    self._gpu.release_cache()
                continue
            if not has_compacted:  # they come back side by side
                has_compacted = True
                vtensors.take_out(blocks)
                self._gpu.release_cache()
            else:
                raise self._explain(subject, blocks, asked_bytes)

    def _explain(self, subject: object, blocks: Sequence[Block], asked_bytes: int) -> Exception:
        operand_bytes = sum(block.size_bytes for block in set(blocks))
        asked_bytes *= all(block.is_present for block in blocks)
        needed_bytes = self._budget.other_bytes + operand_bytes + asked_bytes
        return self._budget.explain(str(subject), needed_bytes)

    def _prove_room(
        self, blocks: Sequence[Block], profile: OperatorProfile, *, has_temporaries: bool
    ) -> None:
        """Has the allocator find room for the result and the workspace, and keep it for them."""
        sizes = list(filter(None, (profile.result_bytes, profile.workspace_bytes)))
        if has_temporaries:
            sizes += [_SMALL_BYTES] * min(-(-sum(sizes) // _SMALL_BYTES), _SMALL_TEMPORARIES)

        def allocate() -> None:
            self._vtensors.make_room(sum(sizes))
            with bare_kernels():
                _ = [torch.empty(n, dtype=torch.uint8, device=self._gpu.device) for n in sizes]

        with contextlib.suppress(BudgetError):  # it then has all that there is
            self._insist("", blocks, allocate)

    def _attempt(
        self,
        operator: Operator,
        blocks: Sequence[Block | None],
        profile: OperatorProfile,
        state: torch.Tensor | None,
    ) -> tuple[Any, Draw | None]:
        self._vtensors.make_room(profile.result_bytes + profile.workspace_bytes)
        for block, is_written in zip(blocks, operator.written, strict=True):
            if block and is_written:
                self._vtensors.note_write(block)
        info = operator.info
        if not info.random:
            return self._run_kernel(operator, profile), None
        generator = info.given_generator(operator.args, operator.kwargs) or self._gpu.generator
        # The state may be set back here, which no other thread must see.
        with drawing(generator, info, on_gpu=True, patience_seconds=math.inf) as draw:
            is_kept = False
            try:
                if state is not None:
                    self._gpu.set_state(generator, state)
                result, is_kept = self._run_kernel(operator, profile), state is None
            finally:
                if not is_kept:
                    self._gpu.set_state(generator, draw.state)
        return result, draw

    def _run_kernel(self, operator: Operator, profile: OperatorProfile) -> Any:
        gpu, info = self._gpu, operator.info
        before = gpu.usage() if operator.chooses_by_room or not profile.is_measured else None
        is_timed = self.is_timing and self.profiles.wants_timing(profile)
        started = gpu.mark(gpu.compute, timed=True) if is_timed else None
        try:
            self.is_in_kernel = True
            result = info.run(*operator.args, **operator.kwargs)
        except RuntimeError as error:
            failures = gpu.usage().failures - before.failures if before else 0
            if isinstance(error, BudgetError) or not (failures or is_out_of_memory(error)):
                raise
            if failures > 1 and is_out_of_memory(error):  # cuDNN remembers what it fell back on
                self.give_up_exactness(operator)
            if not operator.is_repeatable:
                raise _Unrepeatable(requested_bytes(error)) from None
            raise torch.OutOfMemoryError(str(error)) from None
        finally:
            self.is_in_kernel = False
        if started:
            self.profiles.note_timing(profile, started, gpu.mark(gpu.compute, timed=True))
        if before:
            after = gpu.usage()
            if not profile.is_measured:
                profile.result_bytes = sum(map(storage_bytes, operator.made_storages(result, gpu)))
                handed_out_bytes = after.handed_out_bytes - before.handed_out_bytes
                kept_bytes = after.allocated_bytes - before.allocated_bytes
                # Temporaries may have reused one another's memory, and it did fit.
                spare_bytes = self._budget.cap_bytes - after.allocated_bytes
                profile.workspace_bytes = max(min(handed_out_bytes - kept_bytes, spare_bytes), 0)
            if after.failures > before.failures:
                self.give_up_exactness(operator)
        return result

    def _forget_resized(self, operator: Operator, blocks: Sequence[Block | None]) -> None:
        for storage, block in dict(zip(operator.storages, blocks, strict=True)).items():
            if block and storage_bytes(storage) != block.size_bytes:
                self._vtensors.forget(block)
