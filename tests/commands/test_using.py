"""From files to a model, and on to `eval`, `predict`, `generate` and `export`."""

import csv
import io
import json
import shutil

import pytest
from PIL import Image

from snugfit.units import MIB
from support.processes import in_child
from support.tiny_models import write_chats, write_table


def test_a_text_classifier(snugfit, tiny, tmp_path):
    data, out = write_table(tmp_path / "a.csv", 120), tmp_path / "run"
    with data.open("a") as file:
        file.write("no label,\n")
    options = "--epochs", 8, "--batch-size", 12, "--lr", 0.003, "--json"
    trained = snugfit("train", "--model", tiny / "bert", "--data", data, "--out", out, *options)
    assert (trained.fields["task"], trained.fields["eval_accuracy"]) == ("text", 1)
    assert "line 122" in (out / "skipped.txt").read_text()
    page = (out / "report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<bdi>Test accuracy, on 12</bdi></dt><dd><bdi>100.0%" in page
    assert trained.fields["test_accuracy_interval"] == pytest.approx([0.7575, 1], abs=1e-4)

    again = snugfit("eval", "--model", out, "--data", data, "--json").fields
    assert again["trained_examples"] == trained.fields["train_examples"]
    assert again["validation_examples"] == trained.fields["eval_examples"]
    assert (again["eval_examples"], again["test_examples"]) == (120, 12)
    assert again["test_loss"] == pytest.approx(trained.fields["test_loss"], rel=1e-4)

    new = write_table(tmp_path / "new.csv", 9, seed=1)
    scored = snugfit("eval", "--model", out, "--data", new, "--json").fields
    assert {"label": "=tool", "predicted": "=tool", "count": 3} in scored["confusion"]

    printed = snugfit("predict", "--model", out, new, "--text", "saw axe awl\x1b[2J", "--top", 2)
    typed, *rows = csv.DictReader(io.StringIO(printed.stdout))
    assert typed["input"] == r"saw axe awl\x1b[2J"
    assert [row["label"] for row in rows] == ["fruit", "'=tool", "<b>"] * 3

    def in_transformers():
        from transformers import pipeline

        return pipeline("text-classification", str(out / "model"))(rows[1]["input"])[0]

    score = pytest.approx(float(rows[1]["probability"]), abs=1e-4)
    assert in_child(in_transformers) == {"label": "=tool", "score": score}

    assert "pass --text" in snugfit("predict", "--model", out, "saw axe").stderr
    said = snugfit("eval", "--model", out, "--data", data)
    assert said.stderr.count("line 122") == 1
    assert f"trained on  {again['trained_examples']} of 120 texts" in said.stdout
    (out / "model/snugfit-seen.npz").unlink()
    unknown = snugfit("eval", "--model", out, "--data", data, "--json").fields
    assert (unknown["trained_examples"], unknown["unknown_examples"]) == (None, 120)
    assert "test_accuracy" not in unknown

    written = "predict", "--model", out, new, "--out", tmp_path / "labels.csv"
    assert [snugfit(*written).returncode for _ in range(2)] == [0, 2]  # it replaces nothing
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 10
    assert "snugfit predict" in snugfit("generate", "--model", out, "--prompt", "a").stderr


def test_a_language_model(snugfit, tiny, tmp_path):
    data, out, merged = write_chats(tmp_path / "a.jsonl"), tmp_path / "run", tmp_path / "merged"
    options = "--epochs", 4, "--lr", 0.01, "--json"
    fields = snugfit(
        "train", "--model", tiny / "llama", "--data", data, "--out", out, *options
    ).fields
    assert fields["eval_loss"] < fields["initial_eval_loss"] / 4
    assert snugfit("export", "--model", out, "--out", merged, "--json").fields["merged"]
    assert snugfit("export", "--model", out, "--out", merged).returncode == 2
    for model in (out, merged):
        assert snugfit("generate", "--model", model, "--prompt", " pear plum").stdout == "fig axe\n"

    def in_peft_and_transformers():
        import peft
        import torch
        import transformers

        ids = torch.arange(20)[None]
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "model")(ids).logits
        alone = transformers.AutoModelForCausalLM.from_pretrained(merged)(ids).logits
        return torch.allclose(adapted, alone, atol=1e-3)

    assert in_child(in_peft_and_transformers)
    assert not (merged / "adapter_config.json").exists()
    more = "train", "--model", out / "model", "--data", data, "--out", tmp_path / "more", "--json"
    assert snugfit(*more, "--max-steps", 1).fields["initial_eval_loss"] == fields["eval_loss"]


def test_every_command_refuses_a_quantized_model(snugfit, tiny, tmp_path):
    model, data = shutil.copytree(tiny / "llama", tmp_path / "a"), write_chats(tmp_path / "a.jsonl")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}
    (model / "config.json").write_text(json.dumps(config))
    for command, *options in (
        ("train", "--data", data, "--out", tmp_path / "run"),
        ("plan", "--data", data),
        ("eval", "--data", data),
        ("predict", "--text", "a"),
        ("generate", "--prompt", "a"),
        ("export", "--out", tmp_path / "out"),
    ):
        result = snugfit(command, "--model", model, *options)
        assert (result.returncode, "quantized with bitsandbytes" in result.stderr) == (3, True)


def test_huge_thin_and_broken_images_within_the_budget(snugfit, tiny_model, colours, tmp_path):
    def train(data, *options):
        job = "--model", tiny_model, "--data", data, "--out", tmp_path / "run", "--restart"
        return snugfit("train", *job, "--epochs", 2, "--image-size", 160, *options, "--json")

    budget_bytes = train(colours, "--max-steps", 2).fields["peak_bytes"] + 170 * MIB
    data = shutil.copytree(colours, tmp_path / "data")
    in_child(
        lambda: Image.new("RGB", (8160, 6120), "red").save(data / "red/a.PNG", compress_level=1)
    )
    Image.new("RGB", (3, 9000), "blue").save(data / "blue/thin.png")
    (data / "green/broken.jpg").write_bytes(b"not an image")
    result = train(data, "--memory", budget_bytes)
    assert (result.fields["overrun_bytes"], result.fields["skipped_examples"]) == (0, 1)
    assert "broken.jpg" in (tmp_path / "run/skipped.txt").read_text()
