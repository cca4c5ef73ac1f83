"""Pretrained files as the first reference."""

import pytest
import torch
from safetensors.torch import save_file

from snugfit import SnapshotError, Snapshots, SnugfitWarning
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.pruning import prune
from snugfit.snapshots.verifying import verify
from support.states import bits, file_of, flip, folder_bytes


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
def test_frozen_weights_are_never_written(tmp_path, stored, trained):
    state = {name: t.to(trained) for name, t in pretrained(tmp_path / "base", stored).items()}
    with Snapshots(tmp_path / "store", base=tmp_path / "base", keep=None) as snapshots:
        for step in range(18):
            snapshots.save(step, state)
    assert folder_bytes(tmp_path / "store") < 40_000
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


def test_a_base_that_changes_moves_or_vanishes(tmp_path):
    base, store, moved = tmp_path / "base", tmp_path / "store", tmp_path / "moved"
    state = pretrained(base)
    snapshots = Snapshots(store, base=base)
    snapshots.save(0, state)

    flip(base / "2.safetensors", -1)
    for use in (snapshots.load, lambda: snapshots.save(1, state), Snapshots(store).load):
        with pytest.raises(SnapshotError, match=r"2\.safetensors has changed"):
            use()
    flip(base / "2.safetensors", -1)
    snapshots.close()

    base.rename(moved)
    with pytest.raises(SnapshotError, match=r"1\.safetensors is missing"):
        Snapshots(store).restore(state)
    assert "is missing" in verify(store, Bases(store, None)).problems[0]
    assert bits(Snapshots(store, base=moved).load()) == bits(state)
    with pytest.warns(SnugfitWarning, match="does without it"):
        Snapshots(store).save(1, state)
    assert bits(Snapshots(store).load()) == bits(state)


def test_a_self_contained_store(tmp_path):
    base, store = tmp_path / "base", tmp_path / "store"
    state = pretrained(base)
    Snapshots(store, base=base).save(0, state)
    prune(store, Bases(store, None), self_contained=True)
    flip(min(store.glob("*.base")), 999)
    assert not verify(store, Bases(store, None)).whole
    prune(store, Bases(store, None), self_contained=True)
    for path in base.iterdir():
        path.unlink()
    base.rmdir()
    with Snapshots(store, keep=1, base=base) as snapshots:
        snapshots.save(1, state)
        assert bits(snapshots.load()) == bits(state)
        snapshots.save(2, {})
    assert not list(store.glob("*.base"))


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
