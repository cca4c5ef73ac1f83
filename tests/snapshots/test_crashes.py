"""Power cuts, simulated at every call that changes the folder, and full drives."""

import errno
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from snugfit import SnapshotError, Snapshots, StorageError
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.pruning import prune
from snugfit.system import durable
from support.power_cuts import Drive
from support.states import bits, drifting

pytestmark = pytest.mark.filterwarnings("error")


def run_with_cuts(folder, saves):
    """Step 2 is pinned and then saved again. Returns the drive that watched."""
    drive = Drive(folder)
    with drive.watching():
        with Snapshots(folder, keep=2) as snapshots:
            for number in range(1, saves + 1):
                snapshots.save(2 if number == 5 else number, drifting(number, 300), pin=number == 2)
                drive.progress = number
                drive.cut()
        prune(folder, Bases(folder, None), keep=1, unpin=[2])
    return drive


def check_every_cut(drive):
    for image, finished in drive.images.items():
        with tempfile.TemporaryDirectory() as folder, Snapshots(folder, keep=2) as snapshots:
            for name, data in image:
                Path(folder, name).write_bytes(data)
            state = drifting(0, 300)
            snapshots.restore(state)
            assert state["step"] in (finished, finished + 1)
            for loaded in (state, *map(snapshots.load, snapshots.steps())):
                assert bits(loaded) == bits(drifting(loaded["step"], 300))

            snapshots.save(99, drifting(99, 300))
            assert bits(snapshots.load()) == bits(drifting(99, 300))
            assert not list(Path(folder).glob("*.partial"))


def test_a_power_cut_at_any_call_keeps_the_last_finished_save(tmp_path):
    drive = run_with_cuts(tmp_path, 19)
    assert drive.calls == {"open", "write", "fsync", "rename", "unlink"}
    assert len(drive.images) > 100
    check_every_cut(drive)


@pytest.mark.parametrize("caller", ["commit", "sync"])
def test_the_simulation_notices_a_missing_sync(tmp_path, caller):
    def commit_unsynced(self):
        os.rename(self._partial, self._path)
        durable.sync(self._path.parent)

    sabotage = {
        "commit": mock.patch.object(durable.NewFile, "commit", commit_unsynced),
        "sync": mock.patch.object(durable, "sync"),
    }
    with sabotage[caller]:
        drive = Drive(tmp_path)
        with drive.watching():
            Snapshots(tmp_path).save(1, drifting(1, 300))
        drive.progress = 1
        drive.cut()
    with pytest.raises((AssertionError, SnapshotError)):
        check_every_cut(drive)


@pytest.mark.parametrize("call", ["write", "fsync", "rename"])
def test_a_full_drive_at_any_call_loses_nothing(tmp_path, call):
    snapshots = Snapshots(tmp_path, keep=1)
    snapshots.save(1, drifting(1))
    before, real = {path: path.read_bytes() for path in tmp_path.iterdir()}, getattr(os, call)

    def failing_after(calls):
        def failing(*args):
            if not next(calls, False):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(*args)

        return mock.patch.object(os, call, failing)

    for allowed in range(3 if call == "write" else 1):
        with failing_after(iter([True] * allowed)), pytest.raises(StorageError, match="No space"):
            snapshots.save(2, drifting(2))
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    snapshots.save(2, drifting(2))
    assert bits(snapshots.load()) == bits(drifting(2))


def test_short_reads_and_writes(tmp_path):
    write, preadv = os.write, os.preadv
    short = {
        "write": lambda fd, data: write(fd, data[:1000]),
        "preadv": lambda fd, buffers, offset: preadv(fd, [buffers[0][:700]], offset),
    }
    with mock.patch.multiple(os, **short), Snapshots(tmp_path) as snapshots:
        for step in range(2):
            snapshots.save(step, drifting(step))
        assert bits(snapshots.load()) == bits(drifting(1))
