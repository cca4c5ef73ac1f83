"""`attach` under `torchrun`, against the same ranks without it."""

import os
import re
import subprocess
import sys

import pytest

from support.processes import ROOT

TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
LOOPBACK = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"


@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_two_ranks_train_save_and_resume_with_the_same_bits(tiny, tmp_path, framework):
    arguments = framework, tmp_path, *([tiny / "bert"] if framework == "trainer" else [])
    paths = filter(None, (os.environ.get("PYTHONPATH"), str(ROOT / "tests")))
    ended = subprocess.run(
        [*TORCHRUN, *LOOPBACK, "-m", "support.torchrun_trainers", *arguments],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    assert sorted(re.findall(r"rank (\d): [1-9]\d* steps", ended.stdout)) == ["0", "1"]
