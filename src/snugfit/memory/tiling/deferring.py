"""The two instructions of a chain: to defer an operator, and to run one in tiles.

A deferred operator returns a real result, with its autograd node, whose storage is born dropped.
Its call is on the tape, so any access that the plan did not expect restores it whole. The same goes
for a donor, an operand that is dropped so that the result can be written over it.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable
from time import thread_time
from typing import Any

import torch

from snugfit.memory.backend import Launch, Taping
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY
from snugfit.memory.operands import find_operands, span_bytes
from snugfit.memory.recompute.calls import Call, Operand, Value
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.chain import Chain, ChainCall, Stage, Storages
from snugfit.memory.tiling.proofs import Proofs
from snugfit.memory.tiling.rows import Rows, can_be_tiles, cut_rows
from snugfit.memory.tiling.rules import reducing_arguments
from snugfit.memory.tiling.tiler import Tiler, all_or_nothing
from snugfit.plan.records import Defer, RunTiled
from snugfit.torch_internals import (
    BelowAutograd,
    OperatorInfo,
    bare_kernels,
    has_dispatch_modes,
    read_switches,
    storage_address,
    tensor_address,
)


class _Pending:
    """An operator of the program, on its way through a chain's instruction."""

    def __init__(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], rows: Rows
    ) -> None:
        self.info, self.args, self.kwargs, self.rows = info, args, kwargs, rows
        self.tensors, self.extents = find_operands(info, args, kwargs)
        self.written = self.extents[2::3]
        self.blocks: list[int] = []
        self.dtype = torch.float32  # of its result
        self.call: Call | None = None  # once it has run, if it goes on the tape
        self.is_taken = False  # its kernel has been reached

    def is_call(self, info: OperatorInfo, args: tuple[Any, ...]) -> bool:
        if info is not self.info:
            return False
        pairs = zip(info.complete(args), info.complete(self.args), strict=True)
        return all(a is b if torch.is_tensor(a) or torch.is_tensor(b) else a == b for a, b in pairs)


