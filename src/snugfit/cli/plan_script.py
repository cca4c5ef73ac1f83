"""`snugfit plan --script`."""

import contextlib
import dataclasses
import functools
import json
import sys
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Option

from snugfit.cli.hosting import make_runtime
from snugfit.cli.options import BudgetOptions, Memory, WriteLimit
from snugfit.cli.output import JsonFlag, SwapDirOption, error_fields, exit_status, say
from snugfit.cli.plan import show_forecast
from snugfit.cli.scripts import (
    Arguments,
    Handover,
    IsModule,
    Script,
    check_script,
    take_standard_output,
)
from snugfit.errors import SnugfitError
from snugfit.integrations.interpreter import Program, exit_after
from snugfit.integrations.script import run_script

if TYPE_CHECKING:
    from snugfit.memory.forecaster import Forecast
    from snugfit.runtime import Runtime


def plan_script(
    script: Script,
    arguments: Arguments = None,
    _: Annotated[bool, Option("--script", help="The script follows.")] = False,
    is_module: IsModule = False,
    memory: Memory = "auto",
    write_limit: WriteLimit = "auto",
    swap_dir: SwapDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what an unmodified script would need on the CPU, across budgets.

    It runs the first few steps in the memory that the machine has, and stops the script before it
    saves anything. The script's output goes to standard error. snugfit's own options go first.

    \b
    Example:
      snugfit plan --memory 1GiB --script train.py --epochs 3
    """
    program = Program(script, tuple(arguments or ()), is_module)
    swap_dir = swap_dir and swap_dir.expanduser().absolute()  # the script may change directory
    budget = BudgetOptions(memory=memory, write_limit=write_limit, swap_dir=swap_dir)
    raise Handover(functools.partial(_plan, program, budget, as_json))


def _plan(program: Program, budget: BudgetOptions, as_json: bool) -> NoReturn:
    stderr, stdout = sys.stderr, take_standard_output()

    def show(result: "Forecast | SnugfitError") -> int:
        with stdout, contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            say("")  # it ends a line that the script has left open, such as a progress bar
            if not isinstance(result, SnugfitError):
                show_forecast(result, as_json)
                return 0
            say(f"error: {result}")
            if as_json:
                print(json.dumps(error_fields(result)))
            return exit_status(result)

    def rehearsing_runtime() -> "Runtime":
        from snugfit.integrations.rehearsal import Rehearsal

        runtime = make_runtime(dataclasses.replace(budget, memory="auto"))
        Rehearsal(runtime, make_runtime(budget)._memory, show)
        return runtime

    try:
        check_script(program, budget)
    except SnugfitError as error:
        sys.exit(show(error))
    outcome = run_script(program, rehearsing_runtime)  # it returns only if training never began
    if isinstance(outcome.error, KeyboardInterrupt):
        exit_after(outcome.error)
    problem = outcome.own_error or outcome.error
    if not isinstance(problem, SnugfitError):
        problem = SnugfitError("The script has ended without a training step in this process.")
    sys.exit(show(problem))
