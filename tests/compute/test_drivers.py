"""Drivers that copy, import, crash or lie. All are stand-ins around the real one."""

import os
import shutil
import sys

import pytest

from snugfit.compute.opencl.buffers import Route
from snugfit.compute.probe import list_devices, probe
from snugfit.system.drive import cache_directory
from support.devices import train_with_device
from support.processes import run_script

pytestmark = pytest.mark.usefixtures("opencl")

PROBE = """
    from snugfit.compute.probe import *
    try:
        print(probe(list_devices()[0]).route.name)
    except DeviceError as error:
        print(error)
"""


def assert_on_the_cpu(reason, **environment):
    """The environment reaches the probe's processes."""
    os.environ.update(environment)
    stats, [message] = train_with_device("opencl")
    assert message.startswith("Training on the CPU alone")
    assert reason in message
    assert (stats.device_ops, stats.exact, stats.device) == (0, True, "")


def test_the_real_device_shares_memory():
    assert probe(list_devices()[0]).route is Route.HOST_POINTER


@pytest.mark.parametrize(
    ("traits", "verdict"),
    [
        ("copying", "COPY"),
        ("picky", "HOST_POINTER"),
        ("mali", "IMPORT"),
        ("mali liar", "COPY"),
        ("silent", "it reported success, but wrote no result"),
        ("wrong", "it computes wrong results"),
        ("fail", "OUT_OF_RESOURCES"),
    ],
)
def test_the_probes_verdict(stand_in, traits, verdict):
    assert verdict in run_script(PROBE, **stand_in(traits)).stdout


@pytest.mark.parametrize(("traits", "route"), [("copying", "HOST_POINTER"), ("mali", "IMPORT")])
def test_operators_keep_the_rules_of_a_route(stand_in, traits, route):
    """On the first, a missing map loses the result. On the second, a map is an error."""
    script = f"""
        import ctypes
        from support.devices import *
        device = open_device(route=Route.{route})
        assert check_random_cases(device, random_product, range(30))
        assert check_random_cases(device, random_convolution, range(30))
        assert check_random_cases(device, random_attention, range(10))
        assert ctypes.CDLL(None).stand_in_live_buffers() == 0
    """
    ended = run_script(script, **stand_in(traits))
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("traits", ["fail", "silent", "watchdog"])
def test_a_device_that_fails_in_mid_run_is_dropped(stand_in, traits):
    script = """
        import os
        from snugfit.compute import engine
        from snugfit.compute.opencl import launches
        from support.devices import train_with_device

        def choose(request, choose=engine.choose):
            profile = choose(request)
            os.environ["GOOD_LAUNCHES"] = "3"
            return profile

        engine.choose = choose
        launches.Pace.cut = staticmethod(launches.whole)  # so each operator is one launch
        stats, messages = train_with_device("opencl@50%")
        print(stats.device_ops, ["redone on the CPU" in message for message in messages])
    """
    ended = run_script(script, **stand_in(traits, good_launches=999))
    assert (ended.stdout, ended.stderr) == ("3 [False, True]\n", "")


def test_a_crashing_driver(stand_in):
    assert_on_the_cpu("the driver crashed (Aborted)", **stand_in("crash"))


def test_no_pyopencl(tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('not installed')")
    sys.path.insert(0, str(tmp_path))
    assert_on_the_cpu("`opencl` extra")


def test_no_driver(tmp_path):
    assert_on_the_cpu("no OpenCL driver", OCL_ICD_VENDORS=str(tmp_path / "none.icd"))


def test_a_corrupt_cache(tmp_path):
    [device, *_] = list_devices()
    probe(device)
    shutil.copytree(cache_directory() / "opencl", tmp_path / "snugfit/opencl")
    for path in (tmp_path / "snugfit/opencl").iterdir():
        os.truncate(path, path.stat().st_size // 2)
    drivers_cache = str(cache_directory().parent / "pocl/kcache")  # which saves compiling again
    assert_on_the_cpu("is damaged", XDG_CACHE_HOME=str(tmp_path), POCL_CACHE_DIR=drivers_cache)
    assert probe(device).kernels.wide.binary
