"""Pointers of each version, which Trainer and Lightning wrote. The fixtures may never change.

Each is one step of SGD, with momentum and a rate of 1, on the sum of `weight = arange(6)`.
"""

import errno
import os
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch

import snugfit
from snugfit.integrations.frameworks.packing import free_unwanted, load_part, packed
from snugfit.integrations.frameworks.pointers import LIGHTNING, STORE_NAME, write_pointer
from support.processes import ROOT, in_child


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/pointers-1", tmp_path / "run")


@pytest.mark.parametrize("version", [1, 2])
def test_every_version_unpacks(tmp_path, version):
    run = shutil.copytree(ROOT / f"tests/fixtures/pointers-{version}", tmp_path / "run")

    def check():
        folder = snugfit.unpack(run / "checkpoint-1")
        lightning = torch.load(snugfit.unpack(run / "last.ckpt"))
        assert lightning["global_step"] == 1
        with safetensors.safe_open(folder / "model.safetensors", "pt") as file:
            assert file.metadata() == {"format": "pt"}
        for weights, optimizer in (
            (
                safetensors.torch.load_file(folder / "model.safetensors"),
                torch.load(folder / "optimizer.pt"),
            ),
            (lightning["state_dict"], lightning["optimizer_states"][0]),
        ):
            assert weights["weight"].tolist() == [-1, 0, 1, 2, 3, 4]
            assert optimizer["state"][0]["momentum_buffer"].tolist() == [1] * 6

    in_child(check)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"pointer 1", b"pointer 3", "Upgrade snugfit"),
        (b"lightning 2", b"lightning x", "damaged"),
        (b"lightning 2", b"lightning 1", "not in"),  # a snapshot that is another checkpoint's
        (b"lightning 2", b"lightning 3", "move them together"),
    ],
)
def test_a_pointer_that_cannot_be_followed_is_refused_and_left_alone(run, old, new, message):
    path = run / "last.ckpt"
    path.write_bytes(data := path.read_bytes().replace(old, new))
    with pytest.raises(snugfit.SnapshotError, match=message):
        snugfit.unpack(path)
    assert path.read_bytes() == data


@pytest.mark.parametrize("name", ["", "no/such/checkpoint"])
def test_a_missing_checkpoint_is_named(name):
    with pytest.raises(snugfit.SnapshotError, match=f"no checkpoint at '{name}'"):
        snugfit.unpack(name)


def test_only_what_no_pointer_can_want_is_freed(run):
    steps = snugfit.Snapshots(run / STORE_NAME).steps
    (run / "checkpoint-1").rename(run / "kept")
    last = run / "last.ckpt"
    last.write_bytes(last.read_bytes().replace(b"pointer 1", b"pointer 3"))
    with pytest.warns(snugfit.SnugfitWarning, match="cannot be freed"):
        free_unwanted(run)
    assert steps() == [1, 2]
    last.unlink()
    free_unwanted(run)
    assert steps() == [1]
    shutil.copytree(ROOT / "tests/fixtures/pointers-2/checkpoint-1", run / "with its own store")
    shutil.rmtree(run / "kept")
    free_unwanted(run)
    assert [path.name for path in run.iterdir()] == ["with its own store"]


def test_a_signal_handler_frees_no_snapshot_whose_pointer_is_on_its_way(tmp_path):
    def save(name, handler=lambda: None):
        with packed(tmp_path, {LIGHTNING: name}) as pointers:
            handler()
            write_pointer(tmp_path / name, pointers[LIGHTNING])
        return load_part(tmp_path / name, pointers[LIGHTNING])

    def check():
        assert save("first") == "first"
        with pytest.warns(snugfit.SnugfitWarning, match="cannot be freed yet"):
            assert save("second", lambda: free_unwanted(tmp_path)) == "second"

    in_child(check)


def test_a_checkpoint_of_links_into_a_cache_unpacks(tmp_path):
    """As the hub's cache holds a download."""
    source = shutil.copytree(ROOT / "tests/fixtures/pointers-2/checkpoint-1", tmp_path / "source")
    for number, path in enumerate([path for path in source.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob-{number}"))
    blobs = {path: path.read_bytes() for path in tmp_path.glob("blob-*")}

    def weights():
        return safetensors.torch.load_file(snugfit.unpack(source) / "model.safetensors")

    assert in_child(lambda: weights()["weight"].tolist()) == [-1, 0, 1, 2, 3, 4]
    assert {path: path.read_bytes() for path in blobs} == blobs


def test_a_full_drive_leaves_a_checkpoint_as_it_was(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/pointers-2/checkpoint-1", tmp_path / "folder")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    full = mock.patch.object(os, "write", side_effect=OSError(errno.ENOSPC, "No space left"))
    with full, pytest.raises(snugfit.StorageError, match="No space left"):
        snugfit.unpack(folder)
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before
