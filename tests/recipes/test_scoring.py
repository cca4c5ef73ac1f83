"""The test score comes from examples that had no part in the model."""

import csv
import json
import random
import shutil

import pytest
import torch
import transformers

from snugfit.data.opening import open_dataset
from snugfit.data.tasks import Hints
from snugfit.recipes import exporting, reporting
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from support.jobs import run, score
from support.tiny_models import WORDS, phrases

STEPS = {"max_steps": 4, "eval_steps": 1, "learning_rate": 0.01}


def distinct(count):
    return list(dict(phrases(3 * count)).items())[:count]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([("text", "label"), *rows])
        else:
            file.writelines(json.dumps({"prompt": p, "completion": c}) + "\n" for p, c in rows)
    return path


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("given", [(), ("test",), ("val",), ("val", "test")], ids=str)
@pytest.mark.parametrize(("name", "suffix"), [("bert", "csv"), ("llama", "jsonl")])
def test_the_test_labels_change_no_bit_of_the_model(tiny, tmp_path, name, suffix, given):
    """The second run is stopped by its time limit, and its labels change before it goes on."""
    rows, data = distinct(60), tmp_path / "data"
    splits = {"train": rows[:40], "val": rows[40:50], "test": rows[50:]}
    for split in ("train", *given):
        write_rows(data / f"{split}.{suffix}", splits[split])
    first = run(tiny / name, data, tmp_path / "first", **STEPS)
    run(tiny / name, data, tmp_path / "second", max_seconds=1e-9, **STEPS)

    tested = [example[0].strip() for example in open_dataset(data, None, Hints()).test]
    labels = dict.fromkeys(tested, "fruit") | {tested[0]: "! new"}
    for split in ("train", *given):
        changed = [(text, labels.get(text.strip(), label)) for text, label in splits[split]]
        write_rows(data / f"{split}.{suffix}", changed)
    second = run(tiny / name, data, tmp_path / "second", **STEPS)

    assert second.resumed_step == 1
    assert files(tmp_path / "second/model") == files(tmp_path / "first/model")
    assert second.test.examples == first.test.examples == len(tested)
    assert second.test.loss != first.test.loss


def test_moving_test_images_to_other_classes_changes_no_bit(tiny, colours, tmp_path):
    data, settings = shutil.copytree(colours, tmp_path / "data"), STEPS | {"image_pixels": 32}
    run(tiny / "resnet", data, tmp_path / "first", **settings)
    pictures = list(open_dataset(data, None, Hints()).test)
    (data / "amber").mkdir()
    for number, picture in enumerate(pictures):
        picture.path.rename(data / f"amber/{number}.png")
    result = run(tiny / "resnet", data, tmp_path / "second", **settings)
    assert files(tmp_path / "second/model") == files(tmp_path / "first/model")
    assert (result.test.examples, result.test.accuracy) == (6, 0)
    assert "no class for 'amber'" in " ".join(result.notes)
    assert "nan" not in reporting.describe(result)["test"]


def test_test_chats_give_the_model_no_template(tiny, tmp_path):
    write_rows(tmp_path / "data/train.jsonl", distinct(20))
    (tmp_path / "data/test.jsonl").write_text(json.dumps({"question": "Q", "answer": "A"}))
    assert run(tiny / "gpt2", tmp_path / "data", tmp_path / "run", max_steps=1).test.examples == 1
    assert not transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template


