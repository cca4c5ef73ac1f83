"""What a run leaves in its folder, however it ends."""

import csv
import os
import signal

import pytest

from snugfit.data.tasks import Columns
from snugfit.recipes import best, using
from snugfit.recipes.host import Host
from snugfit.recipes.job import Observer, Source, Stopped
from support.jobs import assert_same_weights, run
from support.tiny_models import write_chats, write_table


class Stopper(Observer):
    def __init__(self, step):
        self.step = step

    def stepped(self, progress):
        if progress.step == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


def curves(out):
    with (out / "metrics.csv").open() as file:
        return [(row["step"], row["loss"], row["eval_loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("most_held_bytes", [0, 2**30], ids=["written", "held"])
def test_the_best_model_is_kept_and_not_the_last(tiny, tmp_path, most_held_bytes):
    """The held-out labels are wrong, so training makes things worse."""
    best._MOST_HELD_BYTES = most_held_bytes
    (data := tmp_path / "data").mkdir()
    text = write_table(data / "train.csv").read_text()
    (data / "val.csv").write_text(
        text.replace("fruit", "?").replace("=tool", "fruit").replace("?", "=tool")
    )
    write_table(data / "test.csv", 9, seed=1)
    job = tiny / "distilbert", data, tmp_path / "run"
    settings = {"epochs": 8, "batch_size": 10, "learning_rate": 0.003}
    with pytest.raises(Stopped):
        run(*job, Stopper(40), **settings)
    result = run(*job, **settings)

    assert result.best_step < result.resumed_step == 40
    model = using.load_trained(Source(str(tmp_path / "run")), Host())
    kept = using.score_on(model, data / "val.csv", Columns(), None, Host())
    assert kept.loss == pytest.approx(result.held_out.loss, rel=1e-5)
    assert kept.loss < float(curves(tmp_path / "run")[-1][2])
    assert result.test == using.score_on(model, data, Columns(), 10, Host())
    assert not list((tmp_path / "run").glob("model.*"))


@pytest.mark.parametrize("name", ["llama", "bert", "resnet"])
def test_signals_before_between_and_in_evaluations(tiny, colours, tmp_path, name):
    data, settings = {
        "llama": (write_chats(tmp_path / "a.jsonl"), {"accumulate": 2}),
        "bert": (write_table(tmp_path / "a.csv"), {"trained_blocks": 1}),
        "resnet": (colours, {"image_pixels": 32}),
    }[name]
    settings |= {"max_steps": 6, "eval_steps": 3}
    expected = run(tiny / name, data, tmp_path / "unbroken", **settings)
    for step in (2, 3, 6):
        with pytest.raises(Stopped) as stop:
            run(tiny / name, data, tmp_path / "broken", Stopper(step), **settings)
        assert stop.value.step == step
    result = run(tiny / name, data, tmp_path / "broken", **settings)
    assert (result.held_out, result.train_loss) == (expected.held_out, expected.train_loss)
    assert result.initial_eval_loss == expected.initial_eval_loss
    assert curves(tmp_path / "broken") == curves(tmp_path / "unbroken")
    assert_same_weights(tmp_path / "broken", tmp_path / "unbroken")


def test_a_time_limit_leaves_a_model_and_can_be_resumed(tiny, colours, tmp_path):
    job, settings = (tiny / "resnet", colours), {"max_steps": 5, "image_pixels": 32}
    short = run(*job, tmp_path / "a", max_seconds=1e-9, **settings)
    assert (short.steps, short.planned_steps, short.best_step) == (1, 5, 1)
    assert (tmp_path / "a/model/model.safetensors").exists()
    run(*job, tmp_path / "a", **settings)
    run(*job, tmp_path / "b", **settings)
    assert [row[:2] for row in curves(tmp_path / "a")] == [
        row[:2] for row in curves(tmp_path / "b")
    ]


def test_a_power_cut_between_the_renames_loses_no_model(tiny, tmp_path):
    job = tiny / "bert", write_table(tmp_path / "a.csv"), tmp_path
    first = run(*job)
    (tmp_path / "model").rename(tmp_path / "model.replaced")
    again = run(*job)
    assert (again.held_out, again.written_bytes["model"]) == (first.held_out, 0)
    assert [path.name for path in tmp_path.glob("model*")] == ["model"]
