"""Retention, chains, the lock, and readers beside a writer."""

import errno
import os
import shutil
import signal
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit import SnapshotError, Snapshots
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.exporting import export
from snugfit.snapshots.records import MAX_DELTAS, chain
from snugfit.snapshots.survey import survey
from snugfit.snapshots.verifying import verify
from support.states import bits, drifting, file_of, folder_bytes

pytestmark = pytest.mark.filterwarnings("error::snugfit.SnugfitWarning")


def longest_chain(folder):
    manifest, _ = files.read_manifest(folder, files.list_entries(folder)[-1])
    return max(len(list(chain(chunk))) for chunk in manifest.chunks())


@settings(max_examples=12)
@given(
    st.integers(1, 4),
    st.lists(
        st.tuples(st.integers(0, 12), st.integers(0, 9), st.integers(0, 7)),
        min_size=20,
        max_size=40,
    ),
)
def test_any_history_keeps_what_it_should(keep, saves):
    """Steps repeat and go back, tensors rest or change their shape, and the writer restarts."""
    expected, pinned, ages = {}, set(), [0, 0, 0]
    with tempfile.TemporaryDirectory() as name:
        snapshots = Snapshots(folder := Path(name), keep=keep)
        for step, luck, changed in saves:
            ages = [age + (changed >> index & 1) for index, age in enumerate(ages)]
            state = [drifting(age, 500 + index)["weights"] for index, age in enumerate(ages)]
            if luck == 1:
                state[0] = state[0][1:].double()
            if luck == 2:
                snapshots = Snapshots(folder, keep=keep)
            snapshots.save(step, state, pin=luck == 0)
            pinned |= {step} if luck == 0 else set()
            expected = {s: value for s, value in expected.items() if s != step} | {
                step: bits(state)
            }
            expected = {
                s: v for s, v in expected.items() if s in pinned or s in [*expected][-keep:]
            }

            assert snapshots.steps() == sorted(expected)
            assert {s: bits(snapshots.load(s)) for s in expected} == expected
            assert bits(snapshots.load()) == expected[step]
            assert longest_chain(folder) <= 1 + MAX_DELTAS
        assert verify(folder, Bases(folder, None)).whole


def test_a_long_run_stays_small(tmp_path):
    snapshots = Snapshots(tmp_path, keep=1)
    for step in range(40):
        snapshots.save(step, {"weights": drifting(step, 100_000)["weights"]})
        assert longest_chain(tmp_path) == 1 + (step % 16).bit_count()
        assert len(list(tmp_path.iterdir())) <= 7
        assert folder_bytes(tmp_path) < 4 * 400_000
    totals = survey(tmp_path).totals
    assert totals.saves == 40
    assert totals.written_bytes < 0.6 * totals.raw_bytes


def test_one_small_survivor_does_not_keep_a_large_file_for_ever(tmp_path):
    snapshots, settled = Snapshots(tmp_path, keep=1), []
    for step in range(80):
        settled.append(torch.randn(10))
        snapshots.save(step, {"settled": settled, "noise": torch.randn(50_000)})
    assert folder_bytes(tmp_path) < 34 * 200_000
    assert bits(snapshots.load()["settled"]) == bits(settled)


def test_a_parent_may_outlive_the_files_that_it_needed(tmp_path):
    snapshots = Snapshots(tmp_path)
    for step in range(16):
        snapshots.save(step, state := [torch.full((99,), 7 if step == 8 else step)])
        assert bits(snapshots.load()) == bits(state)


def test_a_signal_handler_cannot_save_on_top_of_a_save(tmp_path):
    snapshots, write = Snapshots(tmp_path, keep=1), os.write

    def interrupted_write(fd, data):
        for use in (lambda: snapshots.save(1, drifting(2)), snapshots.close):
            with pytest.raises(SnapshotError, match="A save is under way"):
                use()
        return write(fd, data)

    with mock.patch.object(os, "write", interrupted_write):
        snapshots.save(1, drifting(1))
    assert bits(snapshots.load()) == bits(drifting(1))


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(torch, "empty", MemoryError()), (os, "open", OSError(errno.EMFILE, "Too many open files"))],
)
def test_a_shortage_is_not_taken_for_damage(tmp_path, owner, name, error):
    for step in range(2):
        Snapshots(tmp_path).save(step, drifting(step))
    with mock.patch.object(owner, name, side_effect=error), pytest.raises(SnapshotError) as raised:
        Snapshots(tmp_path).load()
    assert "damaged" not in str(raised.value)


