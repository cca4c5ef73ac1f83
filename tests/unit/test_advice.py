"""The one change that a summary names."""

import dataclasses

import pytest

from snugfit.report.advice import Options, advise
from snugfit.stats import Stats
from snugfit.units import GIB, MIB

SMOOTH = Stats(
    steps=10,
    step_seconds=100,
    budget_bytes=700 * MIB,
    peak_bytes=650 * MIB,
    overrun_bytes=0,
    worker_bytes=0,
    swap_written_bytes=0,
    swap_read_bytes=0,
    stall_seconds=4,
    plans=1,
)
OPTIONS = Options(1995 * MIB, 0, 4 * GIB, is_tiled_inexactly=False, has_idle_cuda=False)
SLOW = {"recompute_seconds": 26}


@pytest.mark.parametrize(
    ("stats", "options", "expected"),
    [
        ({}, {"has_idle_cuda": True}, ""),
        (SLOW, {}, "To save about 30% of the time, raise memory to 2000MiB."),
        (SLOW, {"machine_bytes": GIB}, "To save about 30% of the time, use a smaller batch."),
        (SLOW, {"no_write_bytes": 900 * MIB}, "To stop the writes, raise memory to 900MiB."),
        (SLOW, {"is_tiled_inexactly": True}, "To get plain PyTorch's bits"),
        (SLOW, {"has_idle_cuda": True}, "This torch is built for CUDA"),
        (SLOW | {"yielded_bytes": GIB}, {}, "To save about 30% of the time, stop other programs"),
        (
            {"overrun_bytes": 100 * MIB, "job_peak_bytes": 800 * MIB, "worker_bytes": 300 * MIB},
            {"no_write_bytes": 900 * MIB},
            "To keep to the budget, use fewer loader workers, which take 300 MiB, or raise",
        ),
    ],
)
def test_what_helps_most(stats, options, expected):
    advice = advise(dataclasses.replace(SMOOTH, **stats), OPTIONS._replace(**options))
    assert advice.startswith(expected) if expected else not advice
