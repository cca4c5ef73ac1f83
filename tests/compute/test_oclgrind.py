"""The kernels on a simulator that finds races, overruns and misuses of the API."""

import shutil
from pathlib import Path

import pytest

from support.processes import run_script

CHECKS = {"OCLGRIND_CHECK_API": "1", "OCLGRIND_DATA_RACES": "1", "OCLGRIND_NUM_THREADS": "1"}

SCRIPT = """
    from support.devices import *
    from snugfit.compute.opencl import variants

    if sabotage := {sabotage!r}:
        source = variants.Variant.source.fget
        variants.Variant.source = property(lambda self: source(self).replace(*sabotage))
    assert "Oclgrind" in identities()[0].name
    import pyopencl.characterize  # it asks every device what only NVIDIA's can answer
    pyopencl.characterize.nv_compute_capability = lambda device: None
    # Copies end exactly where their tensors do.
    device = open_device(route=Route.COPY, variant=variants_of({family!r})[0])
    split = check_random_cases(device, random_product, range({cases}), most=24)
    split += check_random_cases(device, random_convolution, range({cases}), most=4)
    split += check_random_cases(device, random_attention, range({cases} - 1), most=12)
    assert split
    for weights in frozen_weights(random.Random(0), [8]) if not sabotage else ():
        multiply, operands = frozen_product(*weights, False, 32)
        with sharing(device, 0.5) as shared:
            multiply(*operands)
        assert shared.device_ops == 1
"""


@pytest.fixture(scope="session")
def grind(missing, opencl):
    """Returns the findings. Oclgrind only prints them, and exits with 0."""
    prefix = Path(shutil.which("oclgrind") or "/nowhere/bin/oclgrind").resolve().parents[1]
    drivers = [*prefix.glob("lib*/liboclgrind-rt.so"), *prefix.glob("lib*/*/liboclgrind-rt.so")]
    if not drivers:
        missing("Oclgrind is not installed")

    def run(family, cases, sabotage=None):
        script = SCRIPT.format(family=family, cases=cases, sabotage=sabotage)
        return run_script(script, LD_PRELOAD=str(drivers[0]), **CHECKS)

    return run


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_no_race_or_overrun(grind, family):
    ended = grind(family, 4)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_missing_barrier_would_be_found(grind):
    assert "data race" in grind("gpu", 1, ("barrier(CLK_LOCAL_MEM_FENCE);\n    for", "for")).stderr
