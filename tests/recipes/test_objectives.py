"""Pairs, several labels and scores: they are learned, and transformers' pipeline agrees."""

import csv
import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy import stats
from sklearn import metrics

from snugfit.data.tasks import Hints
from snugfit.errors import DataError, OptionError
from snugfit.recipes import predicting, using
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source, Stopped
from snugfit.recipes.models.objectives import Regression, SeveralClasses
from support.jobs import Stopper, assert_same_weights, run, score

WORDS = "apple", "saw", "red"
SETTINGS = {"max_steps": 120, "batch_size": 16, "learning_rate": 3e-3}


def write(path, header, row):
    chance, rows = random.Random(0), []
    for number in range(240):
        words = chance.sample(WORDS, chance.randint(1, 2))
        rows.append(row(f"{number} {' '.join(words)}", words))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def predict(out, texts, pairs=(), paths=()):
    model = using.load_trained(Source(str(out)), Host())
    [examples] = predicting.open_all(model, paths, texts, pairs, Hints(), Host())
    return list(predicting.predict(model, examples, 3, None, Host()))


def pipeline(out):
    return transformers.pipeline("text-classification", str(out / "model"), top_k=None)


def test_several_labels(tiny, tmp_path):
    data = write(tmp_path / "a.csv", ("text", "tags"), lambda text, words: (text, ";".join(words)))
    result = run(tiny / "llama", data, out := tmp_path / "out", **SETTINGS)
    assert result.test.f1 > 0.95
    assert score(out, data).test.tallies == result.test.tallies
    [ours], [theirs] = predict(out, ["7 red saw"]), pipeline(out)(["7 red saw"])
    assert sorted(ours.labels) == ["red", "saw"]
    assert dict(ours.ranking) == pytest.approx(
        {one["label"]: one["score"] for one in theirs}, abs=1e-5
    )


@pytest.mark.parametrize(("name", "mean", "unit"), [("bert", 3e5, 1e4), ("llama", 0, 1e-3)])
def test_scores_in_their_own_units(tiny, tmp_path, name, mean, unit):
    def row(text, words):
        return text, mean + unit * ("red" in words) + 0.5 * bool(mean)

    data, out = write(tmp_path / "a.csv", ("text", "price"), row), tmp_path / "out"
    result = run(tiny / name, data, out, **SETTINGS)
    assert result.test.rmse < 0.1 * unit
    assert score(out, data).validation.rmse == pytest.approx(
        result.validation.rmse, abs=1e-3 * unit
    )
    [ours], [[theirs]] = predict(out, ["7 red"]), pipeline(out)(["7 red"])
    assert ours.score == pytest.approx(theirs["score"], abs=1e-3 * unit)
    assert ours.score == pytest.approx(mean + unit, abs=0.2 * unit)
    further = run(out / "model", data, tmp_path / "further", max_steps=1, learning_rate=1e-6)
    assert further.validation.rmse == pytest.approx(result.validation.rmse, abs=0.01 * unit)


def test_scores_resume_with_the_same_bits(tiny, tmp_path):
    data = write(tmp_path / "a.csv", ("text", "score"), lambda text, words: (text, len(text) / 7))
    run(tiny / "bert", data, tmp_path / "whole", max_steps=6, eval_steps=2)
    with pytest.raises(Stopped):
        run(tiny / "bert", data, tmp_path / "cut", Stopper(3), max_steps=6, eval_steps=2)
    run(tiny / "bert", data, tmp_path / "cut", max_steps=6, eval_steps=2)
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_pairs(tiny, tmp_path):
    model = transformers.AutoModel.from_pretrained(tiny / "bert")
    model.save_pretrained(base := tmp_path / "base")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny / "bert")
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(base)
    header = "premise", "hypothesis", "label"
    data = write(tmp_path / "a.csv", header, lambda text, words: (" red", text, "red" in words))
    result = run(base, data, out := tmp_path / "out", **SETTINGS)
    assert result.test.accuracy > 0.9
    [ours] = predict(out, ["red"], ["7 saw"])
    theirs = pipeline(out)({"text": "red", "text_pair": "7 saw"})
    assert dict(ours.ranking) == pytest.approx(
        {one["label"]: one["score"] for one in theirs}, abs=1e-5
    )
    with pytest.raises(OptionError, match="--pair"):
        predict(out, ["red"])
    single = write(tmp_path / "b.csv", ("text", "label"), lambda text, words: (text, True))
    with pytest.raises(DataError, match="--pair-column"):
        score(out, single)


def test_the_scale_of_pixels_is_kept_with_the_model(tiny, tmp_path):
    chance = np.random.default_rng(0)
    for number in range(40):
        (folder := tmp_path / "data" / ("cool", "hot")[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        values = chance.uniform(10, 20, (32, 32)) * (1 + 3 * (number % 2))
        Image.fromarray(values.astype(np.float32)).save(folder / f"{number}.tif")
    out, settings = tmp_path / "out", {"max_steps": 12, "image_pixels": 32}
    assert run(tiny / "resnet", tmp_path / "data", out, **settings).test.accuracy == 1
    for name in ("cool", "hot"):
        assert {p.ranking[0][0] for p in predict(out, (), (), [tmp_path / "data" / name])} == {name}


def test_the_metrics_are_those_of_scikit_learn():
    torch.manual_seed(0)
    several, logits = SeveralClasses(5), torch.randn(50, 5)
    true = torch.rand(50, 5) < 0.4
    targets = several.targets([row.nonzero()[:, 0].tolist() for row in true])
    found = several.score(several.marks(logits, targets), 50)
    assert [found[name] for name in ("f1", "macro_f1", "accuracy")] == pytest.approx(
        [
            *(metrics.f1_score(true, logits > 0, average=kind) for kind in ("micro", "macro")),
            metrics.accuracy_score(true, logits > 0),
        ]
    )
    regression, scores = Regression(1), logits[:, 0].add(logits[:, 1]).round()
    found, pair = regression.score(regression.marks(logits, scores), 50), (scores, logits[:, 0])
    assert [found[name] for name in ("rmse", "mae", "pearson", "spearman")] == pytest.approx(
        [
            metrics.mean_squared_error(*pair) ** 0.5,
            metrics.mean_absolute_error(*pair),
            stats.pearsonr(*pair).statistic,
            stats.spearmanr(*pair).statistic,
        ],
        rel=1e-5,
    )
