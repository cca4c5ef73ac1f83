"""The two instructions of a chain: to defer an operator, and to run one in tiles.

A deferred operator returns a real result, with its autograd node, whose storage is born dropped.
Its call is on the tape, so any access that the plan did not expect restores it whole. The same goes
for a donor, an operand that is dropped so that the result can be written over it.
"""

import functools
import weakref
from collections.abc import Callable
from time import thread_time
from typing import Any

import torch

from snugfit.memory.backend import Launch, Taping
from snugfit.memory.recompute.calls import Call, Operand, Value
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.chain import Chain, ChainCall, Stage, Storages
from snugfit.memory.tiling.ground import Ground, Operands
from snugfit.memory.tiling.proofs import Proofs
from snugfit.memory.tiling.rows import Rows, can_be_tiles, cut_rows
from snugfit.memory.tiling.rules import reducing_arguments
from snugfit.memory.tiling.tiler import all_or_nothing
from snugfit.plan.records import Defer, RunTiled
from snugfit.torch_internals import (
    BelowAutograd,
    OperatorInfo,
    bare_kernels,
    has_dispatch_modes,
    read_switches,
)


class _Pending:
    """An operator of the program, on its way through a chain's instruction."""

    def __init__(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        rows: Rows,
        operands: Operands,
        dtype: torch.dtype,
    ) -> None:
        """`dtype` is its result's."""
        self.info, self.args, self.kwargs, self.rows, self.dtype = info, args, kwargs, rows, dtype
        self.tensors, self.written, self.blocks = operands
        self.call: Call | None = None  # once it has run, if it goes on the tape
        self.is_taken = False  # its kernel has been reached

    def is_call(self, info: OperatorInfo, args: tuple[Any, ...]) -> bool:
        if info is not self.info:
            return False
        pairs = zip(info.complete(args), info.complete(self.args), strict=True)
        return all(a is b if torch.is_tensor(a) or torch.is_tensor(b) else a == b for a, b in pairs)


class ChainLauncher:
    def __init__(self, ground: Ground, tape: Tape, key: Callable[[torch.Tensor], int]) -> None:
        """`key` names a new result as `Launch.created` does."""
        self.proofs = Proofs(ground)
        self._ground, self._tape, self._key = ground, tape, key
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
            # Autograd, a pack hook or a tangent's formula may run others.
            if operator.is_taken or not operator.is_call(called, args):
                return self._ground.run_other(called, args, kwargs)
            operator.is_taken = True
            with self._tape.lock, bare_kernels(), all_or_nothing(info):
                # Another thread may have changed an input while the lock was free.
                result = kernel() if unprotections == self._tape.unprotections else None
            return self._ground.run_other(info, args, kwargs) if result is None else result

        with BelowAutograd(handle):
            result = info.run(*args, **kwargs)
        created = {}
        if not (info.writes or operator.rows.is_reduced) and (
            block := self._ground.block_of(result)
        ):
            created[self._key(result)] = block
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
        device_type = self._ground.device.type
        if has_dispatch_modes() or info.is_autocast(device_type):
            return None
        if not (rows := cut_rows(info, args, kwargs, device_type)):
            return None
        try:  # on one element, which shows the result's type and any error in the arguments
            with bare_kernels():
                small = (
                    a.new_zeros([1] * a.dim(), device="cpu") if torch.is_tensor(a) else a
                    for a in args
                )
                result = info.run(*small, **kwargs)
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None
        dtype = (result[0] if rows.is_reduced else result).dtype
        operands = self._ground.operands(info, args, kwargs) if can_be_tiles(dtype) else None
        return operands and _Pending(info, args, kwargs, rows, operands, dtype)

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
        return result if self._tape.defer(call, result, self._ground.block_of(result)) else None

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
        end = self._stage(operator, args, operator.kwargs, read_switches(self._ground.device.type))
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
        self._ground.note_chain(unproved[0].info.name if unproved else None)
        order = call.order if call else None
        return functools.partial(self._run_tiled, operator, chain, donor, order)

    def _run_tiled(
        self, operator: _Pending, chain: Chain, donor: Value | None, order: int | None
    ) -> Any:
        tape, ground = self._tape, self._ground
        if order is not None:
            call = ChainCall(chain, operator.dtype, order, ground)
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
                    args = chain.prepare(tile, storages(), ground)
                chain.finish(tile, args, result, ground)
                del args
        finally:
            del tape.in_use[depth:]
        if not operator.rows.is_reduced:
            return result
        _, targets, _, reduction, ignored = operator.info.complete(operator.args)
        summed = ground.reaching(
            (result, targets), lambda: reducing_arguments(result, targets != ignored, reduction)
        )
        return ground.run(operator.info, summed, {})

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
        tape, storage = self._tape, self._tape.storage_of(donor)
        if not (donor.call and tape.keep_inputs(donor.call) and self._ground.bring(storage)):
            return False
        if tape.value_in(donor.block) is not donor:
            return False
        donor.dropped = True
        donor.dropped = self._ground.donate(donor.block, result)
        return donor.dropped

    def _begin_call(
        self, operator: _Pending, overwritten: dict[int, Value], taping: Taping
    ) -> Call | None:
        operands = zip(operator.tensors, operator.blocks, operator.written, strict=True)
        call_arguments = operator.info, operator.args, operator.kwargs
        return self._tape.begin_call(*call_arguments, operands, overwritten, taping)

    def _stage(
        self, operator: _Pending, args: list[Any], kwargs: dict[str, Any], switches: list[Any]
    ) -> Stage:
        may_round = self._ground.must_cut(operator.info, operator.args)
        return Stage(operator.info, args, kwargs, switches, operator.rows, may_round)

    def _stage_of(self, value: Value) -> Stage | None:
        """None unless it is deferred, and has not been restored."""
        found = self._deferred.get(value.call) if value.call and value.storage() is None else None
        return found[0] if found else None

    def _new_result(self, operator: _Pending) -> torch.Tensor:
        return self._ground.new_result(operator.rows.shape, operator.dtype)
