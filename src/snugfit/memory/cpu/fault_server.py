"""Keeps the tape's promise where the tracer does not reach: other threads, C code, forks, exit."""

import contextlib
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator

from snugfit.errors import SnugfitError
from snugfit.memory.cpu.core import Core, CoreOutOfMemory
from snugfit.memory.cpu.pinning import Pinner
from snugfit.memory.recompute.tape import Tape
from snugfit.system.forks import at_fork

_PATIENCE_SECONDS = 0.05

# What the tape itself calls.
_OWN_PACKAGES = ("snugfit", "torch", "numpy", "contextlib")


class FaultServer:
    """Its thread clears the way for any access that has run into a protection, and waits there."""

    current: "FaultServer | None" = None

    def __init__(self, core: Core, tape: Tape, pinner: Pinner, limit_bytes: int) -> None:
        self._core, self._tape, self._limit_bytes = core, tape, limit_bytes
        self._pinner = pinner
        self._restoring: list[int] = []  # the threads that are in `restore_all`
        self._thread: threading.Thread | None = None
        self._process = os.getpid()

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        FaultServer.current = self
        try:
            yield
        finally:
            try:
                if os.getpid() == self._process:
                    self.restore_all()
            finally:
                FaultServer.current = None
                self._core.stop_fault_server()
                if self._thread:
                    self._thread.join()

    def wake(self) -> None:
        """Must come before the first protection."""
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="snugfit fault_server", daemon=True)
            thread.start()
            self._thread = thread

    def restore_all(self) -> None:
        self._restoring.append(thread := threading.get_ident())
        try:
            self._insist(self._tape.close)
        finally:
            self._restoring.remove(thread)

    def _serve(self) -> None:
        block = 0
        while block := self._core.next_pending_fault(block):
            try:
                # Nothing says what the access is, so it is taken for a write.
                with _no_collection(), self._tape_in_hand():
                    self._insist(lambda: self._tape.clear_way(block, to_write=True))
            except Exception:  # the access then crashes, rather than read what is not there
                traceback.print_exc()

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
        """Whether it will run none of the tape's code until the fault_server has finished."""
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


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A finalizer on the server's own thread could fault, and nobody would serve that."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _before_fork() -> None:
    if FaultServer.current:
        FaultServer.current.restore_all()


def _forget_parents_keeper() -> None:
    FaultServer.current = None


at_fork(before=_before_fork, after_in_child=_forget_parents_keeper)
