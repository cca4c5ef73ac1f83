"""What earlier releases stored still opens."""

import shutil

import torch

from snugfit import Snapshots
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.verifying import verify
from support.fixtures import FORMAT_1, FORMAT_1_RANKS, format_1_rank_state, format_1_state
from support.ranks import on_ranks
from support.states import bits


def test_format_1_loads_and_can_be_added_to(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "store")
    assert verify(folder, Bases(folder, None)).whole
    snapshots, state = Snapshots(folder, keep=2), format_1_state(0)
    assert snapshots.restore(state) == 30
    assert bits(state) == bits(format_1_state(30))
    assert torch.initial_seed() == 1234
    snapshots.save(40, format_1_state(40))
    assert snapshots.steps() == [10, 30, 40]
    for step in (10, 30, 40):
        assert bits(snapshots.load(step)) == bits(format_1_state(step))


def test_format_1_gives_each_rank_its_own_state(tmp_path):
    folder = shutil.copytree(FORMAT_1_RANKS, tmp_path / "store")

    def restore(rank):
        state = format_1_rank_state(0, 5)
        assert Snapshots(folder, group=torch.distributed.group.WORLD).restore(state) == 2
        assert bits(state) == bits(format_1_rank_state(2, rank))
        return torch.initial_seed()

    assert on_ranks(restore) == [70, 71]
    assert bits(Snapshots(folder).load(1)) == bits(format_1_rank_state(1, 0))


def test_the_fixture_has_every_coding():
    codings = {
        (FORMAT_1 / entry.name).read_bytes()[chunk.offset]
        for entry in files.list_entries(FORMAT_1)
        for chunk in files.read_manifest(FORMAT_1, entry)[0].own_chunks()
    }
    assert codings == {0, 1, 2, 3}
