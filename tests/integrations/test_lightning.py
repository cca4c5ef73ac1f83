"""Lightning with `attach`, against the same Trainer without it."""

import pytest

import snugfit
from snugfit.integrations.frameworks.pointers import STORE_NAME, read_pointer
from support.fork_server import forks_with, killed

AMPLE = {"room_mib": 1000}
PACKED = AMPLE | {"snapshots": True}


@pytest.fixture(scope="module")
def call():
    with forks_with("support.lightning_runs") as call:
        yield call


def files_of(out):
    return sorted(path.name for path in out.glob("*.ckpt"))


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_tight_budget_holds_across_a_kill_and_changes_no_bit(call, tmp_path, snapshots):
    job, out = {"rows": 30_000, "max_epochs": 2, "limit_train_batches": 2}, tmp_path / "ours"
    job |= {"num_sanity_val_steps": 0}
    plain = call("fit", tmp_path / "plain", **job)
    killed(call, "fit", out, room_mib=72, die_in_epoch=1, snapshots=snapshots, **job)
    assert bool(read_pointer(out / "last.ckpt")) == (out / STORE_NAME).exists() == snapshots
    ours = call("fit", out, room_mib=72, resume="last", snapshots=snapshots, **job)

    assert (ours.weights, ours.best) == (plain.weights, plain.best)
    assert ours.peak_bytes <= ours.stats.budget_bytes < plain.peak_bytes
    assert ours.stats.steps == ours.batches < plain.batches
    assert ours.stats.plans


def test_rotation_frees_snapshots_and_the_best_and_the_last_end_plain(call, tmp_path):
    job = {"last": "link", "top": 3, "max_epochs": 3}
    plain = call("fit", tmp_path / "plain", **job)
    ours = call("fit", out := tmp_path / "ours", **job, **PACKED)

    assert (ours.weights, ours.best) == (plain.weights, plain.best)
    assert ours.best != ours.weights
    assert files_of(out) == files_of(tmp_path / "plain")
    [packed] = [name for name in files_of(out) if read_pointer(out / name)]
    assert packed == "epoch=0-step=2.ckpt"
    assert snugfit.Snapshots(out / STORE_NAME).steps() == [read_pointer(out / packed).number]
    assert (out / "last.ckpt").is_symlink()

    with pytest.raises(pytest.fail.Exception, match="unpack_must_be_called"):
        call("load", out / packed)
    assert call("unpack_and_load", out) == call("unpack_and_load", tmp_path / "plain")


@pytest.mark.parametrize("snapshots", [False, True])
def test_runs_that_share_a_folder_lose_nothing(call, tmp_path, snapshots):
    """Two at once, and then a third."""
    saved = call("sweep", tmp_path, "ab", snapshots) | call("sweep", tmp_path, "c", snapshots)
    pointers = [read_pointer(path) for path in tmp_path.glob("*.ckpt")]
    numbers = sorted(pointer.number for pointer in pointers if pointer)
    assert len(numbers) == 3 * 4 * snapshots
    assert snugfit.Snapshots(tmp_path / STORE_NAME).steps() == numbers
    kept = {name: weights for name, weights in saved.items() if name[-6] in "45678"}
    assert call("unpack_and_load", tmp_path) == kept | {"last.ckpt": saved["c-step=8.ckpt"]}


def test_a_plain_checkpoint_resumes_as_it_does_without_snugfit(call, tmp_path):
    """The random state is Lightning's own too, which is not that of the first run."""
    results = []
    for name, attached in (("plain", {}), ("ours", AMPLE)):
        job = {"out": tmp_path / name, "seeded": False, "resume": "last", "max_epochs": 3}
        killed(call, "fit", die_in_epoch=1, **job)
        killed(call, "fit", die_in_epoch=2, snapshots=True, **job, **attached)
        result = call("fit", **job, **attached)
        results.append((result.weights, result.best, files_of(tmp_path / name)))
    assert results[0] == results[1]


def test_a_checkpoint_keeps_all_that_it_holds(call, tmp_path):
    call("keep_all_that_a_checkpoint_holds", tmp_path)


def test_a_skipped_batch_or_an_error_leaves_no_step_open(call, tmp_path):
    call("leave_no_step_open", tmp_path)


def test_other_plugins_are_refused_and_remote_folders_stay_plain(call, tmp_path):
    call("use_other_plugins_and_places", tmp_path)


def test_the_package_pytorch_lightning_works_too(call, tmp_path):
    steps, checkpoint = call("use_the_older_package", tmp_path)
    assert steps == 1 + 4 + 1
    assert read_pointer(checkpoint)


def test_the_example(call, tmp_path):
    arguments = "--out", tmp_path, "--memory", "4GiB", "--width", 8
    assert "steps    56\n" in call("example", "lightning_trainer.py", *arguments)


def test_updates_inside_backward(call):
    assert call("fit_with_adamw", True) == call("fit_with_adamw", False)
    with pytest.raises(pytest.fail.Exception, match="cannot be accumulated"):
        call("fit_with_adamw", True, accumulate_grad_batches=2)
