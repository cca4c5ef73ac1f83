import json

import pytest

from snugfit.units import MIB
from support.processes import run_script


def test_the_saved_model_works_in_plain_transformers(snugfit, tiny_model, colours, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/earlier").touch()
    options = ("--epochs", 8, "--batch-size", 9, "--lr", 0.01, "--image-size", 32, "--json")
    result = snugfit("train", "--model", tiny_model, "--data", colours, "--out", tmp_path, *options)
    assert result.returncode == 0, result.stderr
    assert (result.fields["steps"], result.fields["train_examples"]) == (48, 48)
    assert result.fields["eval_accuracy"] == result.fields["test_accuracy"] == 1
    assert "step 48/48  loss" in result.stderr
    assert (tmp_path / "model.previous/earlier").exists()

    used = run_script(f"""
        from transformers import pipeline
        classify = pipeline("image-classification", {str(tmp_path / "model")!r})
        best, *_ = classify({str(colours / "green/1.png")!r})
        print(best["label"], classify.image_processor.size["height"])
    """)
    assert used.stdout == "green 32\n", used.stderr


def test_a_budget_changes_nothing_but_memory(snugfit, tiny_model, colours, tmp_path):
    def train(name, memory):
        options = (
            "--max-steps",
            3,
            "--batch-size",
            54,
            "--image-size",
            288,
            "--memory",
            memory,
            "--json",
        )
        result = snugfit(
            "train", "--model", tiny_model, "--data", colours, "--out", tmp_path / name, *options
        )
        assert result.returncode == 0, result.stderr
        return result.fields, (tmp_path / name / "model/model.safetensors").read_bytes()

    ample, expected = train("ample", "auto")
    budget_bytes = ample["peak_bytes"] - 150 * MIB
    tight, weights = train("tight", budget_bytes)
    assert ample["swap_written_bytes"] == 0 < tight["swap_written_bytes"]
    assert tight["peak_bytes"] <= budget_bytes
    assert (weights, tight["train_loss"]) == (expected, ample["train_loss"])
    assert json.loads((tmp_path / "tight/model/config.json").read_text())["id2label"]["2"] == "red"


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        (("--memory", "900"), 2, "ambiguous"),
        (("--memory", "50MiB"), 4, "needs at least"),
        (("--memory", "50MiB"), 4, "run `snugfit plan`"),
        (("--data", "no\x1b[31mwhere"), 3, "no\\x1b[31mwhere does not exist"),
        (("--model", "./nowhere"), 3, "does not exist"),
        (("--out", "/proc/out"), 5, "cannot be written"),
        (("--device", "cpu", "--gpu-memory", "1GiB"), 2, "does not apply with --device cpu"),
        (("--lora-rank", "4"), 2, "--lora-rank does not apply to image classification"),
        (("--train-blocks", "9"), 2, "the model has 2 blocks"),
    ],
)
def test_mistakes_get_one_clear_line(
    snugfit, tiny_model, colours, tmp_path, options, status, cause
):
    result = snugfit(
        "train", "--model", tiny_model, "--data", colours, "--out", tmp_path, *options, "--json"
    )
    assert result.returncode == status
    [line] = result.stderr.splitlines()
    assert cause in line
    assert result.fields["error"]
