"""Pretrained files as the first reference."""

import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from snugfit import SnapshotError, Snapshots, SnugfitWarning
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.parity import NewParityFile
from snugfit.snapshots.survey import survey
from snugfit.snapshots.verifying import verify
from support.states import bits, file_of, flip, folder_bytes, ruin

pytestmark = pytest.mark.filterwarnings("error::snugfit.SnugfitWarning")


def pretrained(folder, dtype=torch.float32):
    """Two shards of tensors of one shape. Returns them under the names that a wrapper gives."""
    torch.manual_seed(0)
    folder.mkdir()
    tensors = [torch.randn(600, 500).to(dtype) for _ in range(4)]
    save_file({"a": tensors[0], "b": tensors[1]}, folder / "1.safetensors")
    save_file({"c": tensors[2], "d": tensors[3]}, folder / "2.safetensors")
    return {f"wrapper.{3 - index}.base_layer": tensor for index, tensor in enumerate(tensors)}


@pytest.mark.parametrize(
    ("stored", "trained"),
    [
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float32),
        (torch.float16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float64, torch.float64),
    ],
)
def test_frozen_weights_cost_one_copy_of_the_base(tmp_path, stored, trained):
    state = {name: t.to(trained) for name, t in pretrained(tmp_path / "base", stored).items()}
    with Snapshots(tmp_path / "store", base=tmp_path / "base", keep=None) as snapshots:
        for step in range(18):
            snapshots.save(step, state)
    base_bytes, store_bytes = folder_bytes(tmp_path / "base"), folder_bytes(tmp_path / "store")
    assert store_bytes < 1.02 * base_bytes + 120_000
    assert survey(tmp_path / "store").totals.written_bytes == store_bytes
    assert bits(Snapshots(tmp_path / "store").load()) == bits(state)


def test_tuned_weights_are_deltas_from_the_first_save_on(tmp_path):
    state = pretrained(tmp_path / "base")
    snapshots = Snapshots(tmp_path / "store", base=sorted((tmp_path / "base").iterdir()))
    for step in range(17):
        for tensor in state.values():
            tensor += 1e-5 * torch.randn_like(tensor)
        snapshots.save(step, state)
        assert file_of(tmp_path / "store", step).stat().st_size < 0.45 * 4_800_000
        assert bits(snapshots.load()) == bits(state)


def save_by_rename(path):
    save_file({"a": torch.ones(600, 500)}, path.with_suffix(".new"))
    os.replace(path.with_suffix(".new"), path)


def save_in_place(path):
    flip(path, -1)


LOSSES = {
    "renamed over": save_by_rename,
    "rewritten": save_in_place,
    "truncated": lambda path: os.truncate(path, 100),
    "deleted": os.unlink,
    "folder deleted": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_what_becomes_of_a_base_costs_no_snapshot(tmp_path, loss):
    base, store = tmp_path / "base", tmp_path / "store"
    state, saved = pretrained(base), {}

    def tune_and_save(snapshots, step):
        state["wrapper.0.base_layer"] += 1e-5
        snapshots.save(step, state)
        saved[step] = bits(state)

    with Snapshots(store, base=base, keep=None) as snapshots:
        tune_and_save(snapshots, 0)
        LOSSES[loss](base / "2.safetensors")
        tune_and_save(snapshots, 1)
    with Snapshots(store, base=base, keep=None) as restarted:
        assert restarted.restore(state) == 1
        tune_and_save(restarted, 2)
    assert len(list(store.glob("*.base"))) == 2
    assert file_of(store, 2).stat().st_size < 600_000  # the frozen weights are not written again

    elsewhere = shutil.move(store, tmp_path / "elsewhere")
    shutil.rmtree(base, ignore_errors=True)
    assert {step: bits(Snapshots(elsewhere).load(step)) for step in saved} == saved
    assert verify(elsewhere, Bases(elsewhere, None)).whole


@pytest.mark.parametrize("loss", [*LOSSES, "rewritten during the copy"])
def test_a_base_that_is_lost_before_the_first_save_is_done_without(tmp_path, loss):
    state, write = pretrained(tmp_path / "base"), NewParityFile.write
    snapshots = Snapshots(tmp_path / "store", base=tmp_path / "base")
    path, losses = tmp_path / "base/1.safetensors", [LOSSES.get(loss, save_in_place)]
    if loss in LOSSES:
        losses.pop()(path)

    def lose_and_write(file, data):
        if losses:
            losses.pop()(path)
        return write(file, data)

    losing = mock.patch.object(NewParityFile, "write", lose_and_write)
    with losing, pytest.warns(SnugfitWarning, match="does without it"):
        snapshots.save(0, state)
    snapshots.save(1, state)
    assert bits(Snapshots(tmp_path / "store").load(0)) == bits(state)


def test_a_copy_is_made_once_and_goes_with_the_last_snapshot_that_needs_it(tmp_path):
    base, store = tmp_path / "base", tmp_path / "store"
    state = pretrained(base)
    with Snapshots(store, base=base, keep=1) as snapshots:
        snapshots.save(0, {"adapter": torch.ones(8, 500)})
        assert not list(store.glob("*.base"))
        snapshots.save(1, state)
        copies = {path: path.stat().st_mtime_ns for path in store.glob("*.base")}
        for step, value in enumerate(({}, state), start=2):
            snapshots.save(step, value)
        assert {path: path.stat().st_mtime_ns for path in store.glob("*.base")} == copies != {}
    Snapshots(store, keep=1).save(4, {})
    assert not list(store.glob("*.base"))


def test_the_original_stands_in_for_a_copy_beyond_repair(tmp_path):
    base, store, moved = tmp_path / "base", tmp_path / "store", tmp_path / "moved"
    state = pretrained(base)
    Snapshots(store, base=base).save(0, state)
    ruin(min(store.glob("*.base")), 999)
    assert verify(store, Bases(store, None)).other_damage
    assert bits(Snapshots(store).load()) == bits(state)

    base.rename(moved)
    with pytest.raises(SnapshotError, match="Put it back"):
        Snapshots(store).load()
    Snapshots(store, base=moved).save(1, state)
    assert verify(store, Bases(store, None)).whole


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: b"PK" + data, lambda data: data[:40]],
)
def test_what_is_no_base(tmp_path, damage):
    pretrained(tmp_path / "base")
    path = tmp_path / "base/1.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    for base, cause in ((path, "not a whole"), (tmp_path, "holds no"), ("gone", "No such file")):
        with pytest.raises(SnapshotError, match=cause):
            Snapshots(tmp_path / "store", base=base)
