"""Damage that parity cannot repair is detected, never loaded, and never built on."""

import copy
import json
import struct
import tempfile
import time
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit import SnapshotError, Snapshots, SnugfitWarning
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.exporting import export
from snugfit.snapshots.parity import NewParityFile
from snugfit.snapshots.pruning import prune
from snugfit.snapshots.stored import StoredFile
from snugfit.snapshots.survey import survey
from snugfit.snapshots.verifying import verify
from support.fixtures import FORMAT_1
from support.states import bits, drifting, file_of, ruin


def fill(folder, steps, keep=3, items=3000):
    with Snapshots(folder, keep=keep) as snapshots:
        for step in range(steps):
            snapshots.save(step, drifting(step, items))


def is_whole(folder):
    return verify(folder, Bases(folder, None)).whole


def test_any_flipped_or_cut_byte_is_detected(tmp_path):
    fill(tmp_path, 2, keep=1, items=80)
    assert is_whole(tmp_path)
    # The first file is mostly the random state, which is one more chunk like any other.
    for path, stride in ((file_of(tmp_path, 1), 11), (file_of(tmp_path, 0), 97)):
        data = path.read_bytes()
        for at in (*range(0, len(data), stride), *range(len(data) - 60, len(data))):
            flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
            cuts = (data[:at], data[:at] + data[at + 1 :]) if at % 5 == 0 else ()
            for damaged in (flipped, *cuts):
                path.write_bytes(damaged)
                assert not is_whole(tmp_path), (path, at)
        path.write_bytes(data)


@pytest.mark.parametrize("offset", [0, 9000, -300, -20, -1])
def test_restore_falls_back_and_the_run_goes_on(tmp_path, offset):
    fill(tmp_path, 3)
    ruin(file_of(tmp_path, 2), offset)
    snapshots, state = Snapshots(tmp_path), drifting(9)
    with pytest.raises(SnapshotError, match="step 2 is damaged"):
        snapshots.restore(state, 2)
    assert bits(state) == bits(drifting(9))
    with pytest.warns(SnugfitWarning, match="step 2 is damaged.*Using step 1"):
        assert snapshots.restore(state) == 1
    assert bits(state) == bits(drifting(1))
    with pytest.warns(SnugfitWarning, match="does not depend on the damaged part"):
        snapshots.save(2, drifting(2))
    assert bits(snapshots.load(2)) == bits(drifting(2))


def test_damage_that_every_snapshot_shares(tmp_path):
    fill(tmp_path, 3)
    ruin(file_of(tmp_path, 0), 15_000)  # in the frozen tensor
    state = drifting(9)
    with pytest.raises(SnapshotError, match="Nothing can be loaded"):
        Snapshots(tmp_path).restore(state)
    assert bits(state) == bits(drifting(9))
    with pytest.raises(SnapshotError, match="nothing was removed"):
        prune(tmp_path, Bases(tmp_path, None), keep=1)
    with pytest.warns(SnugfitWarning, match="is damaged"):
        Snapshots(tmp_path).save(3, drifting(3))
    assert bits(Snapshots(tmp_path).load(3)) == bits(drifting(3))


def test_a_missing_or_foreign_reference(tmp_path):
    fill(tmp_path / "own", 2, keep=1)
    fill(tmp_path / "other", 1, items=3001)
    reference = file_of(tmp_path / "own", 0)
    reference.write_bytes(file_of(tmp_path / "other", 0).read_bytes())
    with pytest.raises(SnapshotError, match="fails its checksum"):
        Snapshots(tmp_path / "own").load()
    reference.unlink()
    with pytest.raises(SnapshotError, match="save 1 is missing"):
        Snapshots(tmp_path / "own").load()


def take_apart(path):
    with StoredFile(path) as file:
        data = file.read_bytes(0, file.content_bytes)
    start = len(data) - 32 - struct.unpack("<Q", data[-32:-24])[0]
    return data[:start], json.loads(zlib.decompress(data[start:-32]))


def put_together(chunks, text, version=1):
    """With a valid checksum, so that the reader has to look at it."""
    manifest = zlib.compress(text, 1)
    manifest += struct.pack("<QQ8s", len(manifest), version, b"snugsnap")
    return chunks + manifest + xxhash.xxh3_64_digest(manifest)


@pytest.mark.parametrize("has_parity", [False, True])
def test_a_newer_format_is_neither_skipped_nor_overwritten(tmp_path, has_parity):
    fill(tmp_path, 2)
    chunks, fields = take_apart(path := file_of(tmp_path, 1))
    path.write_bytes(data := put_together(chunks, json.dumps(fields).encode(), version=3))
    if has_parity:
        with NewParityFile(path) as file:
            file.write(data)
            file.commit()
    for use in (lambda s: s.restore(drifting(0)), lambda s: s.save(2, {})):
        with pytest.raises(SnapshotError, match=r"format version 3.*Upgrade"):
            use(Snapshots(tmp_path))


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def use_every_way(folder):
    """Anything but a `SnapshotError` fails the test."""
    bases = Bases(folder, None)
    for use in (
        lambda: Snapshots(folder).load(),
        lambda: Snapshots(folder).restore({"weights": torch.zeros(20_000), "layer": None}),
        lambda: verify(folder, bases),
        lambda: survey(folder),
        lambda: export(folder, bases, None, "", folder / "out.safetensors"),
        lambda: Snapshots(folder).save(9, {"weights": torch.zeros(20_000)}),
    ):
        started = time.process_time()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                use()
            except SnapshotError:
                assert time.process_time() < started + 10


junk = st.recursive(
    st.one_of(
        st.sampled_from([None, True, -1, 2**31, 2**62, 2**64, 1.5, "", "\0", "\ud800", {}]),
        st.integers(0, 20),
        st.sampled_from(["array", "object", "scalar", "sparse", "size", "dtype", "device", "set"]),
        st.sampled_from(["dict", "ordered", "deque", "range", "int", "torch", "numpy", "bytes"]),
        st.sampled_from(["float32", "bfloat16", "qint8", "O", "|O", "V4", "<U1", "load"]),
    ),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=5,
)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(0, 9999), st.booleans(), junk), min_size=1, max_size=2))
def test_fuzzed_manifests(edits):
    with tempfile.TemporaryDirectory() as name:
        for path in FORMAT_1.iterdir():
            Path(name, path.name).write_bytes(path.read_bytes())
        chunks, fields = take_apart(path := file_of(Path(name), 30))
        for place, delete, value in edits:
            found = list(places(fields))
            node, key = found[place * 7919 % len(found)]
            node[key] = copy.deepcopy(value)
            if delete and value is None:
                del node[key]
        path.write_bytes(put_together(chunks, json.dumps(fields).encode()))
        use_every_way(Path(name))


@pytest.mark.parametrize("bomb", ["nesting", "length", "digits", "shape"])
def test_manifests_beyond_the_limits(tmp_path, bomb):
    fill(tmp_path, 1)
    chunks, fields = take_apart(path := file_of(tmp_path, 0))
    fields["arrays"][0][4] = [2**62]
    text = {
        "nesting": lambda: b"[" * 10**6,
        "length": lambda: b" " * 10**8 + b"{}",
        "digits": lambda: b"9" * 10**6,
        "shape": lambda: json.dumps(fields).encode(),
    }
    path.write_bytes(put_together(chunks, text[bomb]()))
    with pytest.raises(SnapshotError, match="manifest is malformed"):
        Snapshots(tmp_path).load()
