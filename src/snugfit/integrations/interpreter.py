"""Runs a program in this process, from its start to its exit handlers, as `python` would."""

import atexit
import builtins
import contextlib
import os
import pkgutil
import re
import runpy
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from snugfit.errors import OptionError
from snugfit.memory.cold.shutdown import await_shutdown

# The interpreter's own entry points, which have no public names.
_runpy: Any = runpy
_threading: Any = threading


@dataclass(frozen=True)
class Program:
    name: str  # of a file, a folder or a zip file, or of a module
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def check(self) -> None:
        if self.is_module or pkgutil.get_importer(self.name):
            return
        try:
            open(self.name, "rb").close()
        except OSError as error:
            is_python = re.fullmatch(r"python[\d.]*", self.name)
            advice = "Leave it out" if is_python else "Name a Python file, or a module after -m"
            raise OptionError(
                f"The script {self.name} cannot be read: {error.strerror}. {advice}."
            ) from None


def execute(program: Program, prepare: Callable[[], object]) -> BaseException | None:
    """Returns what the program raised, which has been printed. The process cannot run another.

    `prepare` counts as the program's first line.
    """
    error = None
    try:
        prepare()
        _run_as_main(program)
    except BaseException as raised:
        error = raised
    if isinstance(error, SystemExit):
        if error.code is not None and not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
            error = SystemExit(1)
    elif error:
        _print_uncaught(error)
    try:
        _threading._shutdown()  # waits for every thread that is no daemon
    except KeyboardInterrupt as interrupt:
        _print_uncaught(interrupt)
    atexit._run_exitfuncs()
    await_shutdown()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # reported at the very end
            stream.flush()
    return error


def exit_after(error: BaseException | None) -> NoReturn:
    """With the status that `python` has for this outcome of `execute`."""
    if isinstance(error, KeyboardInterrupt):  # the interpreter cleans up, then dies by SIGINT
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    sys.exit(error.code if isinstance(error, SystemExit) else int(error is not None))


def _run_as_main(program: Program) -> None:
    # It stays `__main__` for good: threads, exit handlers and pickles outlast the last line.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if program.is_module else program.name, *program.arguments]
    path = os.path.join(os.getcwd(), program.name)
    has_safe_path = sys.flags.isolated or getattr(sys.flags, "safe_path", False)
    launcher = slice(0 if has_safe_path else 1)  # the entry that Python made for the command

    if program.is_module:
        sys.path[launcher] = [] if has_safe_path else [os.getcwd()]
        _runpy._run_module_as_main(program.name)
    elif pkgutil.get_importer(path):
        sys.path[launcher] = [path]
        _runpy._run_module_as_main("__main__", alter_argv=False)
    else:
        sys.path[launcher] = [] if has_safe_path else [os.path.dirname(os.path.realpath(path))]
        is_source = not path.endswith(".pyc")
        loader = (SourceFileLoader if is_source else SourcelessFileLoader)("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        if is_source:  # the loader's own way would leave a `__pycache__`
            code: Any = compile(loader.get_data(path), path, "exec", dont_inherit=True)
        else:
            code = loader.get_code("__main__")
        exec(code, vars(main))


def _print_uncaught(error: BaseException) -> None:
    if not sys.flags.dev_mode:
        _hide_own_frames(error, set())
    vars(sys).update(last_type=type(error), last_value=error, last_traceback=error.__traceback__)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception as failure:
        failure.__context__ = error
        sys.__excepthook__(type(failure), failure, failure.__traceback__)


def _hide_own_frames(error: BaseException | None, seen: set[int]) -> None:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    kept, is_own = None, False
    for entry in reversed(entries):
        module = str(entry.tb_frame.f_globals.get("__name__"))
        is_own = module.startswith("snugfit.") or (is_own and module == "contextlib")
        if not is_own:
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept
    is_group = isinstance(error, getattr(builtins, "BaseExceptionGroup", ()))
    members = getattr(error, "exceptions", ()) if is_group else ()
    for other in (error.__cause__, error.__context__, *members):
        _hide_own_frames(other, seen)
