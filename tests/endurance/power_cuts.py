"""Power cuts, imitated by copying the image of a mounted ext4 drive. It needs root.

The copy has what the file system had sent to the drive, and nothing that was still in its cache.
Training goes on from that copy, so each cut also meets what the earlier ones have left.
"""

import contextlib
import filecmp
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import time
import warnings

import torch

import snugfit
from snugfit.units import MIB
from support.processes import in_child

_DRIVE_BYTES = 256 * MIB


def run(count, seed, folder):
    if os.geteuid():
        raise SystemExit("The power cuts mount a loop image, which needs root.")
    chance, saved = random.Random(seed), multiprocessing.RawValue("q", 0)
    _format(image := folder / "drive.img")
    partial_files = 0
    for _ in range(count):
        _cut_while_saving(image, saved, chance)
        with _mounted(image) as drive:
            partial_files += any(drive.glob("snapshots/*.partial"))
            problem = in_child(_find_loss, drive, saved.value)
        assert not problem, problem
    saves = saved.value

    _format(image)
    saved.value = 0
    _cut_while_saving(image, saved, chance, fsync=lambda _: None)
    with _mounted(image) as drive:
        control = in_child(_find_loss, drive, saved.value)
    assert control, "a writer that never syncs lost nothing, so the imitation shows nothing"
    return {"cuts": count, "saves": saves, "with a partial file": partial_files, "no sync": control}


def _state(step):
    generator = torch.Generator().manual_seed(0)
    weights, drift = torch.randn(2, 3, 400_000, generator=generator)
    return {"weights": list(weights + step * 1e-4 * drift), "frozen": drift, "step": step}


def _save_forever(drive, saved, fsync):
    os.fsync = fsync
    torch.set_num_threads(1)
    snapshots = snugfit.Snapshots(drive / "snapshots", keep=2)
    for step in itertools.count(saved.value + 1):
        snapshots.save(step, _state(step))
        saved.value = step


def _cut_while_saving(image, saved, chance, fsync=os.fsync):
    """The image becomes what the drive held at a random moment, after at least one save."""
    copy, before = image.with_suffix(".copy"), saved.value
    with _mounted(image) as drive:
        context = multiprocessing.get_context("fork")
        writer = context.Process(target=_save_forever, args=(drive, saved, fsync))
        writer.start()
        try:
            while saved.value == before and writer.is_alive():
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.5))
            assert writer.is_alive(), "the writer failed by itself"
            os.kill(writer.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, writer.pid, os.WSTOPPED)
            # A copy during which the kernel wrote is of no single moment.
            while not (copy.exists() and filecmp.cmp(image, copy, shallow=False)):
                filecmp.clear_cache()
                subprocess.run(["cp", "--sparse=always", image, copy], check=True)
        finally:
            writer.kill()
            writer.join()
    copy.replace(image)


def _find_loss(drive, saved_step):
    warnings.simplefilter("error")
    snapshots = snugfit.Snapshots(drive / "snapshots")
    if saved_step not in snapshots.steps():
        return f"step {saved_step} was reported saved, and the drive has {snapshots.steps()}"
    try:
        for step in snapshots.steps():
            torch.testing.assert_close(snapshots.load(step), _state(step), rtol=0, atol=0)
    except (snugfit.SnapshotError, AssertionError) as error:
        return str(error)
    return None


def _format(image):
    image.write_bytes(b"")
    os.truncate(image, _DRIVE_BYTES)
    subprocess.run(["mkfs.ext4", "-q", "-E", "lazy_itable_init=0", image], check=True)


@contextlib.contextmanager
def _mounted(image):
    (drive := image.with_name("drive")).mkdir(exist_ok=True)
    subprocess.run(["mount", "-o", "loop", image, drive], check=True)
    try:
        yield drive
    finally:
        subprocess.run(["umount", drive], check=True)
