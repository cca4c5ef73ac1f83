"""What earlier releases stored still opens."""

import shutil

import numpy as np
import pytest
import torch
import xxhash

from snugfit import Snapshots, SnugfitWarning
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.pruning import prune
from snugfit.snapshots.verifying import verify
from support.fixtures import FORMAT_1, FORMAT_1_RANKS, FORMAT_2, format_1_rank_state, format_1_state
from support.ranks import on_ranks
from support.states import bits, flip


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


def test_a_new_save_depends_on_no_file_without_parity(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "store")
    [base] = folder.glob("*.base")
    original = shutil.copy(base, tmp_path / "model.safetensors")
    with Snapshots(folder, base=original) as snapshots:
        snapshots.save(40, snapshots.load())
    for path in FORMAT_1.glob("*-step-*"):
        (folder / path.name).unlink()
    original.unlink()
    flip(base, 500)
    with pytest.warns(SnugfitWarning, match="repaired from parity"):
        assert bits(Snapshots(folder).load()) == bits(format_1_state(30))


@pytest.mark.parametrize("by", ["save", "prune"])
def test_a_base_outside_a_store_of_format_1_is_taken_in(tmp_path, by):
    folder = shutil.copytree(FORMAT_1, tmp_path / "store")
    original = shutil.move(next(folder.glob("*.base")), tmp_path / "model.safetensors")
    if by == "save":
        Snapshots(folder, base=original).save(40, {})
    else:
        prune(folder, Bases(folder, original), self_contained=True)
    original.write_bytes(b"")
    assert bits(Snapshots(folder).load(10)) == bits(format_1_state(10))


def test_format_2_loads():
    assert verify(FORMAT_2, Bases(FORMAT_2, None)).whole
    for step in (10, 30):
        assert bits(Snapshots(FORMAT_2).load(step)) == bits(format_1_state(step))


def test_parity_is_as_the_page_on_the_format_says(tmp_path):
    Snapshots(tmp_path).save(1, [torch.randn(300_000)])
    for path in (*FORMAT_2.iterdir(), *tmp_path.glob("*.snapshot")):
        data = path.read_bytes()
        mark = bytes(8) + (2).to_bytes(8, "little") + b"snugsnap"
        mark += xxhash.xxh3_64_digest(mark)
        content_bytes = data.index(mark)
        widths = [2**power for power in range(12, 21) if 2**power <= content_bytes // 64]
        width = max(widths, default=4096)
        stripe = data[: content_bytes + 32 + width]
        rows = np.frombuffer(stripe + bytes(-len(stripe) % width), np.uint8).reshape(-1, width)
        assert not np.bitwise_xor.reduce(rows).any()
        table = b"".join(
            xxhash.xxh3_64_digest(stripe[at : at + 4096], at // 4096)[4:]
            for at in range(0, len(stripe), 4096)
        )
        assert data == stripe + table + xxhash.xxh3_64_digest(table)[4:] + mark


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
