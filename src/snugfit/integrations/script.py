"""An unmodified script under a budget."""

import atexit
import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from snugfit.errors import SnugfitError
from snugfit.integrations.interpreter import Program, execute, exit_after
from snugfit.stats import Stats
from snugfit.system.imports import after_import

if TYPE_CHECKING:
    from snugfit.runtime import Runtime


@dataclass
class Outcome:
    error: BaseException | None = None  # that the script ended with, `SystemExit` included
    own_error: SnugfitError | None = None  # from the runtime's entry or exit, or from the report
    stats: Stats | None = None  # None if the budget never began
    optimizer_steps: int = 0
    report: Path | None = None  # once it is written


def run_script(
    program: Program, make_runtime: Callable[[], "Runtime"], report: Path | None = None
) -> Outcome:
    """Returns after the script's threads and exit handlers.

    The budget begins when the script has imported torch. To import it first would defeat what
    scripts put in the environment for it, such as the number of threads, which changes the bits.
    """
    outcome, process = Outcome(), os.getpid()
    report = report and report.absolute()  # the script may change directory

    def begin() -> None:
        if os.getpid() != process:
            return
        from snugfit.integrations.script_runtime import around_script

        stack = contextlib.ExitStack()
        try:
            runtime = make_runtime()
            finder = stack.enter_context(around_script(runtime))
        except SnugfitError as error:
            outcome.own_error = error
            raise SystemExit from None  # a script that does without torch must not catch it

        def end() -> None:
            try:
                with stack:
                    finder.stop()
                    if report and os.getpid() == process:
                        runtime.write_report(report)
                        outcome.report = report
            except SnugfitError as error:
                outcome.own_error = error
            outcome.stats, outcome.optimizer_steps = runtime.stats(), finder.optimizer_steps

        atexit.register(end)  # so after the script's handlers, and before torch's

    with contextlib.ExitStack() as watching:
        outcome.error = execute(
            program, lambda: watching.enter_context(after_import("torch", begin))
        )
    if os.getpid() != process:  # a fork of the script has run to its end
        exit_after(outcome.error)
    return outcome
