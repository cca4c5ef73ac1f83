"""Hugging Face's Trainer with `attach`, against the same Trainer without it."""

import shutil

import pytest

from snugfit.integrations.frameworks.pointers import STORE_NAME, read_pointer
from support.fork_server import forks_with, killed
from support.processes import ROOT

AMPLE = {"room_mib": 1000}
PACKED = AMPLE | {"snapshots": True}
LARGE_FILES = "model.safetensors", "optimizer.pt"


@pytest.fixture(scope="module")
def call(tiny):
    with forks_with("support.trainer_runs") as call:
        yield call


def files_of(out):
    paths = out.glob("checkpoint-*/*")
    return sorted(str(path.relative_to(out)) for path in paths if path.name != STORE_NAME)


def pointers_in(out):
    return [name for name in files_of(out) if read_pointer(out / name)]


def stores_in(out):
    return sorted(path.parent.name for path in out.rglob(STORE_NAME))


@pytest.fixture(scope="module")
def plain_gpt2(call, tiny, tmp_path_factory):
    """An unbroken run without snugfit, and all of its checkpoints."""
    out = tmp_path_factory.mktemp("plain")
    return call("train", tiny / "gpt2", out, save_total_limit=None), out


def assert_same(ours, plain):
    assert (ours.weights, ours.losses, ours.random) == (plain.weights, plain.losses, plain.random)


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_tight_budget_holds_across_a_kill_and_changes_no_bit(call, tiny, tmp_path, snapshots):
    job = {"batch": 64, "max_steps": 3, "eval_steps": 3, "save_steps": 1}
    job |= {"gradient_accumulation_steps": 1}
    plain = call("train", tiny / "bert", tmp_path / "plain", **job)
    job |= {
        "source": tiny / "bert",
        "out": tmp_path / "ours",
        "room_mib": 95,
        "snapshots": snapshots,
    }
    killed(call, "train", die_in_save=2, **job)
    ours = call("train", resume=True, **job)

    assert_same(ours, plain)
    assert "checkpoint-2 was never finished" in ours.warnings[0]
    assert ours.peak_bytes <= ours.stats.budget_bytes < plain.peak_bytes
    assert ours.stats.steps == 2 + 1
    assert ours.stats.plans
    assert files_of(tmp_path / "ours") == files_of(tmp_path / "plain")
    assert stores_in(tmp_path / "ours") == ["checkpoint-2"] * snapshots


@pytest.mark.parametrize(("lora", "limit"), [(False, 1), (True, 2)], ids=["whole", "lora"])
def test_the_best_model_outlives_rotation_and_a_kill(call, tiny, tmp_path, lora, limit):
    source, out = tiny / "bert", tmp_path / "ours"
    job = {"lora": lora, "save_total_limit": limit, "load_best_model_at_end": True}
    plain = call("train", source, tmp_path / "plain", **job)
    killed(call, "train", source, out, die_in_save=3, **job, **PACKED)
    ours = call("train", source, out, resume=True, **job, **PACKED)

    assert_same(ours, plain)
    assert min(plain.losses) == plain.losses[0]
    assert files_of(out) == files_of(tmp_path / "plain")
    assert pointers_in(out) == ["checkpoint-1/optimizer.pt"]
    best = out / "checkpoint-1"
    assert call("load", source, best, lora=lora) == plain.weights


@pytest.mark.parametrize(
    "options", [AMPLE, PACKED, PACKED | {"has_links": False}], ids=["default", "packed", "no links"]
)
def test_a_copy_of_a_checkpoint_is_complete(call, tiny, tmp_path, plain_gpt2, options):
    source, out, backups = tiny / "gpt2", tmp_path / "ours", tmp_path / "backups"
    plain, plain_out = plain_gpt2
    assert_same(call("train", source, out, backups=backups, save_total_limit=3, **options), plain)
    is_packed = "snapshots" in options
    assert files_of(backups) == files_of(plain_out)
    assert len(pointers_in(backups)) == 2 * 3 * is_packed
    assert stores_in(out) == ["checkpoint-2", "checkpoint-3"] * is_packed  # the last is plain
    if is_packed:
        [last] = (out / "checkpoint-3" / STORE_NAME).glob("*/*.snapshot")
        shared = [path for path in last.parent.iterdir() if path.stat().st_nlink > 1]
        assert bool(shared) == options.get("has_links", True)
    shutil.rmtree(out)

    resumed = call("train", source, tmp_path / "on", resume=str(backups / "checkpoint-2"), **AMPLE)
    assert_same(resumed, plain)
    copy = call("unpack", backups / "checkpoint-3") if is_packed else backups / "checkpoint-3"
    assert call("load", source, copy) == call("load", source, plain_out / "checkpoint-3")
    assert stores_in(copy) == []


