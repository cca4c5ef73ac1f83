"""Keeps the buffers of `torch.distributed` resident for as long as a socket may use them."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.adoption import Adopter
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.torch_internals import (
    Collective,
    interceptor,
    overriding_collectives,
    plain_tensors,
    storage_address,
    storages_in,
)
from snugfit.units import format_size


class _Transfer(NamedTuple):
    work: Any
    blocks: list[int]
    size_bytes: int
    can_be_awaited: bool


class Collectives:
    """A collective overlaps with compute only while the largest operator fits beside it."""

    def __init__(self, core: Core, budget: Budget, adopter: Adopter) -> None:
        self.under_way: list[_Transfer] = []
        self._core, self._budget, self._adopter = core, budget, adopter
        self._lock = threading.RLock()
        self._has_seen_step = False
        self._process = os.getpid()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            with overriding_collectives(self._run):
                yield
        finally:
            while self.under_way and os.getpid() == self._process:
                self._release(self.under_way[0])

    def release_finished(self) -> None:
        for transfer in list(self.under_way):
            if transfer.work.is_completed():
                self._release(transfer)

    def end_step(self) -> None:
        self._has_seen_step = True
        self.release_finished()

    def _run(self, collective: Collective) -> None:
        storages = (s for s in storages_in(collective.tensors) if s.device.type == "cpu")
        sizes = {storage_address(storage): storage.nbytes() for storage in storages}
        size_bytes = sum(sizes.values())
        self.release_finished()
        # The GPU's backend may move a tensor as soon as its operator has returned.
        may_move = bool(interceptor().gate) and any(t.is_cuda for t in collective.tensors)
        ends_at_once = collective.has_own_buffers or may_move
        if size_bytes < self._adopter.smallest_bytes and not ends_at_once:
            collective.start()
            return

        spare_bytes = self._spare_bytes() - size_bytes
        for transfer in list(self.under_way):
            if transfer.can_be_awaited and sum(t.size_bytes for t in self.under_way) > spare_bytes:
                _await(transfer.work)
                self._release(transfer)
        with contextlib.ExitStack() as stack:
            blocks = self._wire(collective, sizes, stack)
            if collective.has_own_buffers:
                self._core.wire_new_blocks(True)
                stack.callback(self._core.wire_new_blocks, False)
            if (work := collective.start()) is None:
                return
            can_be_awaited = not collective.is_between_two
            if can_be_awaited and (ends_at_once or spare_bytes < 0):
                _await(work)
            else:
                self.under_way.append(_Transfer(work, blocks, size_bytes, can_be_awaited))
                stack.pop_all()

    def _wire(
        self,
        collective: Collective,
        sizes: dict[int, int],
        stack: contextlib.ExitStack,
    ) -> list[int]:
        # An operator could otherwise adopt them in mid-transfer.
        self._adopter.adopt(plain for t in collective.tensors for plain in plain_tensors(t))
        blocks = []
        for address, size_bytes in sizes.items():
            try:
                blocks.append(self._core.wire(address, size_bytes))
            except CoreOutOfMemory as failure:
                size = format_size(sum(sizes.values()))
                subject = f"The collective {collective.name.strip('_')} of {size}"
                raise self._budget.explain(failure, subject, " or use smaller buckets") from None
            stack.callback(self._core.unwire, blocks[-1])
        return blocks

    def _spare_bytes(self) -> int:
        """Before a whole step has run, the largest operator is not known."""
        if not self._has_seen_step:
            return 0
        counters = self._core.counters()
        slack_bytes = self._budget.slack_bytes(counters.fixed_bytes, traced=False)
        needed_bytes: int = counters.fixed_bytes + counters.largest_operator_bytes + slack_bytes
        return self._budget.limit_bytes - needed_bytes

    def _release(self, transfer: _Transfer) -> None:
        with self._lock:
            if any(other is transfer for other in self.under_way):
                self.under_way[:] = [other for other in self.under_way if other is not transfer]
                for block in transfer.blocks:
                    self._core.unwire(block)


def _await(work: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the caller's own wait raises it again
        work.wait()
