import functools
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Tests run two at a time, so OpenMP's threads must not spin while they wait.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# torch's other way to look for a GPU leaves CUDA unusable in a fork.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# The command sets these before it imports transformers, which its forks here have done already.
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.opencl", "support.cards", "support.tiny_models", "support.llama_cpp"]

_FORKED = "memory", "snapshots", "compute", "gpu", "recipes", "weights", "optim"


def pytest_addoption(parser):
    help = "fail, and do not skip, the tests that lack an OpenCL device or Oclgrind"
    parser.addoption("--require-opencl", action="store_true", help=help)
    help = "fail, and do not skip, the tests that lack a CUDA GPU"
    parser.addoption("--require-cuda", action="store_true", help=help)
    help = "fail, and do not skip, the tests that lack llama.cpp, which `make build/llama` installs"
    parser.addoption("--require-llama-cpp", action="store_true", help=help)


def pytest_configure(config):
    """What outlives a test must not spend the credit of the user's own jobs either."""
    os.environ["XDG_STATE_HOME"] = folder = tempfile.mkdtemp(prefix="snugfit-state-")
    config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_sessionstart():
    from snugfit import runtime
    from snugfit.torch_internals import settle_vector_maths

    # Forks measure their room from what is resident. Only new interpreters let cold memory leave.
    runtime.Tuning = functools.partial(runtime.Tuning, cools=False)
    settle_vector_maths()  # or plain PyTorch, the oracle, would differ from itself now and then


@pytest.fixture(autouse=True)
def own_drive_accounts(monkeypatch, tmp_path_factory):
    """Each test starts with a full credit."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def drive_path():
    """pytest's own temporary folder may be in memory."""
    from snugfit.system.drive import choose_swap_directory

    with tempfile.TemporaryDirectory(dir=choose_swap_directory(None)) as folder:
        yield Path(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each test that uses torch in a forked process, with a peak of its own.

    OpenMP does not survive a fork, so no other test may run a torch operator in this process.
    """
    if pyfuncitem.path.parent.name not in _FORKED:
        return None
    from support.processes import in_lean_child

    if pyfuncitem.path.parent.name == "memory":
        from snugfit.torch_internals import interceptor

        interceptor()  # once, and not in each fork. It is off, and runs no operator
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    in_lean_child(pyfuncitem.obj, **arguments)
    return True