class ChainLauncher:
    def __init__(self, core: Core, adopter: Adopter, tiler: Tiler, tape: Tape) -> None:
        self.proofs = Proofs(tiler.pinner)
        self._core, self._adopter, self._tiler, self._tape = core, adopter, tiler, tape
        # Each deferred call's stage, and the storages that it keeps from being freed.
        self._deferred: weakref.WeakKeyDictionary[Call, tuple[Stage, list[torch.UntypedStorage]]]
        self._deferred = weakref.WeakKeyDictionary()

    def launch(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        taping: Taping,
        link: Defer | RunTiled,
    ) -> Launch | None:
        """None if the operator has to run whole. It has then changed nothing."""
        started = thread_time()
        kernel: Callable[[], Any] | None
        with self._tape.lock:
            operator = self._inspect(info, args, kwargs)
            if operator is None:
                return None
            if isinstance(link, Defer):
                kernel = functools.partial(self._defer, operator, link)
            else:
                kernel = self._plan_tiles(operator, link, taping)
            unprotections = self._tape.unprotections
        if kernel is None:
            return None

        def handle(called: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            # Autograd, a pack hook or a tangent's formula may run others. Page faults serve them.
            if operator.is_taken or not operator.is_call(called, args):
                return called.run(*args, **kwargs)
            operator.is_taken = True
            with self._tape.lock, bare_kernels(), all_or_nothing(info):
                # Another thread may have changed an input while the lock was free.
                result = kernel() if unprotections == self._tape.unprotections else None
            return info.run(*args, **kwargs) if result is None else result

        with BelowAutograd(handle):
            result = info.run(*args, **kwargs)
        created = {}
        if not (info.writes or operator.rows.is_reduced) and (block := self._block_of(result)):
            created[tensor_address(result)] = block
        blocks, call = [*operator.blocks, *created.values()], operator.call
        seconds = thread_time() - started
        return Launch(
            result,
            operator.tensors,
            operator.written,
            blocks,
            created,
            0,
            seconds,
            bool(call),
            call,
        )

    def _inspect(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Pending | None:
        if has_dispatch_modes() or info.is_autocast("cpu"):
            return None
        if not (rows := cut_rows(info, args, kwargs)):
            return None
        operator = _Pending(info, args, kwargs, rows)
        try:  # on one element, which shows the result's type and any error in the arguments
            with bare_kernels():
                small = (a.new_zeros([1] * a.dim()) if torch.is_tensor(a) else a for a in args)
                result = info.run(*small, **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None
        operator.dtype = (result[0] if rows.is_reduced else result).dtype
        self._adopter.adopt(t for t in operator.tensors if not self._block_of(t))
        operator.blocks = [self._block_of(tensor) for tensor in operator.tensors]
        sizes = zip(operator.blocks, operator.extents[1::3], strict=True)
        if any(not block and size >= self._adopter.smallest_bytes for block, size in sizes):
            return None  # it can be neither protected nor copied
        return operator if can_be_tiles(operator.dtype) else None

    def _defer(self, operator: _Pending, link: Defer) -> torch.Tensor | None:
        """None if it has to run after all."""
        if operator.rows.is_reduced:
            return None
        overwritten = {}
        if operator.info.writes:
            value = self._tape.value_in(operator.blocks[0])
            if not (value and self._stage_of(value)):
                return None
            if operator.rows.views[0].stream_bytes != value.size_bytes:
                return None
            overwritten[value.block] = value
        if not (call := self._begin_call(operator, overwritten, Taping.PLANNED)):
            return None
        held = [t.untyped_storage() for at, t in enumerate(operator.tensors) if at in link.holds]
        self._deferred[call] = self._stage(operator, *call.template()[1:]), held
        result = operator.args[0] if overwritten else self._new_result(operator)
        return result if self._tape.defer(call, result, self._block_of(result)) else None

    def _plan_tiles(
        self, operator: _Pending, link: RunTiled, taping: Taping
    ) -> Callable[[], Any] | None:
        tape, args, call = self._tape, list(operator.args), None
        if taping and not (operator.info.writes or operator.rows.is_reduced):
            call = self._begin_call(operator, {}, Taping.SPECULATIVE)
        if call:
            args = call.template()[1]
        else:  # the tape has to name only what may be missing
            for at, block in zip(operator.rows.views, operator.blocks, strict=True):
                if (value := tape.value_in(block)) and not (operator.info.writes and at == 0):
                    tensor = args[at]
                    layout = tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()
                    args[at] = Operand(value, *layout, False)
        end = self._stage(operator, args, operator.kwargs, read_switches("cpu"))
        chain = Chain.ending_in(end, self._stage_of, link.tiles)
        donor = self._donor(operator, link, chain)
        if len(chain.tiles) < 2 or (len(chain.stages) == 1 and not donor):
            return None
        unproved = [
            stage
            for stage in chain.stages
            if stage.rows.product and not self.proofs.holds(stage.rows.product, chain.tiles)
        ]
        if not all(stage.may_round for stage in unproved):
            return None
        if unproved:
            self._tiler.give_up_exactness(unproved[0].info.name)
        order = call.order if call else None
        return functools.partial(self._run_tiled, operator, chain, donor, order)

    def _run_tiled(
        self, operator: _Pending, chain: Chain, donor: Value | None, order: int | None
    ) -> Any:
        tape, tiler = self._tape, self._tiler
        if order is not None:
            call = ChainCall(chain, operator.dtype, order, tiler.memory)
            operator.call = call if tape.keep_inputs(call) else None
        if operator.info.writes:
            result = operator.args[0]
            tape.clear_way(operator.blocks[0], to_write=True)
        else:
            result = self._new_result(operator)
        donated = {donor: result.untyped_storage()} if donor and self._donate(donor, result) else {}

        def storages() -> Storages:
            return {v: tape.storage_of(v) for v in chain.inputs if v not in donated} | donated

        depth = len(tape.in_use)
        try:
            tape.in_use.append(chain.inputs)
            for tile in chain.tiles:
                unprotections = None
                while unprotections != tape.unprotections:  # a signal handler may change an input
                    unprotections = tape.unprotections
                    args = chain.prepare(tile, storages(), tiler.run)
                chain.finish(tile, args, tiler.run, result, tiler.memory)
                del args
        finally:
            del tape.in_use[depth:]
        tiler.tiled_operators += 1
        if not operator.rows.is_reduced:
            return result
        _, targets, _, reduction, ignored = operator.info.complete(operator.args)
        return tiler.run(
            operator.info, reducing_arguments(result, targets != ignored, reduction), {}
        )

    def _donor(self, operator: _Pending, link: RunTiled, chain: Chain) -> Value | None:
        if link.donor is None or link.donor >= len(operator.blocks) or operator.info.writes:
            return None
        value, rows = self._tape.value_in(operator.blocks[link.donor]), operator.rows
        result_bytes = torch.Size(rows.shape).numel() * operator.dtype.itemsize
        if not value or value not in chain.inputs or value.size_bytes != result_bytes:
            return None
        return value if chain.only_streams(value) and not rows.is_reduced else None

    def _donate(self, donor: Value, result: torch.Tensor) -> bool:
        """Drops the donor, and gives the result its bytes."""
        tape, core = self._tape, self._core
        address, is_done = storage_address(tape.storage_of(donor)), ctypes.c_bool()
        if not (donor.call and tape.keep_inputs(donor.call)):
            return False
        try:
            core.begin_operator([address, donor.size_bytes, False], 0)  # to make it resident
        except OUT_OF_MEMORY:
            return False
        finally:
            core.unpin()
        if tape.value_in(donor.block) is not donor:
            return False
        donor.dropped = True
        core.donate(donor.block, self._block_of(result), ctypes.byref(is_done))
        donor.dropped = is_done.value
        return is_done.value

    def _begin_call(
        self, operator: _Pending, overwritten: dict[int, Value], taping: Taping
    ) -> Call | None:
        operands = zip(operator.tensors, operator.blocks, operator.written, strict=True)
        call_arguments = operator.info, operator.args, operator.kwargs
        return self._tape.begin_call(*call_arguments, operands, overwritten, taping)

    def _stage(
        self, operator: _Pending, args: list[Any], kwargs: dict[str, Any], switches: list[Any]
    ) -> Stage:
        may_round = bool(self._tiler.known_need(operator.info, operator.args))
        return Stage(operator.info, args, kwargs, switches, operator.rows, may_round)

    def _stage_of(self, value: Value) -> Stage | None:
        """None unless it is deferred, and has not been restored."""
        found = self._deferred.get(value.call) if value.call and value.storage() is None else None
        return found[0] if found else None

    def _new_result(self, operator: _Pending) -> torch.Tensor:
        with self._tiler.unbacked_allocations():
            return torch.empty(operator.rows.shape, dtype=operator.dtype, device="cpu")

    def _block_of(self, tensor: torch.Tensor) -> int:
        return int(self._core.block_at(tensor_address(tensor), span_bytes(tensor)))
