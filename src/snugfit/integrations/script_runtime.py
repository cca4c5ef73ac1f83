"""The runtime around an unmodified script, and what becomes of any that the script makes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from snugfit.errors import warn
from snugfit.integrations.step_finder import StepFinder
from snugfit.runtime import Runtime
from snugfit.system.patching import wrapped
from snugfit.units import format_size


@contextlib.contextmanager
def around_script(runtime: Runtime) -> Iterator[StepFinder]:
    """Enters the runtime, and marks its steps."""
    finder = StepFinder(runtime.step)
    with runtime, finder.finding(), _joining(runtime, finder):
        yield finder


@contextlib.contextmanager
def _joining(host: Runtime, finder: StepFinder) -> Iterator[None]:
    """A `Runtime` that the script enters becomes another name for `host`, which outlasts it."""
    process = os.getpid()

    def enter(original: Callable[..., Any], runtime: Runtime) -> Any:
        if os.getpid() != process:
            return original(runtime)
        warn(
            "This script makes its own Runtime, whose arguments are ignored under `snugfit run`. "
            f"The command's apply, with a budget of {format_size(host.stats().budget_bytes)}."
        )
        runtime.__dict__ = host.__dict__
        return runtime

    def leave(original: Callable[..., Any], runtime: Runtime, *exception: object) -> None:
        if vars(runtime) is not vars(host):
            original(runtime, *exception)

    def step(original: Callable[..., Any], runtime: Runtime) -> Any:
        finder.stop()  # the script knows better
        return original(runtime)

    with (
        wrapped(Runtime, "__enter__", enter),
        wrapped(Runtime, "__exit__", leave),
        wrapped(Runtime, "step", step),
    ):
        yield
