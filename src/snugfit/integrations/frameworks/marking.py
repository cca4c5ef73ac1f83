"""Marks a framework's batches as steps, where one hook begins a batch and another ends it."""

import contextlib

from snugfit.runtime import entered_runtime


def batch_step() -> contextlib.AbstractContextManager[None]:
    """A step of the entered runtime. Inside another step, the batch is a part of that one."""
    runtime = entered_runtime()
    return runtime.step() if runtime and not runtime._in_step else contextlib.nullcontext()


class Marker:
    def __init__(self) -> None:
        self._open = contextlib.ExitStack()

    def begin(self) -> None:
        self.end()  # a batch that is skipped gets no hook at its end
        self._open.enter_context(batch_step())

    def end(self) -> None:
        self._open.close()

    def abandon(self, error: BaseException) -> None:
        """Ends the step, if there is one, so that it is neither counted nor planned for."""
        self._open.__exit__(type(error), error, error.__traceback__)
