"""The fault server: restores dropped tensors for code that is not intercepted.

That is other threads, native code, a fork and the end of a step. When memory is short, it also has
cold memory leave, and drops activations.
"""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from snugfit.errors import SnugfitError
from snugfit.memory.cold.cooler import Cooler
from snugfit.memory.cpu.core import COOLING_REQUEST, Core, CoreOutOfMemory
from snugfit.memory.cpu.pinning import Pinner
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.step_loop import StepLoop
from snugfit.system.forks import at_fork

_PATIENCE_SECONDS = 0.05

# What the tape itself calls.
_OWN_PACKAGES = ("snugfit", "torch", "numpy", "contextlib")


class FaultServer:
    """A thread that has faulted on a protected block, or asked for room, waits for this one."""

    current: "FaultServer | None" = None

    def __init__(
        self,
        core: Core,
        tape: Tape,
        pinner: Pinner,
        limit_bytes: int,
        loop: StepLoop,
        cooler: Cooler,
    ) -> None:
        self._core, self._tape, self._limit_bytes = core, tape, limit_bytes
        self._pinner, self._loop, self.cooler = pinner, loop, cooler
        self._restoring: list[int] = []  # the threads that are in `restore_all`
        self._thread: threading.Thread | None = None
        self.forks_as_is: int | None = None  # a thread
        self._process = os.getpid()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        FaultServer.current = self
        try:
            yield
        finally:
            try:
                if os.getpid() == self._process:
                    self.restore_all()
                    self.cooler.before_exit()
            finally:
                FaultServer.current = None
                self._core.stop_fault_server()
                if self._thread:
                    self._thread.join()

    @contextlib.contextmanager
    def forking_as_is(self) -> Iterator[None]:
        """This thread's fork will read no large tensor, so what is dropped may stay so."""
        try:
            self.forks_as_is = threading.get_ident()
            yield
        finally:
            self.forks_as_is = None

    def wake(self) -> None:
        """Must come before the first block is protected, and before the cooler is armed."""
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="snugfit faults", daemon=True)
            thread.start()
            self._thread = thread

    def restore_all(self) -> None:
        self._restoring.append(thread := threading.get_ident())
        try:
            self._insist(self._tape.close)
        finally:
            self._restoring.remove(thread)

    def _serve(self) -> None:
        request = 0
        while request := self._core.next_pending_fault(request):
            try:
                if request == COOLING_REQUEST:
                    self.cooler.serve(self._loop.leave_out)
                else:
                    self._clear_way(request) if request > 0 else self._drop(-request)
            except Exception:  # an access then crashes, rather than read what is not there
                traceback.print_exc()

    def _clear_way(self, block: int) -> None:
        """Nothing says what the access is, so it is taken for a write."""
        with self._tape_in_hand():
            self._insist(lambda: self._tape.clear_way(block, to_write=True))

    def _drop(self, wanted_bytes: int) -> None:
        """If the tape's lock is taken and nobody is in `restore_all`, the waiting thread has it."""
        lock = self._tape.lock
        is_locked = lock.acquire(blocking=False)
        try:
            if self._loop.greedy and not self._restoring:
                self._loop.greedy.free(wanted_bytes)
        finally:
            if is_locked:
                lock.release()

    @contextlib.contextmanager
    def _tape_in_hand(self) -> Iterator[None]:
        """A signal handler or a finalizer can interrupt the thread that has the tape's lock.

        If it then faults, or waits for a thread that has, the lock is never released.
        So the server acts in that thread's place, while it stands still.
        """
        lock, locked = self._tape.lock, False
        try:
            while not (locked := lock.acquire(timeout=_PATIENCE_SECONDS)):
                if all(map(self._stands_still, self._restoring or [self._pinner.thread])):
                    self._tape.lock = threading.RLock()
                    break
            yield
        finally:
            self._tape.lock = lock
            self._core.pause_main_thread(False)
            if locked:
                lock.release()

    def _stands_still(self, thread: int) -> bool:
        """Whether it will run none of the tape's code until the server has finished."""
        if self._core.is_faulting(thread):
            return True
        if thread != threading.main_thread().ident:
            return False
        is_paused = bool(self._core.pause_main_thread(True)) and _is_interrupted(thread)
        self._core.pause_main_thread(is_paused)
        return is_paused

    def _insist(self, restore: Callable[[], object]) -> None:
        """Bytes that cannot be restored later come before the budget, and before Ctrl-C."""
        interrupt, lifted = None, False
        try:
            while True:
                try:
                    restore()
                    break
                except KeyboardInterrupt as error:
                    interrupt = error
                except (SnugfitError, CoreOutOfMemory):
                    if lifted:
                        raise
                    lifted = True
                    self._core.set_limit(sys.maxsize // 2)
        finally:
            if lifted:
                self._core.set_limit(self._limit_bytes)
        if interrupt:
            raise interrupt


def _is_interrupted(thread: int) -> bool:
    """Whether the program's own code is running on top of the tape's."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    above = modules[: modules.index(Tape.__module__)] if Tape.__module__ in modules else []
    return any(module.partition(".")[0] not in _OWN_PACKAGES for module in above)


def _before_fork() -> None:
    if (server := FaultServer.current) and server.forks_as_is != threading.get_ident():
        server.restore_all()
        server.cooler.before_fork()


def _forget_parents_server() -> None:
    FaultServer.current = None


at_fork(before=_before_fork, after_in_child=_forget_parents_server)
