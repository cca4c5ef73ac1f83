"""A drive's account: how much may still be written to it under `write_limit="auto"`.

It holds up to 1% of the drive's endurance, and refills at the rate that lasts five years. Each is
one small JSON file, which processes change under a lock and replace whole.
"""

import contextlib
import dataclasses
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from snugfit.system.endurance import Drive
from snugfit.units import MIB, SECONDS_PER_DAY

# The account's own file must not wear the drive, so small charges are collected first.
_BATCH_BYTES, _BATCH_SECONDS = 16 * MIB, 60

# The start of 2026. A clock that is behind this has not been set yet.
_PLAUSIBLE_TIME = 1_767_225_600

# The lock is held for microseconds, unless its holder has been stopped.
_LOCK_TRIES, _LOCK_NAP_SECONDS = 50, 0.002


@dataclass(frozen=True)
class Balance:
    credit_bytes: float  # below zero after a step or a snapshot that took more than there was
    written_bytes: float  # all that has ever been charged
    at: float  # seconds since 1970

    def refilled(self, now: float, capacity_bytes: float, bytes_per_day: float) -> "Balance":
        """A clock that was set back, as on a board with no battery, earns nothing twice."""
        is_from_future = _PLAUSIBLE_TIME < now < self.at - SECONDS_PER_DAY  # that clock was wrong
        earned_bytes = max(now - self.at, 0) * bytes_per_day / SECONDS_PER_DAY
        credit_bytes = max(min(self.credit_bytes + earned_bytes, capacity_bytes), self.credit_bytes)
        return Balance(
            credit_bytes, self.written_bytes, now if is_from_future else max(now, self.at)
        )

    def charged(self, size_bytes: float) -> "Balance":
        return Balance(self.credit_bytes - size_bytes, self.written_bytes + size_bytes, self.at)


def accounts_directory() -> Path:
    home = os.environ.get("XDG_STATE_HOME", "")  # the specification ignores a relative one
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.local/state"), "snugfit")


class Account:
    """Where its file cannot be written, it is this process's own, and starts full."""

    def __init__(self, drive: Drive) -> None:
        self.drive, self.path = drive, accounts_directory() / f"drive-{drive.key}.json"
        self.capacity_bytes = drive.endurance.total_bytes / 100
        self.bytes_per_day = drive.endurance.sustainable_bytes_per_day
        self._opening = Balance(self.capacity_bytes, 0, time.time())
        self._lock = threading.RLock()
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    @property
    def is_shared(self) -> bool:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.path.parent.is_dir() and os.access(self.path.parent, os.W_OK | os.X_OK)

    def balance(self) -> Balance:
        with self._lock:
            stored = (self._read() if self.is_shared else None) or self._opening
            now = stored.refilled(time.time(), self.capacity_bytes, self.bytes_per_day)
            return now.charged(self._unsaved_bytes)

    def charge(self, size_bytes: int) -> None:
        with self._lock:
            self._unsaved_bytes += size_bytes
            is_old = time.monotonic() > self._saved_at + _BATCH_SECONDS
            if is_old or self._unsaved_bytes >= _BATCH_BYTES:
                self.save()

    def save(self) -> None:
        """What cannot be saved now still counts in this process, and is tried again later."""
        with self._lock, contextlib.suppress(OSError):
            if self._unsaved_bytes and self.is_shared:
                with self._exclusive():
                    self._write(self.balance())
            elif self._unsaved_bytes:
                self._opening, self._unsaved_bytes = self.balance(), 0

    def allow(self, credit_bytes: int) -> None:
        """Sets the credit, which may pass the capacity. Raises `OSError`."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._lock, self._exclusive():
            self._write(Balance(credit_bytes, self.balance().written_bytes, time.time()))

    def _read(self) -> Balance | None:
        """A file that a power cut has damaged counts as none."""
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads(self.path.read_bytes())
            numbers = [float(stored[field.name]) for field in dataclasses.fields(Balance)]
            return Balance(*numbers) if all(map(math.isfinite, numbers)) else None
        return None

    def _write(self, balance: Balance) -> None:
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps(dataclasses.asdict(balance)))
        partial.replace(self.path)
        self._unsaved_bytes, self._saved_at = 0, time.monotonic()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        import fcntl  # not on every system, and `--help` must work on all

        with self.path.with_suffix(".lock").open("a") as file:
            for tries_left in reversed(range(_LOCK_TRIES)):
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    if not tries_left:
                        raise
                    time.sleep(_LOCK_NAP_SECONDS)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a fork may hold the file open
