"""The handler of intercepted CPU operators. It hands those of a step to the step loop."""

from threading import get_ident
from time import perf_counter
from typing import Any

from snugfit.memory.backend import Taping
from snugfit.memory.budget import Budget
from snugfit.memory.cpu.backend import CpuBackend
from snugfit.memory.cpu.collectives import Collectives
from snugfit.memory.cpu.core import CoreOutOfMemory
from snugfit.memory.cpu.lookahead import Lookahead, Need
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, cause_of
from snugfit.memory.operands import describe, find_operands
from snugfit.memory.step_loop import StepLoop
from snugfit.memory.tiling.memory import SMALLEST_TILE_BYTES
from snugfit.memory.tiling.rules import rule_for
from snugfit.memory.wear.throttle import Throttle
from snugfit.torch_internals import OperatorInfo
from snugfit.units import MIB

# Operators run in tiles if they have this much.
_TILING_BYTES = 3 * SMALLEST_TILE_BYTES

# The rest of a step brings in at least so much code and heap.
_LATER_BYTES = 16 * MIB


class Gate:
    """Serves the pinner's thread. On any other, the core's allocator and page faults suffice."""

    def __init__(
        self,
        backend: CpuBackend,
        loop: StepLoop,
        budget: Budget,
        collectives: Collectives,
        throttle: Throttle | None,
        lookahead: Lookahead,
    ) -> None:
        self._backend, self._pinner, self._loop = backend, backend.pinner, loop
        self._budget, self._collectives, self._throttle = budget, collectives, throttle
        self._lookahead = lookahead

    def handle(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_ident() != self._pinner.thread:
            return info.run(*args, **kwargs)
        if self._collectives.under_way:
            self._collectives.release_finished()
        if self._throttle and self._throttle.is_holding:
            started = perf_counter()
            self._throttle.hold()
            self._loop.leave_out(perf_counter() - started)
        try:
            if run := self._loop.run:
                return run(info, args, kwargs)
            return self._backend.launch(info, args, kwargs, Taping.NO).result
        except OUT_OF_MEMORY as error:
            cause = cause_of(error)
        return self._fail(cause, info, args, kwargs)

    def _fail(
        self,
        cause: CoreOutOfMemory,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Raises an error that names a budget for the whole step. Only a look ahead returns."""
        subject = describe(info, args, find_operands(info, args, kwargs)[0])
        if not cause.errno:
            room_bytes = self._backend.tiler.memory.room_bytes()
            fixed_bytes = self._budget.limit_bytes - room_bytes
            needed_bytes = cause.needed_bytes - fixed_bytes
            if room_bytes < SMALLEST_TILE_BYTES and rule_for(info):
                needed_bytes = _TILING_BYTES
            fixed_bytes += max(self._budget.returning_bytes(), _LATER_BYTES)
            if not isinstance(later := self._lookahead.fork(), Need):
                return later(info, args, kwargs)
            if later.size_bytes > needed_bytes and later.subject not in ("", subject):
                subject += f" does not fit. {later.subject}, which comes later,"
            needed_bytes = max(needed_bytes, later.size_bytes, _TILING_BYTES)
            fixed_bytes -= self._budget.returning_bytes()  # which `explain` adds, as it is by now
            cause = CoreOutOfMemory(0, fixed_bytes + needed_bytes)
        raise self._budget.explain(cause, subject, " or use a smaller batch")
