"""Any one damaged block of a store is repaired. Unreadable sectors are simulated."""

import contextlib
import errno
import fcntl
import os
import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from snugfit import SnapshotError, Snapshots, SnugfitWarning
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.parity import Layout, NewParityFile
from snugfit.snapshots.records import DamagedError
from snugfit.snapshots.stored import StoredFile
from snugfit.snapshots.verifying import mend, verify
from snugfit.units import KIB, MIB
from support.states import bits, drifting, file_of, flip

BLOCK = 4096
KINDS = "flipped", "zeroed", "noise", "unreadable"


@contextlib.contextmanager
def unreadable(path, start, stop, cached_bytes=BLOCK):
    """As on Linux, a read stops short at the damage, and the cache fails in units of its own."""
    preadv, inode = os.preadv, path.stat().st_ino

    def failing(fd, buffers, offset):
        unit = BLOCK if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT else cached_bytes
        first, last = start // unit * unit, -(-stop // unit) * unit
        if os.fstat(fd).st_ino != inode or offset >= last:
            return preadv(fd, buffers, offset)
        if offset >= first:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(fd, [memoryview(buffers[0])[: first - offset]], offset)

    with mock.patch.object(os, "preadv", failing):
        yield


@contextlib.contextmanager
def damaged(path, kind, start, size_bytes=BLOCK):
    """Gives whether anything differs. Zeros may have been zeros already."""
    whole = path.read_bytes()
    old = whole[start : start + size_bytes]
    if kind == "unreadable":
        with unreadable(path, start, start + len(old)):
            yield True
        return
    new = {
        "flipped": old[:-1] + bytes([old[-1] ^ 1]),
        "zeroed": bytes(len(old)),
        "noise": random.Random(start).randbytes(len(old)),
    }[kind]
    path.write_bytes(whole[:start] + new + whole[start + len(old) :])
    yield new != old
    path.write_bytes(whole)


def write(path, content, piece_bytes=MIB):
    with NewParityFile(path) as file:
        for start in range(0, len(content), piece_bytes):
            file.write(content[start : start + piece_bytes])
        file.commit()
    return path


def read(path):
    with StoredFile(path) as file:
        file.check()
        return file.read_bytes(0, file.content_bytes), bool(file.repaired)


sizes = st.one_of(
    st.integers(0, 3 * BLOCK),
    st.builds(
        lambda n, more: n * BLOCK + more, st.sampled_from([1, 128, 257]), st.integers(-40, 1)
    ),
)


@settings(max_examples=150)
@given(sizes, st.sampled_from([999, BLOCK, 2 * MIB]), st.sampled_from(KINDS), st.floats(0, 0.9999))
@example(5 * MIB, MIB + 1, "unreadable", 0.9999)
def test_any_4_kib_of_any_file_can_be_lost(size_bytes, piece_bytes, kind, place):
    content = random.Random(size_bytes).randbytes(size_bytes)
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "file"), content, piece_bytes)
        assert read(path) == (content, False)
        layout, end = Layout(size_bytes), path.stat().st_size
        borders = size_bytes, layout.stripe_bytes, end
        for start in (int(place * end), *(max(at - 1 - int(place * BLOCK), 0) for at in borders)):
            start -= start % BLOCK if kind == "unreadable" else 0
            with damaged(path, kind, start) as differs:
                assert read(path) == (content, differs)


def test_a_large_file_outlasts_a_long_run_and_blocks_far_apart(tmp_path):
    path = write(tmp_path / "file", content := random.Random(0).randbytes(8 * MIB))
    with damaged(path, "zeroed", MIB, 128 * KIB):
        assert read(path) == (content, True)
    with damaged(path, "noise", BLOCK), damaged(path, "unreadable", 5 * MIB):
        assert read(path) == (content, True)
    with damaged(path, "zeroed", MIB, 132 * KIB), pytest.raises(DamagedError, match="more than"):
        read(path)


def test_a_bad_sector_does_not_take_the_rest_of_its_page_with_it(tmp_path):
    path = write(tmp_path / "file", content := random.Random(0).randbytes(40_000))
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    for start in range(0, path.stat().st_size, BLOCK):
        with unreadable(path, start, start + 512, cached_bytes=16 * KIB):
            assert read(path) == (content, True)


@given(st.integers(0, 2**37) | st.integers(0, 4 * MIB))
@example(140 * KIB)
def test_parity_adds_3_percent_or_the_one_block_that_a_small_file_needs(size_bytes):
    file_bytes = Layout(size_bytes).file_bytes
    assert file_bytes <= (1.03 * size_bytes if size_bytes >= 142 * KIB else size_bytes + 4320)
    assert Layout.of_file(file_bytes) == Layout(size_bytes)


@pytest.mark.parametrize("kind", ["flipped", "zeroed", "unreadable"])
def test_every_block_of_a_store_in_turn(tmp_path, kind):
    """Snapshots, a pinned one, references, a file of under a block, and the copy of a base."""
    store, states = tmp_path / "store", [drifting(step, 1200) for step in (0, 1, 2, 2)]
    save_file({"frozen": states[0]["frozen"]}, base := tmp_path / "model.safetensors")
    with Snapshots(store, keep=1, base=base) as snapshots:
        for step, state in enumerate(states):
            snapshots.save(step, state, pin=step == 1)
    base.unlink()
    paths = [path for path in store.iterdir() if path.name != "lock"]
    assert {path.suffix for path in paths} == {".base", ".pinned", ".reference", ".snapshot"}

    warnings.simplefilter("ignore", SnugfitWarning)
    for path in paths:
        whole = path.read_bytes()
        for start in range(0, len(whole), BLOCK):
            with damaged(path, kind, start):
                for step in (1, 3):
                    Snapshots(store).restore(state := drifting(9, 1200), step)
                    assert bits(state) == bits(states[step])
                verdict = verify(store, Bases(store, None))
                assert (verdict.whole, list(verdict.repairable)) == (False, [path.name])
                assert not any((*verdict.problems.values(), *verdict.other_damage))
                assert mend(store) == [path.name]
                assert path.read_bytes() == whole


def test_a_reader_warns_and_the_next_save_mends(tmp_path):
    snapshots = Snapshots(tmp_path)
    snapshots.save(0, drifting(0))
    whole = (path := file_of(tmp_path, 0)).read_bytes()
    flip(path, 100)
    with pytest.warns(SnugfitWarning, match=f"{path.name} was repaired.*verify --mend"):
        assert bits(Snapshots(tmp_path).load()) == bits(drifting(0))
    with pytest.raises(SnapshotError, match="Another writer"):
        mend(tmp_path)
    with pytest.warns(SnugfitWarning, match="has been mended"):
        snapshots.save(1, drifting(1))
    assert path.read_bytes() == whole
    assert bits(snapshots.load()) == bits(drifting(1))


def test_a_save_is_never_coded_against_a_damaged_block_of_a_base(tmp_path):
    save_file({"w": (weight := torch.randn(5000))}, base := tmp_path / "model.safetensors")
    with Snapshots(tmp_path / "store", base=base) as snapshots:
        snapshots.save(0, {"first": weight})
        base.unlink()
        [copy] = (tmp_path / "store").glob("*.base")
        with damaged(copy, "unreadable", BLOCK), pytest.warns(SnugfitWarning, match="mended"):
            snapshots.save(1, state := {"second": weight + 1e-6})
        assert bits(snapshots.load()) == bits(state)
