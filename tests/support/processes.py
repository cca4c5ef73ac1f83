"""Running code in other processes."""

import ctypes
import gc
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_PR_SET_PDEATHSIG = 1


def in_child(function, /, *args, **kwargs):
    """Calls `function` in a fork, and returns its result."""
    return start_child(function, *args, **kwargs)()


def in_lean_child(function, /, *args, **kwargs):
    """From pytest's own process, which has no tensors, and a heap that depends on earlier tests."""

    def run():
        gc.freeze()  # or each search for tensors would copy the parent's pages
        gc.callbacks.clear()  # Hypothesis adds one, and Python swallows a Ctrl-C that lands in it
        return function(*args, **kwargs)

    ctypes.CDLL(None).malloc_trim(0)  # or a budget would find room in what they have freed
    return in_child(run)


def start_child(function, /, *args, **kwargs):
    """The same, but it returns at once, with a function that waits for the result."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        child = os.fork()
    if child == 0:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        try:
            outcome = None, function(*args, **kwargs)
        except pytest.skip.Exception as skipped:
            outcome = "skip", str(skipped)
        except BaseException:
            outcome = "fail", traceback.format_exc()
        try:
            with open(writer, "wb") as pipe:
                pickle.dump(outcome, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    return lambda: _outcome_of(child, reader)


def _outcome_of(child, reader):
    try:
        with open(reader, "rb") as pipe:
            problem, value = pickle.load(pipe)
    except EOFError:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        pytest.fail(f"the test's process ended with status {status}", pytrace=False)
    except BaseException:  # a timeout, or Ctrl-C
        os.kill(child, signal.SIGKILL)
        raise
    os.waitpid(child, 0)
    if problem == "skip":
        pytest.skip(value)
    if problem:
        pytest.fail(value, pytrace=False)
    return value


def run_script(source, **environment):
    """Runs Python source in a new interpreter, which can import `support`."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/src"} | environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
