"""Signals, during work that must not stop halfway and during a long wait."""

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """A SIGINT reaches its Python handler when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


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
