"""What the commands that run someone's script share."""

import os
import sys
from collections.abc import Callable
from typing import Annotated, NoReturn, TextIO

from typer import Argument, Option

from snugfit.cli.options import BudgetOptions
from snugfit.integrations.interpreter import Program
from snugfit.units import parse_size, parse_write_limit

Script = Annotated[str, Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")]
Arguments = Annotated[
    list[str] | None, Argument(metavar="[ARGS]...", help="All of them go to the script.")
]
IsModule = Annotated[bool, Option("-m", help="Run a module, as python -m does.")]


class Handover(BaseException):
    """Carries the script out of typer, which would catch its errors and its Ctrl-C."""

    def __init__(self, proceed: Callable[[], NoReturn]) -> None:
        self.proceed = proceed


def take_standard_output() -> TextIO:
    """What the script, its C code or its children print goes to standard error from here on."""
    stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return stream


def check_script(program: Program, budget: BudgetOptions) -> None:
    """What can be refused without torch, and so before the script has done anything."""
    program.check()
    for size in (budget.memory, budget.gpu_memory or "auto"):
        if size.strip().lower() != "auto":
            parse_size(size, sys.maxsize)
    parse_write_limit(budget.write_limit)
