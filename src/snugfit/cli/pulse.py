"""Says what a command is doing whenever it has been silent for a while."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from snugfit.system import torchrun
from snugfit.units import format_duration

_SILENT_SECONDS = 8


class Pulse:
    def __init__(self) -> None:
        self.activity = ""  # it says nothing while there is none
        self.is_muted = False  # something else shows that the command is alive
        self._began_at = self._heard_at = time.monotonic()

    def begin(self, activity: str) -> None:
        """It takes no lock, so a signal handler may call it."""
        if not self.activity:
            self.hear()
        self.activity, self._began_at = activity, time.monotonic()

    def hear(self) -> None:
        """The command has said something itself."""
        self._heard_at = time.monotonic()

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        stop = threading.Event()
        thread = threading.Thread(target=self._beat, args=(stop,), name="pulse", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            self.activity, self.is_muted = "", False

    def _beat(self, stop: threading.Event) -> None:
        while not (torchrun.local_rank() or stop.wait(_SILENT_SECONDS / 16)):
            now = time.monotonic()
            if self.activity and not self.is_muted and now > self._heard_at + _SILENT_SECONDS:
                self.hear()
                with contextlib.suppress(OSError, ValueError):  # nobody listens any more
                    sys.stderr.write(f"{self.activity} ({format_duration(now - self._began_at)})\n")
                    sys.stderr.flush()


pulse = Pulse()
