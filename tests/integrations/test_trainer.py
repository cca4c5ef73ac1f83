"""Hugging Face's Trainer with `attach`, against the same Trainer without it."""

import shutil

import pytest

import snugfit
from snugfit.integrations.frameworks.pointers import STORE_NAME, read_pointer
from support.fork_server import forks_with, killed

AMPLE = {"room_mib": 1000}
LARGE_FILES = "model.safetensors", "optimizer.pt"


@pytest.fixture(scope="module")
def call(tiny):
    with forks_with("support.trainer_runs") as call:
        yield call


def files_of(out):
    return sorted(str(path.relative_to(out)) for path in out.glob("checkpoint-*/*"))


def snapshots_of(out):
    return snugfit.Snapshots(out / STORE_NAME).steps()


def assert_same(ours, plain):
    assert (ours.weights, ours.losses, ours.random) == (plain.weights, plain.losses, plain.random)


def test_a_tight_budget_holds_across_a_kill_and_changes_no_bit(call, tiny, tmp_path):
    job = {"batch": 64, "max_steps": 3, "eval_steps": 3, "save_steps": 1}
    job |= {"gradient_accumulation_steps": 1}
    plain = call("train", tiny / "bert", tmp_path / "plain", **job)
    job |= {"source": tiny / "bert", "out": tmp_path / "ours", "room_mib": 110}
    killed(call, "train", die_in_save=2, **job)
    ours = call("train", resume=True, **job)

    assert_same(ours, plain)
    assert "checkpoint-2 was never finished" in ours.warnings[0]
    assert ours.peak_bytes <= ours.stats.budget_bytes < plain.peak_bytes
    assert ours.stats.steps == 2 + 1
    assert ours.stats.plans
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "plain")
    assert len(snapshots_of(tmp_path / "ours")) == 2


@pytest.mark.parametrize(("lora", "limit"), [(False, 1), (True, 2)], ids=["whole", "lora"])
def test_the_best_model_outlives_rotation_and_a_kill(call, tiny, tmp_path, lora, limit):
    source, out = tiny / "bert", tmp_path / "ours"
    job = {"lora": lora, "save_total_limit": limit, "load_best_model_at_end": True}
    plain = call("train", source, tmp_path / "plain", **job)
    killed(call, "train", source, out, die_in_save=3, **job, **AMPLE)
    ours = call("train", source, out, resume=True, **job, **AMPLE)

    assert_same(ours, plain)
    assert min(plain.losses) == plain.losses[0]
    assert files_of(out) == files_of(tmp_path / "plain")
    assert len(snapshots_of(out)) == limit
    best = out / "checkpoint-1"
    assert read_pointer(best / "optimizer.pt")
    assert call("load", source, best, lora=lora) == plain.weights


def test_checkpoints_pass_between_plain_and_attached_runs(call, tiny, tmp_path):
    source, out = tiny / "gpt2", tmp_path / "ours"
    plain = call("train", source, tmp_path / "plain")
    killed(call, "train", source, out, die_in_save=2)
    killed(call, "train", source, out, resume=True, die_in_save=4, **AMPLE)
    checkpoint = out / "checkpoint-3"
    assert all(read_pointer(out / "checkpoint-2" / name) for name in LARGE_FILES)

    with pytest.raises(pytest.fail.Exception, match=r"Call snugfit.unpack\(\)"):
        call("load", source, checkpoint)
    time = checkpoint.stat().st_mtime_ns
    assert call("unpack", str(checkpoint)) == str(checkpoint)
    assert checkpoint.stat().st_mtime_ns == time
    shutil.rmtree(out / STORE_NAME)
    assert call("load", source, checkpoint) == call("load", source, tmp_path / "plain/checkpoint-3")
    assert_same(call("train", source, out, resume=str(checkpoint)), plain)


@pytest.mark.parametrize(
    ("oddity", "pointers"),
    [("own save", ["optimizer.pt"]), ("own weights", ["optimizer.pt"]), ("pickled state", [])],
)
def test_what_a_snapshot_cannot_take_stays_plain(call, tiny, tmp_path, oddity, pointers):
    call("train_unusually", tiny / "bert", tmp_path, oddity)
    folder = tmp_path / "checkpoint-1"
    assert [name for name in LARGE_FILES if read_pointer(folder / name)] == pointers


def test_an_entered_runtime_is_used_and_no_step_is_left_open(call, tiny, tmp_path):
    call("use_an_entered_runtime", tiny / "bert", tmp_path)


def test_bad_arguments_and_unknown_versions_are_refused(call, tiny, tmp_path):
    call("refuse", tiny / "bert", tmp_path)


def test_the_example(call, tiny, tmp_path):
    arguments = "--model", tiny / "bert", "--out", tmp_path, "--memory", "4GiB"
    assert "steps    12\n" in call("example", "hugging_face_trainer.py", *arguments)
    assert call("load", tiny / "bert", tmp_path / "model")
