"""Drivers that copy, import, crash or lie. All are stand-ins around the real one."""

import json
import os
import shutil

import pytest

from snugfit.compute.opencl.buffers import Route
from snugfit.compute.probe import list_devices, probe
from snugfit.system.drive import cache_directory
from support.processes import run_script

pytestmark = pytest.mark.usefixtures("opencl")

PROBE = """
    from snugfit.compute.probe import *
    try:
        print(probe(list_devices()[0]).route.name)
    except DeviceError as error:
        print(error)
"""

TRAIN = """
    import dataclasses, json, warnings, torch, snugfit
    {prelude}

    def train():
        torch.manual_seed(0)
        model, batch = torch.nn.Linear(300, 300), torch.randn(300, 300)
        for _ in range(6):
            model(batch).square().mean().backward()
        return model.weight.grad

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with snugfit.Runtime(compute={compute!r}) as runtime:
            result = train()
    torch.testing.assert_close(result, train())
    messages = [str(warning.message) for warning in caught]
    print(json.dumps(dataclasses.asdict(runtime.stats()) | {{"warnings": messages}}))
"""


def train(compute, prelude="", **environment):
    ended = run_script(TRAIN.format(compute=compute, prelude=prelude), **environment)
    assert (ended.returncode, ended.stderr) == (0, "")
    return json.loads(ended.stdout)


def assert_on_the_cpu(stats, reason):
    [message] = stats["warnings"]
    assert message.startswith("Training on the CPU alone")
    assert reason in message
    assert (stats["device_ops"], stats["exact"], stats["device"]) == (0, True, "")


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
        device = open_device(variants_of("cpu")[0], Route.{route})
        assert check_random_cases(device, random_product, range(30))
        assert check_random_cases(device, random_convolution, range(30))
        assert ctypes.CDLL(None).stand_in_live_buffers() == 0
    """
    ended = run_script(script, **stand_in(traits))
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("traits", ["fail", "silent"])
def test_a_device_that_fails_in_mid_run_is_dropped(stand_in, traits):
    # The probe's processes get a sound driver.
    prelude = "import os; os.environ['GOOD_LAUNCHES'] = '999'; " + (
        "from snugfit.compute import engine; choose = engine.choose; "
        "engine.choose = lambda r: (choose(r), os.environ.update(GOOD_LAUNCHES='3'))[0]"
    )
    stats = train("opencl@50%", prelude, **stand_in(traits))
    assert stats["device_ops"] == 3
    assert ["redone on the CPU" in message for message in stats["warnings"]] == [False, True]


def test_a_crashing_driver(stand_in):
    assert_on_the_cpu(train("opencl", **stand_in("crash")), "the driver crashed (Aborted)")


def test_no_pyopencl(tmp_path):
    (tmp_path / "pyopencl.py").write_text("raise ImportError('not installed')")
    prelude = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    assert_on_the_cpu(train("opencl", prelude), "`opencl` extra")


def test_no_driver(tmp_path):
    environment = {"OCL_ICD_VENDORS": str(tmp_path / "none.icd")}
    assert_on_the_cpu(train("opencl", **environment), "no OpenCL driver")


def test_a_corrupt_cache(tmp_path, monkeypatch):
    [device, *_] = list_devices()
    probe(device)
    shutil.copytree(cache_directory() / "opencl", tmp_path / "snugfit/opencl")
    for path in (tmp_path / "snugfit/opencl").iterdir():
        os.truncate(path, path.stat().st_size // 2)
    monkeypatch.setenv("POCL_CACHE_DIR", str(cache_directory().parent / "pocl/kcache"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_on_the_cpu(train("opencl"), "is damaged")
    assert probe(device).kernels.wide.binary
