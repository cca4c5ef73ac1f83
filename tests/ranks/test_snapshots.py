"""One rank has the folder, and each gets its own state back."""

import random

import pytest
import torch
from torch import distributed

import snugfit
from support.budgets import digest, pattern, tight
from support.processes import in_child
from support.ranks import on_ranks
from support.states import ruin


def open_snapshots(folder, rank):
    return snugfit.Snapshots(folder if rank == 0 else "/proc/none", group=distributed.group.WORLD)


def state_of(rank, step=0):
    own = pattern(3, seed=10 * step + rank).view(-1, 64).T
    return {"shared": pattern(8, seed=100), "own": own, "position": [rank] * (rank + step)}


def save(rank, folder, steps=(0,)):
    with open_snapshots(folder, rank) as snapshots:
        for step in steps:
            snapshots.save(step, state_of(rank, step))


def test_each_rank_gets_its_own_state_within_its_budget(tmp_path):
    def run(rank):
        torch.manual_seed(rank)
        random.seed(rank)
        with tight(70), open_snapshots(tmp_path, rank) as snapshots:
            assert snapshots.restore({}) is None
            state = state_of(rank) | {"large": [pattern(8, seed=rank // 2) for _ in range(9)]}
            snapshots.save(7, state, background=True)
            expected = digest(state["own"], *state["large"], torch.rand(3)), random.random()
            for tensor in (state["own"], *state["large"]):
                tensor.zero_()
            state["position"] = None
            assert snapshots.restore(state) == 7
            found = digest(state["own"], *state["large"], torch.rand(3)), random.random()
        assert (found, state["position"]) == (expected, [rank] * rank)

    on_ranks(run, count=3)
    [file] = tmp_path.glob("*.snapshot")
    assert file.stat().st_size < (8 + 3 * 3 + 2 * 8) * 2**20  # what is alike is there once
    assert in_child(lambda: snugfit.Snapshots(tmp_path).load()["position"]) == []


def test_damage_to_any_ranks_part_takes_all_back(tmp_path):
    on_ranks(save, tmp_path, (0, 1))
    [file] = tmp_path.glob("*-step-1.snapshot")
    ruin(file, file.stat().st_size * 3 // 4)  # the second rank's arrays come last

    def restore(rank):
        state = state_of(rank, step=5)
        step = open_snapshots(tmp_path, rank).restore(state)
        return step, torch.equal(state["own"], state_of(rank)["own"])

    assert on_ranks(restore) == [(0, True), (0, True)]


def test_one_ranks_error_reaches_all_and_they_can_go_on(tmp_path):
    def run(rank):
        snapshots = open_snapshots(tmp_path, rank)
        with pytest.raises(snugfit.SnapshotError, match="nothing is pickled"):
            snapshots.save(1, {"value": object() if rank else 1})
        with pytest.raises(snugfit.SnapshotError, match=r"the same step.*\[0, 1\]"):
            snapshots.save(rank, {})
        with pytest.raises(snugfit.SnapshotError, match="/proc/none cannot be written"):
            open_snapshots(tmp_path, 1).save(1, state_of(rank))
        snapshots.save(1, state_of(rank))
        for culprit in (0, 1):
            with pytest.raises(snugfit.SnapshotError, match=r"\['own'\] is torch float32 of shape"):
                snapshots.restore({"own": torch.zeros(2)} if rank == culprit else {})
        with pytest.raises(snugfit.SnapshotError, match="no snapshot of step 2"):
            snapshots.restore({}, 2)
        return snapshots.restore({})

    assert on_ranks(run) == [1, 1]


def test_another_number_of_ranks_is_refused(tmp_path):
    def restore(rank):
        with pytest.raises(snugfit.SnapshotError, match=r"saved by 2 .* this group has 3"):
            open_snapshots(tmp_path, rank).restore({})

    on_ranks(save, tmp_path)
    on_ranks(restore, count=3)
    with pytest.raises(ValueError, match="group must be a process group"):
        snugfit.Snapshots(tmp_path, group=True)