def test_a_copy_over_another_runs_copy_is_complete(call, tiny, tmp_path, plain_gpt2):
    source, backup = tiny / "gpt2", tmp_path / "backup"
    for seed, name in ((1, "checkpoint-3"), (0, "checkpoint-2")):
        call("train", source, out := tmp_path / str(seed), seed=seed, save_total_limit=3, **PACKED)
        shutil.copytree(out / name, backup, dirs_exist_ok=True)
        shutil.rmtree(out)
    assert call("load", source, call("unpack", backup)) == call(
        "load", source, plain_gpt2[1] / name
    )
    assert stores_in(backup) == []


@pytest.mark.parametrize("options", [AMPLE, PACKED], ids=["default", "packed"])
def test_two_runs_at_once_in_one_folder(call, tiny, tmp_path, options):
    """They write the same names, so each checkpoint is that of the run which saved it last."""
    source, job = tiny / "bert", {"save_total_limit": None, "eval_strategy": "no"}
    for seed in (1, 2):
        call("train", source, tmp_path / str(seed), seed=seed, **job)
    runs = call("train_at_once", source, out := tmp_path / "both", (1, 2), **job, **options)
    assert [run.warnings for run in runs] == [[], []]
    for name in (f"checkpoint-{step}" for step in range(1, 5)):
        either = {call("load", source, tmp_path / seed / name) for seed in "12"}
        assert call("load", source, call("unpack", out / name)) in either


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_kill_while_a_step_is_saved_again_leaves_it_loadable(call, tiny, tmp_path, snapshots):
    source = tiny / "bert"
    call("train", source, tmp_path, max_steps=2, snapshots=snapshots, **AMPLE)
    killed(call, "save_again_and_die", source, tmp_path, snapshots)
    resumed = call("train", source, tmp_path, resume=str(tmp_path / "checkpoint-1"), **AMPLE)
    assert len(resumed.losses) == 4


@pytest.mark.parametrize("options", [AMPLE, PACKED], ids=["default", "packed"])
def test_weights_that_saving_renames_come_back(call, tiny, tmp_path, options):
    source, job = tiny / "vit", {"save_total_limit": None}
    plain = call("train", source, tmp_path / "plain", **job)
    killed(call, "train", source, tmp_path / "ours", die_in_save=3, **job, **options)
    assert_same(call("train", source, tmp_path / "ours", resume=True, **job, **options), plain)

    job |= {"load_best_model_at_end": True}
    best = call("train", source, tmp_path / "best", **job, **options)
    step = 1 + best.losses.index(min(best.losses))
    assert step < 4
    assert best.weights == call("load", source, tmp_path / f"plain/checkpoint-{step}")


def test_checkpoints_pass_between_plain_and_attached_runs(call, tiny, tmp_path, plain_gpt2):
    source, out, (plain, plain_out) = tiny / "gpt2", tmp_path / "ours", plain_gpt2
    killed(call, "train", source, out, die_in_save=2)
    killed(call, "train", source, out, resume=True, die_in_save=4, **PACKED)
    checkpoint = out / "checkpoint-3"
    assert all(read_pointer(out / "checkpoint-2" / name) for name in LARGE_FILES)

    with pytest.raises(pytest.fail.Exception, match=r"Call snugfit.unpack\(\)"):
        call("load", source, checkpoint)
    time = checkpoint.stat().st_mtime_ns
    assert call("unpack", str(checkpoint)) == str(checkpoint)
    assert checkpoint.stat().st_mtime_ns == time
    assert call("load", source, checkpoint) == call("load", source, plain_out / "checkpoint-3")
    assert_same(call("train", source, out, resume=str(checkpoint)), plain)


def test_a_run_with_pointers_of_version_1_resumes_and_frees_their_store(call, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/pointers-1", tmp_path / "run")
    (run / "last.ckpt").unlink()
    weights, momentum = call("go_on_from_pointers_of_version_1", run)
    moved = 1 + (1 + momentum) + (1 + momentum + momentum**2)
    assert weights == pytest.approx([start - moved for start in range(6)])
    assert [path.name for path in run.iterdir()] == ["checkpoint-3"]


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


def test_updates_inside_backward(call, tiny, tmp_path):
    def train(name, out, **options):
        return call("train_with", name, tiny / "gpt2", tmp_path / out, **options)

    expected = train("torch.optim.AdamW", "plain", max_grad_norm=0)
    assert train("snugfit.optim.AdamW", "ours", max_grad_norm=0, **AMPLE) == expected
    with pytest.raises(pytest.fail.Exception, match="max_grad_norm=0"):
        train("snugfit.optim.AdamW", "clipped")

    options = {"max_grad_norm": 0, "is_compact": True} | AMPLE
    expected = train("snugfit.optim.Adafactor", "compact", **options)
    resume = str(tmp_path / "compact/checkpoint-3")
    assert train("snugfit.optim.Adafactor", "resumed", resume=resume, **options) == expected