def test_one_writer_at_a_time(tmp_path):
    first, second = Snapshots(tmp_path), Snapshots(tmp_path)
    first.save(1, [1])
    with pytest.raises(SnapshotError, match="Another writer"):
        second.save(2, [2])
    assert second.load() == [1]
    first.close()
    second.save(2, [2])
    assert first.steps() == [1, 2]


def test_a_forked_worker_does_not_keep_the_lock(tmp_path):
    first = Snapshots(tmp_path)
    first.save(1, [1])
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, b"!")
        signal.pause()
    try:
        os.read(reader, 1)
        with pytest.raises(SnapshotError, match="Another writer"):
            Snapshots(tmp_path).save(2, [2])
        first.close()
        Snapshots(tmp_path).save(2, [2])
    finally:
        os.kill(child, signal.SIGKILL)


def test_readers_beside_a_writer(tmp_path):
    states = [drifting(step) for step in range(120)]
    writer = Snapshots(tmp_path, keep=1)
    writer.save(0, states[0])
    thread = threading.Thread(target=lambda: [writer.save(*pair) for pair in enumerate(states)])
    thread.start()
    seen = set()
    while thread.is_alive():
        loaded = Snapshots(tmp_path).load()
        assert bits(loaded) == bits(states[loaded["step"]])
        assert verify(tmp_path, Bases(tmp_path, None)).whole
        assert not any(listed.problem for listed in survey(tmp_path).snapshots)
        seen.add(loaded["step"])
    assert len(seen) > 2


def test_nothing_saved_yet(tmp_path):
    (tmp_path / "notes.txt.partial").touch()
    for folder in (tmp_path, tmp_path / "new"):
        snapshots = Snapshots(folder)
        assert (snapshots.restore({}), snapshots.steps()) == (None, [])
        with pytest.raises(SnapshotError, match="has no snapshots"):
            snapshots.load()
        snapshots.save(3, {})
        with pytest.raises(SnapshotError, match=r"no snapshot of step 4\. It has the steps 3"):
            snapshots.restore({}, 4)
    assert (tmp_path / "notes.txt.partial").exists()


def test_an_unreadable_store_is_never_an_empty_one(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with Snapshots(tmp_path / "gutted", keep=1) as snapshots:
        for step in range(2):
            snapshots.save(step, drifting(step))
    file_of(tmp_path / "gutted", 1).unlink()
    for name in ("file", "link", "link/inner", "gutted"):
        with pytest.raises(SnapshotError, match=name):
            Snapshots(tmp_path / name).restore(drifting(0))


def test_a_folder_that_was_removed_is_made_again(tmp_path):
    with Snapshots(tmp_path / "store") as snapshots:
        snapshots.save(0, [torch.zeros(999)])
        shutil.rmtree(tmp_path / "store")
        snapshots.save(1, [torch.zeros(999)])
        assert bits(snapshots.load()) == bits([torch.zeros(999)])


def test_a_file_system_that_cannot_sync_folders(tmp_path):
    def sync_files(fd):
        if os.path.isdir(fd):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch("os.fsync", sync_files), Snapshots(tmp_path, keep=1) as snapshots:
        for step in range(3):
            snapshots.save(step, [step])
        assert snapshots.steps() == [2]


def test_a_store_can_move(tmp_path):
    with Snapshots(tmp_path / "here") as snapshots:
        for step in range(4):
            snapshots.save(step, drifting(step))
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert bits(Snapshots(tmp_path / "there").load()) == bits(drifting(3))


@pytest.mark.parametrize(("key", "cause"), [("sparse", "is sparse"), ("epoch", "only plain")])
def test_what_safetensors_cannot_hold_is_not_exported(tmp_path, key, cause):
    Snapshots(tmp_path).save(0, {"sparse": torch.eye(3).to_sparse(), "epoch": 1})
    with pytest.raises(SnapshotError, match=cause):
        export(tmp_path, Bases(tmp_path, None), None, key, tmp_path / "out.safetensors")
    assert not list(tmp_path.glob("out.*"))
