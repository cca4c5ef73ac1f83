"""Signals, during work that must not stop halfway and during a long wait."""

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# `signal` itself tries to turn each handler into an enum, which takes ten times as long.
_signal = importlib.import_module("_signal")


class Uninterrupted:
    """A SIGINT reaches its Python handler when the block ends."""

    def __enter__(self) -> None:
        self._handler = _signal.getsignal(signal.SIGINT)
        self._frames: list[FrameType | None] = []
        is_main = threading.get_ident() == threading.main_thread().ident
        self._is_holding = is_main and callable(self._handler)
        if self._is_holding:
            _signal.signal(signal.SIGINT, lambda _, frame: self._frames.append(frame))

    def __exit__(self, *exception: object) -> None:
        if self._is_holding:
            _signal.signal(signal.SIGINT, self._handler)
            if self._frames:
                self._handler(signal.SIGINT, self._frames[0])


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Gives a list of the requests to stop or save that the program's own handlers have taken."""
    noted: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()

    def note(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        handler(number, frame)
        noted.append(number)

    def restore(number: int, ours: object, handler: Callable[..., object]) -> None:
        if signal.getsignal(number) is ours:  # a handler may have installed another
            signal.signal(number, handler)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1) if is_main else ():
            if callable(handler := signal.getsignal(number)):
                stack.callback(restore, number, ours := functools.partial(note, handler), handler)
                signal.signal(number, ours)
        yield noted
