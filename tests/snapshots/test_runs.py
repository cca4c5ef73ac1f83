"""Several runs in one folder, and one run with many snapshots."""

import errno
import os
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from snugfit import SnapshotError, Snapshots
from snugfit.snapshots import files
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.survey import survey
from snugfit.snapshots.verifying import verify
from support.processes import in_child, start_child
from support.states import bits, drifting, file_of

pytestmark = pytest.mark.filterwarnings("error::snugfit.SnugfitWarning")


def state_of(run, step):
    return drifting(100 * run + step, 300) | {"run": run, "step": step}


def train(folder, run, steps, *, resume=False, **options):
    with Snapshots(folder, **options) as snapshots:
        if resume:
            snapshots.restore(state_of(run, 0))
        for step in steps:
            snapshots.save(step, state_of(run, step))


def held_in(folder):
    """Each run and step, in the folder or set aside in it."""
    found = []
    for store in (folder, *folder.glob("run-*")):
        assert verify(store, Bases(store, None)).whole
        for state in map(Snapshots(store).load, Snapshots(store).steps()):
            assert bits(state) == bits(state_of(state["run"], state["step"]))
            found.append((state["run"], state["step"]))
    return sorted(found)


def no_hard_links():
    return mock.patch.object(os, "link", side_effect=OSError(errno.EPERM, "Not permitted"))


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("first", [1, 4, 20])
def test_a_second_run_takes_nothing_from_the_first(tmp_path, first, links):
    """It is stopped after one save, and resumed. Both have a base, which is then deleted."""
    save_file({"frozen": drifting(0, 300)["frozen"]}, base := tmp_path / "model.safetensors")
    folder = tmp_path / "store"
    in_child(train, folder, 1, range(1, 7), base=base)
    with mock.patch.object(os, "link", os.link) if links else no_hard_links():
        in_child(train, folder, 2, [first], base=base)
        in_child(train, folder, 2, range(first + 1, first + 6), resume=True, base=base)
    base.unlink()
    assert held_in(folder) == [(1, 4), (1, 5), (1, 6), *((2, first + n) for n in (3, 4, 5))]
    [aside] = survey(folder).other_runs
    with pytest.raises(SnapshotError, match=f"Other runs' snapshots are in {aside[-28:]}"):
        Snapshots(folder).load(0)


def test_a_sweep_in_one_process_is_several_runs(tmp_path):
    for run in range(3):
        train(tmp_path, run, [1, 2], keep=None)
        assert Snapshots(tmp_path).load(1)["run"] == run  # looking at a result continues nothing
    assert held_in(tmp_path) == [(run, step) for run in range(3) for step in (1, 2)]


def test_runs_that_each_save_the_same_step_once(tmp_path):
    for value in (1, 2):
        with Snapshots(tmp_path) as snapshots:
            snapshots.save(100, [value], pin=True)
    assert [Snapshots(folder).load() for folder in (*tmp_path.glob("run-*"), tmp_path)] == [
        [1],
        [2],
    ]


def test_a_run_that_goes_on_in_its_own_folder_is_left_alone(tmp_path):
    def save(snapshots, *steps):
        for step in steps:
            snapshots.save(step, [torch.full((1000,), float(step))])

    with Snapshots(tmp_path) as first:
        save(first, 10, 20, 30)
    save(second := Snapshots(tmp_path), 1)
    with Snapshots(next(tmp_path.glob("run-*"))) as resumed:
        resumed.load()
        save(resumed, 11, 12)
    save(second, 2, 3)
    stores = [Snapshots(folder) for folder in tmp_path.glob("run-*")]
    found = {step: store.load(step)[0][0] for store in stores for step in store.steps()}
    assert found == {step: step for step in (10, 11, 12, 20, 30)}


def test_one_run_rotates_however_it_is_started_again(tmp_path):
    for step in range(4):
        train(tmp_path, 1, [step], keep=2)
    in_child(train, tmp_path, 1, [4, 5], resume=True, keep=2)
    with Snapshots(tmp_path, keep=2) as snapshots:
        snapshots.load(4)
        for step in (5, 6):
            snapshots.save(step, state_of(1, step))
    assert held_in(tmp_path) == [(1, 5), (1, 6)]


def test_runs_at_once_keep_every_save_that_returned(tmp_path):
    def save_in_turns(run):
        snapshots, step = Snapshots(tmp_path, keep=None), 0
        while step < 12:
            try:
                with snapshots:
                    snapshots.save(step, state_of(run, step))
                step += 1
            except SnapshotError as error:
                if "Another writer" not in str(error):
                    raise

    for wait in [start_child(save_in_turns, run) for run in range(3)]:
        wait()
    assert held_in(tmp_path) == [(run, step) for run in range(3) for step in range(12)]


@pytest.mark.parametrize("call", ["link", "rename", "unlink"])
def test_a_kill_while_a_run_is_set_aside_loses_nothing(tmp_path, call):
    def killed_at(folder, calls):
        real, left = getattr(os, call), iter(range(calls))
        setattr(os, call, lambda *args: os._exit(0) if next(left, None) is None else real(*args))
        train(folder, 2, [11, 12], keep=2)

    for calls in range(2):
        in_child(train, folder := tmp_path / str(calls), 1, [1, 2, 3], keep=2)
        with pytest.raises(pytest.fail.Exception, match="ended with status 0"):
            in_child(killed_at, folder, calls)
        in_child(train, folder, 3, [21, 22], keep=2)
        assert {(1, 2), (1, 3), (3, 21), (3, 22)} <= set(held_in(folder))


@pytest.mark.parametrize(("keep", "pin"), [(None, False), (2, True)])
def test_the_work_of_a_save_does_not_grow_with_the_snapshots(tmp_path, keep, pin):
    """Calls are counted, since times vary. Both cycles rotate out or replace some snapshots."""
    snapshots, calls = Snapshots(tmp_path, keep=keep), []

    def count(frame, event, argument):
        calls[-1] += 1

    for number in range(16 * 12):
        calls.append(0)
        sys.setprofile(count if number // 16 in (2, 11) else None)
        step = number - number % 2 * (keep is None)
        snapshots.save(step, [torch.full((99,), number)], pin=pin and number % 2 == 0)
        sys.setprofile(None)
    with mock.patch.object(os, "listdir", side_effect=AssertionError("the folder is listed")):
        snapshots.save(999, [])
    assert len(snapshots.steps()) > 16 * 6
    assert sum(calls[-16:]) < 1.05 * sum(calls[32:48])


def test_a_writer_notices_what_others_do_to_its_folder(tmp_path):
    first = Snapshots(tmp_path, keep=2)
    for step in range(3):
        first.save(step, state_of(1, step), pin=step == 1)
    file_of(tmp_path, 1).unlink()
    os.utime(tmp_path, ns=(0, 0))  # the clock of a file system may not have moved yet
    first.save(3, state_of(1, 3))
    first.close()
    for entry in files.list_entries(tmp_path):  # so the serials are used again
        (tmp_path / entry.name).unlink()
    in_child(train, tmp_path, 2, range(4), keep=None)
    for step in (7, 8):
        first.save(step, state_of(1, step))
    assert held_in(tmp_path) == [(1, 7), (1, 8), *((2, step) for step in range(4))]
