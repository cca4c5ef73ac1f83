"""What every command shares. Results go to standard output, all else to standard error."""

import contextlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit import errors
from snugfit.cli.pulse import pulse
from snugfit.errors import BudgetError, SnugfitError
from snugfit.system.terminal import printable

# The first that fits. Any other error is 1.
_EXIT_STATUSES = (
    (errors.OptionError, 2),
    (errors.SizeError, 2),
    (errors.DataError, 3),
    (errors.BudgetError, 4),
    (errors.StorageError, 5),
    (errors.SnapshotError, 6),
)

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
SwapDirOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A folder on a drive, for swap. [default: ~/.cache/snugfit]"),
]


def say(message: str) -> None:
    pulse.hear()
    print(printable(message), file=sys.stderr, flush=True)


def show(as_json: bool, fields: Mapping[str, Any], rows: Mapping[str, str]) -> None:
    """Prints a command's result: `fields` for programs, or `rows` for people."""
    if as_json:
        print(json.dumps(fields))
        return
    width = max(map(len, rows))
    for name, value in rows.items():
        print(f"{name:<{width}}  {printable(value)}")


@contextlib.contextmanager
def reporting_problems(as_json: bool) -> Iterator[None]:
    """Turns snugfit's errors, and all warnings, into single plain messages."""
    with warnings.catch_warnings(), pulse.beating():
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        try:
            yield
        except SnugfitError as error:
            say(f"error: {error}")
            if as_json:
                print(json.dumps(error_fields(error)))
            raise typer.Exit(exit_status(error)) from None


def error_fields(error: SnugfitError) -> dict[str, Any]:
    needed = {"minimum_bytes": error.minimum_bytes} if isinstance(error, BudgetError) else {}
    return {"error": str(error), **needed}


def exit_status(error: SnugfitError) -> int:
    return next((status for kind, status in _EXIT_STATUSES if isinstance(error, kind)), 1)


def prepare_recipes(*more_modules: str) -> None:
    """Checks for the `recipes` extra, and quiets its libraries unless told otherwise."""
    for module in ("transformers", "PIL", "chardet", *more_modules):
        if importlib.util.find_spec(module) is None:
            raise SnugfitError(f"This needs {module}. Install snugfit with its `recipes` extra.")
    # OpenMP's threads otherwise spin for milliseconds at each operator's end. Beside another busy
    # program they then spin for the very thread that has lost its core, and all but stand still.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
