"""What the runs of Trainer and of Lightning share."""

import contextlib
import io
import os
import runpy
import signal
import sys
from types import SimpleNamespace

import torch

import snugfit
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import digest, kernel_peak_bytes, warm_up
from support.processes import ROOT


def budget_with(room_mib):
    with torch.random.fork_rng():
        warm_up()
    return resident_bytes() + room_mib * MIB


def outcome(model, runtime, **more):
    return SimpleNamespace(
        weights=weights_of(model),
        stats=runtime and runtime.stats(),
        peak_bytes=kernel_peak_bytes(),
        **more,
    )


def weights_of(model):
    return digest(*model.state_dict().values())


def die(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGKILL)


def unpack(path, **options):
    return snugfit.unpack(path, **options)


def example(name, *arguments):
    """Returns what it prints."""
    sys.argv = [name, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return output.getvalue()
