"""Fixtures for the tests that need OpenCL."""

import importlib
import subprocess
from pathlib import Path

import pytest

from snugfit.compute.choosing import choose, parse_request
from snugfit.compute.opencl.driver import DeviceError
from support.processes import ROOT, in_child


@pytest.fixture(scope="session")
def missing(pytestconfig):
    """Ends a test that lacks a part of OpenCL."""
    return pytest.fail if pytestconfig.getoption("require_opencl") else pytest.skip


@pytest.fixture(scope="session")
def opencl(missing):
    """PoCL's wheel cannot compile for processors newer than itself. The system's PoCL can."""
    try:
        choose(parse_request("opencl", "speed"))
    except DeviceError as error:
        missing(str(error))


@pytest.fixture(scope="session")
def stand_in(opencl, tmp_path_factory):
    """The environment in which the device passes for a GPU with these traits."""
    library = tmp_path_factory.mktemp("stand-in") / "gpu.so"
    source = ROOT / "tests/support/stand_in_gpu.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)

    def loader():
        importlib.import_module("pyopencl")
        lines = Path("/proc/self/maps").read_text().splitlines()
        return next(line.split()[-1] for line in lines if "libOpenCL" in line)

    path = in_child(loader)
    return lambda traits, good_launches=0: {
        "LD_PRELOAD": str(library),
        "LOADER": path,
        "STAND_IN": traits,
        "GOOD_LAUNCHES": str(good_launches),
    }
