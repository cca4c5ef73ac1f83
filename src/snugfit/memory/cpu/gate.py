"""The handler of intercepted CPU operators. It hands those of a step to the step loop."""

from threading import get_ident
from time import perf_counter
from typing import Any

from snugfit.memory.backend import Taping
from snugfit.memory.budget import Budget
from snugfit.memory.cpu.backend import CpuBackend
from snugfit.memory.cpu.collectives import Collectives
from snugfit.memory.cpu.pinning import OUT_OF_MEMORY, cause_of
from snugfit.memory.operands import describe, find_operands
from snugfit.memory.step_loop import StepLoop
from snugfit.memory.wear.throttle import Throttle
from snugfit.torch_internals import OperatorInfo


class Gate:
    """Serves the pinner's thread. On any other, the core's allocator and page faults suffice."""

    def __init__(
        self,
        backend: CpuBackend,
        loop: StepLoop,
        budget: Budget,
        collectives: Collectives,
        throttle: Throttle | None,
    ) -> None:
        self._backend, self._pinner, self._loop = backend, backend.pinner, loop
        self._budget, self._collectives, self._throttle = budget, collectives, throttle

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
        subject = describe(info, args, find_operands(info, args, kwargs)[0])
        raise self._budget.explain(cause, subject, " or use a smaller batch")
