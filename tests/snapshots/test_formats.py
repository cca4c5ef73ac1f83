"""What earlier releases stored still opens."""

import shutil

import torch

from snugfit import Snapshots
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.verifying import verify
from support.fixtures import FORMAT_1, format_1_state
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


def test_the_fixture_has_every_coding():
    codings = {
        (FORMAT_1 / entry.name).read_bytes()[chunk.offset]
        for entry in files.list_entries(FORMAT_1)
        for chunk in files.read_manifest(FORMAT_1, entry)[0].own_chunks()
    }
    assert codings == {0, 1, 2, 3}
