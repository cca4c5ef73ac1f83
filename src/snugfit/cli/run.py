"""`snugfit run`."""

import contextlib
import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

from typer import Option

from snugfit.cli.hosting import make_runtime
from snugfit.cli.options import BudgetOptions, Compute, Memory, Optimize, WriteLimit
from snugfit.cli.output import SwapDirOption, error_fields, exit_status, say
from snugfit.cli.scripts import (
    Arguments,
    Handover,
    IsModule,
    Script,
    check_script,
    take_standard_output,
)
from snugfit.errors import BudgetError, OptionError, SnugfitError
from snugfit.integrations.interpreter import Program, exit_after
from snugfit.integrations.script import Outcome, run_script
from snugfit.system import torchrun

_ADVICE_TO_PLAN = "To see what each budget costs in time and writes, use `snugfit plan --script`."


def run(
    script: Script,
    arguments: Arguments = None,
    is_module: IsModule = False,
    memory: Memory = "auto",
    write_limit: WriteLimit = "auto",
    swap_dir: SwapDirOption = None,
    gpu_memory: Annotated[
        str | None, Option(metavar="SIZE", help="A second budget, on a CUDA GPU.")
    ] = None,
    compute: Compute = "cpu",
    optimize: Optimize = "speed",
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report at the end.")
    ] = None,
    as_json: Annotated[
        bool, Option("--json", help="Print the summary as JSON, and all else on standard error.")
    ] = False,
) -> None:
    """Run an unmodified PyTorch script under a memory budget.

    Its arguments, output, signals and exit status are as with python. A summary follows on
    standard error. snugfit's own options go before the script.

    \b
    Examples:
      snugfit run --memory 1GiB train.py --epochs 3
      snugfit run --memory 60% --report run.html -m my_package.train
    """
    program = Program(script, tuple(arguments or ()), is_module)
    budget = BudgetOptions(
        memory=memory,
        write_limit=write_limit,
        swap_dir=swap_dir and swap_dir.expanduser().absolute(),  # the script may change directory
        gpu_memory=gpu_memory,
        compute=compute,
        optimize=optimize,
    )
    raise Handover(functools.partial(_run, program, budget, report, as_json))


def _run(program: Program, budget: BudgetOptions, report: Path | None, as_json: bool) -> NoReturn:
    stderr, device = sys.stderr, "cuda" if budget.gpu_memory else "cpu"
    json_stream = take_standard_output() if as_json else None
    rank = torchrun.rank()
    try:
        _check(program, budget, report)
    except SnugfitError as error:
        outcome = Outcome(own_error=error)
    else:
        if report and rank:
            report = report.with_stem(f"{report.stem}-rank{rank}")
        outcome = run_script(program, lambda: make_runtime(budget, device), report)

    errors = (outcome.error, outcome.own_error)
    problem = next((error for error in errors if isinstance(error, SnugfitError)), None)
    if outcome.stats and isinstance(problem, BudgetError):  # the figures are of a part of the job
        outcome.stats = dataclasses.replace(outcome.stats, advice=_ADVICE_TO_PLAN)
    # The script may have replaced a stream, or closed it.
    with contextlib.suppress(OSError, ValueError), contextlib.redirect_stderr(stderr):
        if outcome.own_error:
            say(f"error: {outcome.own_error}")
        if not json_stream and (outcome.stats or not problem):
            say(_summary(outcome, rank))
    if json_stream:
        with contextlib.suppress(OSError), json_stream:
            print(json.dumps(_fields(outcome, rank, problem)), file=json_stream)

    has_passed = outcome.error is None or (
        isinstance(outcome.error, SystemExit) and not outcome.error.code
    )
    if problem and (has_passed or problem is outcome.error):
        sys.exit(exit_status(problem))
    exit_after(outcome.error)


def _check(program: Program, budget: BudgetOptions, report: Path | None) -> None:
    check_script(program, budget)
    if report and report.is_dir():
        raise OptionError(f"--report needs a file's name, and {report} is a folder.")


def _fields(outcome: Outcome, rank: int | None, problem: SnugfitError | None) -> dict[str, Any]:
    fields: dict[str, Any] = dataclasses.asdict(outcome.stats) if outcome.stats else {"steps": 0}
    fields["optimizer_steps"] = outcome.optimizer_steps
    if rank is not None:
        fields["rank"] = rank
    if outcome.report:
        fields["report"] = str(outcome.report)
    return fields | (error_fields(problem) if problem else {})


def _summary(outcome: Outcome, rank: int | None) -> str:
    title = "snugfit" if rank is None else f"snugfit, rank {rank}"
    if not outcome.stats:
        return f"{title}: no budget applied, since this process did not import torch."
    steps, *rest = str(outcome.stats).splitlines()
    # The first break ends any line that the script has left open, such as a progress bar.
    lines = ["", title, f"{steps}, and {outcome.optimizer_steps} of an optimizer", *rest]
    if outcome.report:
        lines.append(f"report   {outcome.report}")
    if not (outcome.stats.steps or outcome.optimizer_steps or outcome.error):
        lines.append("No step ran in this process, and only its own tensors can be moved out.")
    return "\n".join(lines)
