"""Finds what the rest of a step needs, once one of its operators has run out of memory.

A fork goes on with the program, on shapes alone, and reports its largest operator. It is confined
(`native/core/confinement.h`), so nothing that the program does there has any effect.
"""

import contextlib
import os
import selectors
import signal
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.cpu.fault_server import FaultServer
from snugfit.memory.cpu.shapes_only import ShapesOnly
from snugfit.memory.neighbours import Neighbours
from snugfit.system.children import measure_job
from snugfit.torch_internals import Handler, interceptor
from snugfit.units import MIB

# The room that is made for the fork, as far as it can be. With too little there is no look ahead.
_MIN_ROOM_BYTES, _MAX_ROOM_BYTES = 16 * MIB, 96 * MIB

_MAX_SECONDS, _POLL_SECONDS = 15, 0.01

# A fork that sleeps for so many polls waits for a thread or a process that it does not have.
_MAX_SLEEPING_POLLS = 10


class Need(NamedTuple):
    size_bytes: int = 0  # of an operator's operands and results
    subject: str = ""


class Lookahead:
    def __init__(
        self, core: Core, budget: Budget, neighbours: Neighbours, server: FaultServer
    ) -> None:
        self._core, self._budget, self._neighbours, self._server = core, budget, neighbours, server
        self._is_fork = False

    def fork(self) -> Need | Handler:
        """Returns twice: the need here, and what runs operators from now on in the fork."""
        if (room_bytes := self._make_room()) < _MIN_ROOM_BYTES:
            return Need()
        with (
            contextlib.suppress(OSError),
            self._neighbours.paused(),
            contextlib.ExitStack() as stack,
        ):
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            try:
                with self._server.forking_as_is(), warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)  # about threads
                    if (child := os.fork()) == 0:
                        stack.pop_all()
                        return self._go_on(writer)
            finally:
                if not self._is_fork:
                    os.close(writer)
            stack.callback(_end, child)
            return _await_need(child, reader, room_bytes)
        return Need()

    @contextlib.contextmanager
    def ending(self) -> Iterator[None]:
        """The fork goes no further than this block."""
        try:
            yield
        finally:
            if self._is_fork:
                os._exit(0)

    def _make_room(self) -> int:
        self._server.cooler.drop_returned_pages()
        free_bytes = self._budget.room_bytes(self._core.counters().fixed_bytes, traced=True)
        try:
            self._core.make_room(room_bytes := min(free_bytes, _MAX_ROOM_BYTES))
        except CoreOutOfMemory:
            return 0
        return room_bytes

    def _go_on(self, writer: int) -> Handler:
        updated: set[int] = set()

        def after_update(optimizer: object, *_: object) -> None:
            if id(optimizer) in updated:  # steps that are guessed do not end in a fork
                os._exit(0)
            updated.add(id(optimizer))

        def report(size_bytes: int, subject: str) -> None:
            os.write(writer, f"{size_bytes} {subject}\n".encode())

        try:
            torch.set_num_threads(1)  # OpenMP does not survive a fork
            register_optimizer_step_post_hook(after_update)
            interceptor().handler = handler = ShapesOnly(report).handle
            interceptor().turn(True)
            self._is_fork = bool(self._core.confine(writer))
        finally:
            if not self._is_fork:
                os._exit(1)
        return handler


def _await_need(child: int, reader: int, room_bytes: int) -> Need:
    deadline, text, sleeping_polls = time.monotonic() + _MAX_SECONDS, b"", 0
    selector = selectors.PollSelector()
    selector.register(reader, selectors.EVENT_READ)
    while time.monotonic() < deadline and sleeping_polls < _MAX_SLEEPING_POLLS:
        if selector.select(_POLL_SECONDS):
            if not (more := os.read(reader, 65536)):
                break
            text += more
        elif (job := measure_job([child])) and job.children_bytes > room_bytes:
            break
        else:
            state = Path(f"/proc/{child}/stat").read_bytes().rpartition(b")")[2].split()[0]
            sleeping_polls = sleeping_polls + 1 if state == b"S" else 0
    size, _, subject = (text.decode().splitlines() or ["0"])[-1].partition(" ")
    return Need(int(size), subject)


def _end(child: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program may reap it
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
