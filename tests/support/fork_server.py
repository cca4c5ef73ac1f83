"""Forks of a process that has imported a framework, which pytest's own process must not."""

import contextlib
import gc
import importlib
import multiprocessing
import warnings

import pytest

from snugfit.torch_internals import interceptor
from support.processes import in_child


@contextlib.contextmanager
def forks_with(module_name):
    """Gives `call(name, ...)`, which calls a function of that module in a new fork."""
    ours, theirs = multiprocessing.Pipe()

    def serve():
        ours.close()
        module = importlib.import_module(module_name)
        interceptor()
        gc.freeze()  # each fork would spend a second on walking the modules' objects
        while request := theirs.recv():
            name, args, kwargs = request
            try:
                theirs.send((None, in_child(getattr(module, name), *args, **kwargs)))
            except pytest.fail.Exception as failure:
                theirs.send((str(failure), None))

    def call(name, /, *args, **kwargs):
        ours.send((name, args, kwargs))
        problem, result = ours.recv()
        if problem:
            pytest.fail(problem, pytrace=False)
        return result

    server = multiprocessing.get_context("fork").Process(target=serve)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        server.start()
    theirs.close()
    try:
        yield call
    finally:
        server.kill()
        server.join()


def killed(call, name, /, *args, **kwargs):
    """The call must end by SIGKILL."""
    with pytest.raises(pytest.fail.Exception, match="ended with status -9"):
        call(name, *args, **kwargs)
