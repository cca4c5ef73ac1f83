"""Runs each intercepted operator with its operands resident, and reports it to the executor."""

import threading
from time import perf_counter
from typing import Any

import torch

from snugfit.memory.adoption import Adopter
from snugfit.memory.budget import AllocationRefusedError, Budget
from snugfit.memory.core import Core, RefusedError
from snugfit.memory.executor import Executor
from snugfit.memory.headroom import Headroom
from snugfit.memory.operands import find_operands
from snugfit.memory.torch_internals import Kernel
from snugfit.trace.recording import Event


class Tracer:
    """Serves one thread at a time. Operators on any other run as they are, gated by the core."""

    def __init__(
        self, core: Core, budget: Budget, adopter: Adopter, *, owns_allocator: bool
    ) -> None:
        self.thread = threading.get_ident()
        self._core, self._budget, self._adopter = core, budget, adopter
        self._owns_allocator = owns_allocator
        self._headroom = Headroom()
        self._executor: Executor | None = None
        self._clock = 0.0
        self._total_bytes = 0

    def report_to(self, executor: Executor | None) -> None:
        self._executor = executor
        self._clock = perf_counter()
        self._total_bytes = 0

    def __call__(self, kernel: Kernel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if threading.get_ident() != self.thread:
            return kernel.run(*args, **kwargs)
        core = self._core
        tensors, extents = find_operands(kernel, args, kwargs)
        sizes, written = extents[1::3], extents[2::3]
        operand_bytes = sum(sizes)
        headroom_bytes = self._headroom.predict(kernel.name, operand_bytes)
        try:
            blocks = core.begin_operator(extents, headroom_bytes)
            if 0 in blocks and self._adopt_strangers(tensors, blocks, sizes):
                blocks = core.begin_operator(extents, headroom_bytes)
            if kernel.resizes and not self._owns_allocator:
                self._disown_written(tensors, written)
            result = kernel.run(*args, **kwargs)
        except (RefusedError, AllocationRefusedError) as error:
            refusal = error if isinstance(error, RefusedError) else error.refusal
            subject = _subject(kernel, tensors, args)
            raise self._budget.explain(refusal, subject, " or use a smaller batch") from None
        finally:
            created, workspace_bytes, hidden_bytes, stall_seconds = core.end_operator()

        if not self._owns_allocator:
            created, output_bytes = self._adopt_results(result)
            hidden_bytes += output_bytes
        self._headroom.learn(kernel.name, operand_bytes, hidden_bytes)
        if self._executor:
            self._total_bytes += operand_bytes
            started, self._clock = self._clock, perf_counter()
            seconds = max(self._clock - started - stall_seconds, 0.0)
            workspace_bytes += self._headroom.predict(kernel.name, operand_bytes)
            self._executor.advance(
                Event(
                    kernel.name,
                    blocks + created,
                    written,
                    workspace_bytes,
                    seconds,
                    self._total_bytes,
                )
            )
        return result

    def _adopt_strangers(
        self, tensors: list[torch.Tensor], blocks: list[int], sizes: list[int]
    ) -> bool:
        smallest_bytes = self._adopter.smallest_bytes
        strangers = [
            tensor
            for tensor, block, size_bytes in zip(tensors, blocks, sizes, strict=True)
            if not block and size_bytes >= smallest_bytes
        ]
        return bool(strangers and self._adopter.adopt(strangers))

    def _disown_written(self, tensors: list[torch.Tensor], written: list[int]) -> None:
        """Without the allocator, the core would not hear that a resize has freed their memory."""
        for tensor, is_written in zip(tensors, written, strict=True):
            if is_written:
                self._adopter.disown(tensor.untyped_storage(), for_good=False)

    def _adopt_results(self, result: Any) -> tuple[list[int], int]:
        """Without the allocator, results are managed in place. Returns their blocks and bytes."""
        results = Kernel("results", tuple, ((0, False),), (), resizes=False)
        tensors, _ = find_operands(results, (result,), {})
        adopted = self._adopter.adopt(tensors)
        return list(adopted), sum(adopted.values())


def _subject(kernel: Kernel, tensors: list[torch.Tensor], args: tuple[Any, ...]) -> str:
    """Such as "The operator log_softmax on 1024 x 49152"."""
    shape = (
        max(tensors, key=lambda tensor: tensor.nbytes).shape if tensors else args[0] if args else ()
    )
    sizes = " x ".join(map(str, shape)) if isinstance(shape, list | tuple) else ""
    return f"The operator {kernel.name.lstrip('_')}" + (f" on {sizes}" if sizes else "")
