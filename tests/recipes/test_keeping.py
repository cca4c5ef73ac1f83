"""What a run leaves in its folder, however it ends."""

import csv
import json
import shutil

import pytest
import torch

from snugfit.errors import DataError, OptionError, SnugfitError
from snugfit.recipes import best
from snugfit.recipes.cards import read_card
from snugfit.recipes.job import Observer, Stopped
from support.jobs import Stopper, assert_same_weights, run, score, weights
from support.tiny_models import CHATML, tokenizer, write_chats, write_table


def curves(out):
    with (out / "metrics.csv").open() as file:
        return [(row["step"], row["loss"], row["eval_loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize("most_held_bytes", [0, 2**30], ids=["written", "held"])
def test_the_best_model_is_kept_and_not_the_last(tiny, tmp_path, most_held_bytes):
    """The validation labels are wrong, so training makes things worse."""
    best._MAX_HELD_BYTES = most_held_bytes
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
    kept = score(tmp_path / "run", data / "val.csv").overall
    assert kept.loss == pytest.approx(result.validation.loss, rel=1e-5)
    assert kept.loss < float(curves(tmp_path / "run")[-1][2])
    assert result.test_split == score(tmp_path / "run", data, 10)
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
    assert (result.validation, result.train_loss) == (expected.validation, expected.train_loss)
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
    assert (again.validation, again.written_bytes["model"]) == (first.validation, 0)
    assert [path.name for path in tmp_path.glob("model*")] == ["model"]


def test_no_earlier_model_or_curve_is_deleted(tiny, tmp_path):
    job = tiny / "bert", write_table(tmp_path / "a.csv"), tmp_path / "run"
    for steps in (1, 2, 3, 4):
        run(*job, max_steps=steps, eval_steps=steps, restart=True)
    for steps, ending in enumerate((".previous-1", ".previous-2", ".previous", ""), start=1):
        assert read_card(tmp_path / f"run/model{ending}").step == steps
        assert (tmp_path / f"run/metrics.csv{ending}").read_text().count("\n") == 1 + steps


def test_a_run_that_diverges_leaves_its_best_model(tiny, tmp_path):
    """A head is small, so it is held in memory until the end."""

    class Spoiler(Observer):
        def stepped(self, progress):
            if progress.step == 3:
                torch.nn.modules.module.register_module_forward_hook(
                    lambda module, _, output: (
                        output / 0 if type(module) is torch.nn.Linear else None
                    )
                )

    job, settings = (tiny / "bert", write_table(tmp_path / "a.csv")), {"trained_blocks": 0}
    with pytest.raises(SnugfitError, match=r"nan at step 4.*The model of step 2 is in"):
        run(*job, tmp_path, Spoiler(), max_steps=9, eval_steps=2, **settings)
    assert read_card(tmp_path / "model").step == 2
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path).values())


@pytest.mark.parametrize("name", ["model", "model.previous", "model.previous-1"])
def test_a_run_does_not_replace_its_own_model(tiny, tmp_path, name):
    model = shutil.copytree(tiny / "distilbert", tmp_path / "run" / name)
    (adapter := tmp_path / "adapter").mkdir()
    config = {"base_model_name_or_path": str(model)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for source in (model, adapter):
        with pytest.raises(OptionError, match="which it starts from"):
            run(source, write_table(tmp_path / "a.csv"), tmp_path / "run")


def test_a_run_does_not_write_among_its_data(tiny, tmp_path):
    write_table(tmp_path / "train.csv")
    with pytest.raises(OptionError, match="inside the data"):
        run(tiny / "distilbert", tmp_path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_bad_test_example_is_found_before_training(tiny, tmp_path):
    model = shutil.copytree(tiny / "llama", tmp_path / "model")
    refusal = "{{ raise_exception('No Q') if messages[0].content == 'Q' }}"
    tokenizer(refusal + CHATML).save_pretrained(model)
    (data := tmp_path / "data").mkdir()
    for name in ("train", "val"):
        write_chats(data / f"{name}.jsonl")
    (data / "test.jsonl").write_text(json.dumps({"instruction": "Q", "output": "A"}))
    with pytest.raises(DataError, match=r"test\.jsonl"):
        run(model, data, tmp_path / "run", max_steps=1)
    assert not (tmp_path / "run/model").exists()


def test_batch_norm_on_one_value_is_explained(tiny, colours, tmp_path):
    with pytest.raises(OptionError, match="--batch-size"):
        run(tiny / "resnet", colours, tmp_path, batch_size=1, image_pixels=4)