def test_the_score_is_that_of_transformers_on_the_examples_that_are_new(tiny, tmp_path):
    rows, data = distinct(60), tmp_path / "data"
    new = [*rows[50:], ("fig saw", "no such class")]
    write_rows(data / "train.csv", rows[:40])
    write_rows(data / "val.csv", rows[40:50])
    write_rows(data / "test.csv", [(rows[0][0].upper(), "fruit"), rows[45], *new])
    result = run(tiny / "bert", data, tmp_path, **STEPS)

    network = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    logits = torch.cat(
        [network(torch.tensor([tokenizer(text.strip()).input_ids])).logits for text, _ in new]
    )
    labels = torch.tensor([network.config.label2id.get(label, -100) for _, label in new])
    assert result.test.examples == 11
    assert result.test.accuracy == int((logits.argmax(1) == labels).sum()) / 11
    expected = torch.nn.functional.cross_entropy(logits, labels).item()
    assert result.test.loss == pytest.approx(expected, rel=1e-5)
    assert "left out of the score" in result.notes[-1]
    assert "2 of 13" in result.notes[-1]


def test_an_adapter_is_scored_as_it_was_saved(tiny, tmp_path):
    """The validation answers are others, so the last step is not the best."""
    texts = [text for text, _ in distinct(40)]
    write_rows(tmp_path / "data/train.jsonl", [(text, " fig") for text in texts[:30]])
    write_rows(tmp_path / "data/val.jsonl", [(text, "QZ#" * 9) for text in texts[30:35]])
    write_rows(tmp_path / "data/test.jsonl", [(text, " fig") for text in texts[35:]])
    result = run(tiny / "llama", tmp_path / "data", tmp_path, **STEPS | {"max_steps": 8})
    assert result.best_step < 8
    assert result.test == score(tmp_path, tmp_path / "data").test


def test_random_labels_score_as_chance(tiny, tmp_path):
    """The validation score is the best of many, on few examples."""
    chance = random.Random(0)
    rows = [(text, chance.choice("ab")) for text, _ in distinct(440)]
    write_rows(tmp_path / "data/train.csv", rows[:40])
    write_rows(tmp_path / "data/test.csv", rows[40:])
    result = run(tiny / "bert", tmp_path / "data", tmp_path, **STEPS | {"max_steps": 30})
    low, high = result.test.accuracy_interval
    assert 0.4 < low < 0.5 < high < 0.6


def test_with_nothing_new_there_is_no_test_score(tiny, tmp_path):
    for name in ("train", "test"):
        write_rows(tmp_path / f"data/{name}.csv", distinct(20))
    result = run(tiny / "bert", tmp_path / "data", tmp_path, max_steps=1)
    assert result.test is None
    assert reporting.describe(result)["test"].startswith("none")


def test_what_a_model_has_seen_follows_it(tiny, tmp_path):
    """Through an export, and into a run that starts from it."""
    rows = distinct(60)
    first = write_rows(tmp_path / "a.jsonl", rows[:30])
    run(tiny / "llama", first, tmp_path / "a", max_steps=1)
    exporting.export(Source(str(tmp_path / "a")), tmp_path / "merged", "float32", Host())
    write_rows(tmp_path / "b/train.jsonl", rows[30:50])
    write_rows(tmp_path / "b/test.jsonl", rows[:30] + rows[50:])
    result = run(tmp_path / "merged", tmp_path / "b", tmp_path / "c", max_steps=1)
    assert result.test.examples == 3 + 10
    scores = score(tmp_path / "c", first)
    assert (scores.trained.examples, scores.validation.examples, scores.test.examples) == (24, 3, 3)


def test_a_model_from_elsewhere_and_a_damaged_record_are_unknown(tiny, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [(word, "fig") for word in WORDS])
    exporting.export(Source(str(tiny / "llama")), tmp_path / "copy", "float32", Host())
    assert score(tmp_path / "copy", data).unknown.examples == 3
    assert run(tmp_path / "copy", data, tmp_path / "run", max_steps=1).test.examples == 1

    whole = (path := tmp_path / "run/model/snugfit-seen.npz").read_bytes()
    for damaged in (b"", whole[:-30], whole[:190] + b"rot" + whole[193:]):
        path.write_bytes(damaged)
        with pytest.warns(UserWarning, match="is damaged"):
            assert score(tmp_path / "run", data).unknown.examples == 3
