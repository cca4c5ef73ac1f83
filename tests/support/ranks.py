"""Ranks on loopback, each in a fork."""

import datetime
import gc
import os
import tempfile

import pytest
import torch
from torch import distributed

from support.processes import start_child

KILLED = "killed"


def on_ranks(function, *args, count=2, **kwargs):
    """The results of `function(rank, ...)`, with `KILLED` for a rank that had SIGKILL."""

    def run(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        gc.freeze()
        distributed.init_process_group(
            "gloo", f"file://{folder}/store", datetime.timedelta(seconds=90), count, rank
        )
        return function(rank, *args, **kwargs)

    with tempfile.TemporaryDirectory() as folder:
        results, failures = [], []
        for wait in [start_child(run, rank, folder) for rank in range(count)]:
            try:
                results.append(wait())
            except pytest.fail.Exception as failure:
                results.append(KILLED)
                if not str(failure).endswith("status -9"):
                    failures.append(f"Rank {len(results) - 1}: {failure}")
    assert not failures, "\n".join(failures)
    return results
