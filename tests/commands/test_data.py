"""`snugfit data`, and the commands on tables of several labels and of scores."""

import csv
import io
import json
import sys

import pytest

from support.tiny_models import write_chats, write_table

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from snugfit.cli import main; main()"


def test_it_shows_what_train_learns_and_needs_no_torch(snugfit, tiny, tmp_path):
    data = write_table(tmp_path / "a.csv")
    with data.open("a") as file:
        file.write("no label,\n\x1b[2J\u202e,fruit\n")
    shown = snugfit("data", data, "--json", program=(sys.executable, "-c", WITHOUT_TORCH)).fields
    options = "--data", data, "--out", tmp_path / "out", "--max-steps", 1, "--json"
    trained = snugfit("train", "--model", tiny / "bert", *options)
    for name in ("task", "classes", "train_examples", "skipped_examples", "notes"):
        assert shown[name] == trained.fields[name]
    offered = trained.fields["test_examples"] + trained.fields["test_left_out_examples"]
    assert shown["test_examples"] == offered
    rows = {text.strip(): label for text, label in csv.reader(data.open())}
    assert [rows[one["input"]] for one in shown["samples"]] == [
        s["target"] for s in shown["samples"]
    ]
    text = snugfit("data", data, "--samples", 100).stdout
    assert "\x1b" not in text
    assert "\n".join(text.splitlines()[:3]) in trained.stderr


def test_a_model_shows_the_learned_tokens(snugfit, tiny, tmp_path):
    command = "data", write_chats(tmp_path / "a.jsonl"), "--model", tiny / "llama"
    assert "<|start|>assistant\n          [[fig axe<|end|>]]" in snugfit(*command).stdout
    fields = snugfit(*command, "--max-length", 32, "--json").fields
    assert (fields["lengths"]["max"], fields["lengths"]["limit"]) == (32, 32)
    assert "--max-length" in fields["notes"][0]
    for sample in fields["samples"]:
        assert sample["target"] == "fig axe<|end|>"
        assert (sample["learned"][0], sample["learned"][-1], sample["tokens"][-1]) == (
            False,
            True,
            "<|end|>",
        )


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [((), 3, "--task"), (("--pixel-range", "9,1"), 2, "--pixel-range")],
)
def test_refusals(snugfit, tmp_path, options, status, cause):
    (path := tmp_path / "a.jsonl").write_text('{"question": "Q", "answer": "A", "label": "x"}')
    result = snugfit("data", path, *options)
    assert (result.returncode, cause in result.stderr) == (status, True)


@pytest.mark.parametrize(
    ("labels", "metric", "section", "header"),
    [
        (
            [["=a", "<img>"], ["<img>"], []],
            "f1",
            "Each label",
            "input,pair,labels,label,probability",
        ),
        ([-1.5, 2, 0.25], "rmse", "Predicted score", "input,pair,score"),
    ],
)
def test_the_commands_on_other_labels(snugfit, tiny, tmp_path, labels, metric, section, header):
    rows = ({"text": f"fig {n}", "text_pair": "axe", "label": labels[n % 3]} for n in range(40))
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--data", data, "--out", (out := tmp_path / "out"), "--max-steps", 2, "--json"
    trained = snugfit("train", "--model", tiny / "bert", *options).fields
    page = (out / "report.html").read_text()
    assert (section in page, "<img>" in page, f"Test {metric.upper()}" in page) == (
        True,
        False,
        True,
    )
    scored = snugfit("eval", "--model", out, "--data", data, "--json").fields
    assert scored[f"test_{metric}"] == pytest.approx(trained[f"test_{metric}"])
    lines = snugfit("predict", "--model", out, data, "--text", "fig", "--pair", "saw").stdout
    first, typed, *rest = csv.reader(io.StringIO(lines))
    assert (",".join(first), typed[:2], len(rest)) == (header, ["fig", "saw"], 40)
