"""The joules that a sensor measures over a stretch of time, or None. Never an estimate."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from snugfit.system.sensors import (
    COMMAND_TIMEOUT_SECONDS,
    MAX_WATTS,
    READING_FAILURES,
    Counter,
    ReadingError,
    Sensor,
    find_sensors,
)

_GAP_SECONDS = 10.0  # the longest that one reading of watts may stand for
_STILL_SECONDS = 5.0  # a working counter moves about every millisecond


@dataclass(frozen=True)
class _Tally:
    """The total up to a reading, and that reading."""

    at_seconds: float
    joules: float = 0.0
    watts: float = 0.0
    microjoules: tuple[int, ...] = ()


def _held(last: _Tally, now_seconds: float) -> _Tally:
    """Each reading of watts stands until the next."""
    seconds = now_seconds - last.at_seconds
    if seconds > _GAP_SECONDS:
        raise ReadingError(f"There was no reading for {seconds:.0f} s.")
    return _Tally(now_seconds, last.joules + last.watts * seconds, last.watts)


def _counted(last: _Tally, reading: _Tally, counters: tuple[Counter, ...]) -> _Tally:
    seconds = reading.at_seconds - last.at_seconds
    if reading.microjoules == last.microjoules:
        if seconds > _STILL_SECONDS:
            raise ReadingError("The counter stands still.")
        return last
    max_microjoules = MAX_WATTS * (seconds + 1) * 1e6  # readings are timed only roughly
    joules = last.joules
    for counter, before, after in zip(counters, last.microjoules, reading.microjoules, strict=True):
        if max_microjoules >= counter.range_microjoules:
            raise ReadingError("The counter may have gone all the way round unseen.")
        microjoules = (after - before) % counter.range_microjoules
        if microjoules > max_microjoules:
            raise ReadingError("The counter jumped, or was reset.")
        joules += microjoules / 1e6
    return replace(reading, joules=joules)


def _seconds_since_boot() -> float:
    """Unlike the monotonic clock, this runs on through a suspend, which so shows as a gap."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Meter:
    """Measures from entry to exit. Each entry starts from zero.

    There is no lock, so a fork inherits none. While the meter runs, only the sampler replaces
    `_tally`, and only the caller `_joules`. Either may set `_failed`, and only entry clears it.
    """

    def __init__(self, sensor: Sensor, clock: Callable[[], float] = _seconds_since_boot) -> None:
        self.sensor = sensor
        self._clock = clock
        self._tally = _Tally(0.0)
        self._joules: float | None = None
        self._failed = False
        self._process = os.getpid()
        self._stop = threading.Event()
        self._sampler: threading.Thread | None = None

    def __enter__(self) -> "Meter":
        self._joules, self._failed, self._process = None, False, os.getpid()
        self._stop = threading.Event()
        if self.sensor.problem is None:
            sampler = threading.Thread(
                target=self._run, args=(self._stop,), name="snugfit-energy", daemon=True
            )
            try:
                self._tally = self._read()
                sampler.start()
            except (*READING_FAILURES, RuntimeError):  # the last when no thread can be had
                return self
            self._sampler = sampler
        return self

    def __exit__(self, *_: object) -> None:
        if self._sampler is None:
            return
        self._joules = self.joules() or None  # no running machine uses nothing
        sampler, self._sampler = self._sampler, None
        if os.getpid() == self._process:  # a forked child has no such thread
            self._stop.set()
            sampler.join(COMMAND_TIMEOUT_SECONDS + 1)  # a read of a hung bus may never return

    def joules(self) -> float | None:
        """The total since entry. None for good after a failure or a gap, and in a forked child."""
        if self._sampler is None:
            return self._joules
        if self._failed or os.getpid() != self._process:
            return None
        last = self._tally  # taken first, so that it is older than what is read below
        try:
            # Counters take microseconds to read. A gauge may take a process or a slow bus.
            tally = self._advanced(last) if self.sensor.counters else _held(last, self._clock())
        except READING_FAILURES:
            self._failed = True
            return None
        # A lower reading that is timed but not yet stored must not make the total fall.
        self._joules = max(self._joules or 0.0, tally.joules)
        return self._joules

    def _run(self, stop: threading.Event) -> None:
        while not self._failed and not stop.wait(self.sensor.period_seconds):
            self._sample(stop)

    def _sample(self, stop: threading.Event) -> None:
        try:
            tally = self._advanced(self._tally)
        except READING_FAILURES:
            tally = None
        if stop.is_set():  # the meter may have been entered again since
            return
        if tally is None:
            self._failed = True
        else:
            self._tally = tally

    def _advanced(self, last: _Tally) -> _Tally:
        reading = self._read()
        if self.sensor.counters:
            return _counted(last, reading, self.sensor.counters)
        return replace(_held(last, reading.at_seconds), watts=reading.watts)

    def _read(self) -> _Tally:
        microjoules = tuple(counter.read_microjoules() for counter in self.sensor.counters)
        watts = 0.0 if microjoules else self.sensor.read_watts()
        return _Tally(self._clock(), watts=watts, microjoules=microjoules)


def open_meter(root: Path = Path("/")) -> Meter | None:
    """A meter, not yet entered, on the best sensor that can be read."""
    return next((Meter(sensor) for sensor in find_sensors(root) if sensor.problem is None), None)
