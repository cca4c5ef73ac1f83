"""`DistributedDataParallel` gives the same bits with a budget for each rank, and across a kill."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn

import snugfit
from support.budgets import digest, kernel_peak_bytes, runtime_with_room
from support.processes import ROOT
from support.ranks import KILLED, on_ranks
from support.training import MODELS


def train(rank, step, name, folder=None, killed_at=None, kind=torch.optim.SGD, **options):
    torch.manual_seed(rank)  # so each has its own data and dropout
    build, make_batch = MODELS[name]
    model = nn.parallel.DistributedDataParallel(build(), **options)
    optimizer = kind(model.parameters(), 0.01, momentum=0.9)
    state = {"model": model, "optimizer": optimizer, "losses": []}
    snapshots = folder and snugfit.Snapshots(folder / str(rank), group=distributed.group.WORLD)
    for done in range((snapshots and (snapshots.restore(state) or 0)) or 0, 3):
        with step():
            loss = model(make_batch(24)).square().mean()
            if (rank, done) == (1, killed_at):
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        state["losses"].append(loss.item())
        if snapshots:
            snapshots.save(done + 1, state)
    return state["losses"], digest(*model.state_dict().values(), torch.get_rng_state())


def train_in_budget(rank, rooms_mib, write_limit, *args, **kwargs):
    with runtime_with_room(rooms_mib[rank], None, write_limit, jitter_microseconds=200) as runtime:
        result = train(rank, runtime.step, *args, **kwargs)
    stats = runtime.stats()
    assert kernel_peak_bytes() <= stats.budget_bytes
    assert stats.exact
    assert stats.swap_written_bytes or stats.recomputed_ops
    return result


def test_an_update_inside_backward_waits_for_the_other_ranks_gradients():
    def train_with_ours(*arguments):
        with pytest.warns(snugfit.SnugfitWarning, match="updates wait for step"):
            return train(*arguments, kind=snugfit.optim.SGD)

    job = contextlib.nullcontext, "transformer"
    assert on_ranks(train_with_ours, *job) == on_ranks(train, *job)


def test_gradients_that_do_not_fit():
    expected = on_ranks(train, contextlib.nullcontext, "wide")
    assert on_ranks(train_in_budget, (170, 220), "unlimited", "wide") == expected


def test_recomputing_and_resuming_after_a_kill(tmp_path):
    options = {"name": "convolutional", "gradient_as_bucket_view": True}
    expected = on_ranks(train, contextlib.nullcontext, **options)
    options |= {"rooms_mib": (75, 60), "write_limit": 0, "folder": tmp_path}

    def broken(rank):
        with pytest.raises(RuntimeError, match=r"(?i)connection"):
            train_in_budget(rank, killed_at=1, **options)

    assert on_ranks(broken) == [None, KILLED]
    assert snugfit.Snapshots(tmp_path / "0").steps() == [1]
    assert on_ranks(train_in_budget, **options) == expected
    assert not (tmp_path / "1").exists()


def test_the_example_under_torchrun(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = ROOT / "examples/several_boards.py", "--out", tmp_path, "--steps", "20"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    said = subprocess.check_output([*torchrun, *loopback, *script], env=environment, text=True)
    assert all(f"rank {rank}: 20 steps" in said for rank in (0, 1))
    assert snugfit.Snapshots(tmp_path).steps() == [10, 20]
