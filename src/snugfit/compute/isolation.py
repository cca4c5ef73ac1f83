"""Calls a function in a process of its own, where a driver may crash or hang."""

import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from snugfit.compute.opencl.driver import DeviceError

_START = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as module; module.serve()"


def call_isolated(function: Callable[..., Any], *arguments: Any, timeout_seconds: int = 60) -> Any:
    """The function is at the top of its module. Its arguments and its result travel as JSON."""
    request = json.dumps([function.__module__, function.__name__, arguments]).encode()
    command = [sys.executable, "-c", _START, *sys.path]
    try:
        ended = subprocess.run(command, input=request, capture_output=True, timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the driver did not answer in {timeout_seconds} s") from None
    except OSError as error:
        raise DeviceError(f"the probe cannot be started ({error.strerror})") from None
    if ended.returncode < 0:
        raise DeviceError(f"the driver crashed ({signal.strsignal(-ended.returncode)})")
    try:
        problem, result = json.loads(ended.stdout.rpartition(b"\n")[2])
    except ValueError:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DeviceError(f"the probe ended early ({last_words or ended.returncode})") from None
    if problem:
        raise DeviceError(problem)
    return result


def serve() -> None:
    module, name, arguments = json.load(sys.stdin)
    with open(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # drivers print
        try:
            reply = [None, getattr(importlib.import_module(module), name)(*arguments)]
        except DeviceError as error:
            reply = [str(error), None]
        replies.write("\n" + json.dumps(reply))
    os._exit(0)  # some drivers crash as they unload
