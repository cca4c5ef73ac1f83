"""The swap file leaves no trace, and a bad drive loses nothing."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import snugfit
from snugfit.system.drive import choose_swap_directory
from snugfit.system.mounts import mount_of
from snugfit.units import MIB
from support.budgets import cached_bytes, crowd_out, pattern, runtime_with_room, swap_file, tight
from support.processes import ROOT, in_child, run_script


@pytest.fixture(scope="session")
def faulty_drive(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "faulty_drive.so"
    source = ROOT / "tests/support/faulty_drive.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)

    def run(body):
        preamble = f"""
        import ctypes, os, pytest, torch, snugfit
        from support.budgets import *
        fault, injected = (ctypes.c_int.in_dll(ctypes.CDLL({str(library)!r}), name)
                           for name in ("fault", "faults_injected"))
        """
        result = run_script(
            preamble + body + "\n        assert injected.value", LD_PRELOAD=str(library)
        )
        assert result.returncode == 0, result.stderr

    return run


def test_swap_leaves_nothing_in_the_page_cache(drive_path):
    with tight(swap_dir=drive_path) as runtime:
        tensors = [pattern(seed=seed) for seed in range(30)]
        for tensor in tensors:
            tensor.add_(1)
        assert cached_bytes(drive_path) == 0
        with runtime.step():
            assert all(tensor.numpy().min() >= 1 for tensor in tensors)  # through the mappings
        assert cached_bytes(drive_path) <= 4 * MIB


def test_the_default_folder_is_found_from_a_deleted_one(tmp_path, monkeypatch):
    expected = choose_swap_directory(None)
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert choose_swap_directory(None) == expected


# What lies under an overlay: before it is mounted, after, and whether it can hold swap.
LAYERS = {
    "memory": ("mount -t tmpfs tmpfs under", "true", False),
    "memory that is out of sight": ("mount -t tmpfs tmpfs under", "umount -l under", False),
    "a drive": ("true", "true", True),
}


@pytest.mark.parametrize("layers", LAYERS)
def test_an_overlay_is_judged_by_what_lies_under_it(layers, drive_path):
    """A board's read-only root is one over memory."""
    before, after, is_usable = LAYERS[layers]
    options = "lowerdir=lower,upperdir=$PWD/under/upper,workdir=$PWD/under/work"
    script = f"""
        mkdir lower under merged && {before} && mkdir under/upper under/work &&
        mount -t overlay overlay merged -o {options} && {after} && echo mounted &&
        {sys.executable} -m snugfit drive --swap-dir merged
    """
    command = ["unshare", "-rm", "sh", "-c", script]
    result = subprocess.run(command, cwd=drive_path, capture_output=True, text=True)
    if "mounted" not in result.stdout:
        pytest.skip(f"no overlay can be mounted here: {result.stderr}")
    assert result.returncode == (0 if is_usable else 5)
    assert is_usable or "lives in memory" in result.stderr


def test_no_file_is_left_after_kill_9(drive_path):
    def swap_and_die():
        with tight(swap_dir=drive_path) as runtime:
            crowd_out(runtime)
            assert os.stat(swap_file(drive_path)).st_mode & 0o077 == 0
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(pytest.fail.Exception, match="status -9"):
        in_child(swap_and_die)
    assert list(drive_path.iterdir()) == []


def test_the_swap_file_does_not_grow_from_step_to_step(drive_path):
    with tight(swap_dir=drive_path) as runtime:
        sizes = []
        for _ in range(8):
            with runtime.step():
                len([pattern(3) for _ in range(60)])
            sizes.append(os.stat(swap_file(drive_path)).st_blocks * 512)
    assert sizes[-1] <= 180 * MIB < runtime.stats().swap_written_bytes / 3


@pytest.mark.parametrize(
    "fault", [1, 4, 5, 6], ids=["short", "no-direct-io", "no-tmpfile", "old-kernel"]
)
def test_awkward_drives_work(faulty_drive, drive_path, fault):
    faulty_drive(f"""
        fault.value = {fault}
        with tight(swap_dir={str(drive_path)!r}) as runtime:
            tensors = [pattern(seed=seed) for seed in range(16)]
            assert all(torch.equal(t, pattern(seed=seed)) for seed, t in enumerate(tensors))
            assert os.listdir({str(drive_path)!r}) == []
            assert cached_bytes(Path({str(drive_path)!r})) <= 8 * MIB
    """)


@pytest.mark.parametrize(("fault", "cause"), [(2, "No space left"), (3, "Input/output error")])
def test_a_failing_drive_loses_nothing(faulty_drive, fault, cause):
    faulty_drive(f"""
        with tight() as runtime:
            tensors = [pattern(4, seed) for seed in range(40)]
            sums = [tensor.sum().item() for tensor in tensors]
            fault.value = {fault}
            with pytest.raises(snugfit.StorageError, match={cause!r}), runtime.step():
                len([tensor.clone() for tensor in tensors])
            assert [tensor.sum().item() for tensor in tensors] == sums
            fault.value = 0
            with runtime.step():
                assert all(torch.equal(t, pattern(4, seed)) for seed, t in enumerate(tensors))
    """)


def test_a_real_limit_on_the_file():
    tensors = []
    with runtime_with_room(96):
        resource.setrlimit(resource.RLIMIT_FSIZE, (21 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(snugfit.StorageError, match="File too large"):
            tensors.extend(pattern(seed=seed) for seed in range(100))
    assert len(tensors) > 5
    assert all(torch.equal(tensor, pattern(seed=seed)) for seed, tensor in enumerate(tensors))


def test_unusable_folders_are_refused(drive_path):
    (drive_path / "file").touch()
    causes = {drive_path / "file": "not a folder", Path("/proc/snugfit"): "cannot be written"}
    if mount_of(Path("/dev/shm")).file_system == "tmpfs":
        (drive_path / "link").symlink_to("/dev/shm")
        causes[drive_path / "link"] = "frees nothing"
    for folder, cause in causes.items():
        with pytest.raises(snugfit.StorageError, match=cause), snugfit.Runtime(swap_dir=folder):
            pass


def test_a_read_only_folder_is_refused(drive_path):
    drive_path.chmod(0o500)
    runtime = snugfit.Runtime(swap_dir=drive_path)
    if os.geteuid() == 0:
        os.seteuid(65534)
    with pytest.raises(snugfit.StorageError, match="Permission denied"), runtime:
        pass
