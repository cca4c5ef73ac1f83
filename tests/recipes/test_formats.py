"""Run folders of each format, as the code of its time wrote them. None may ever change."""

import csv
import shutil
from pathlib import Path

import pytest

from snugfit.errors import SnapshotError
from snugfit.recipes import origin
from snugfit.recipes.job import Lora
from snugfit.weights.precision import Precision
from support.jobs import assert_same_weights, run, score

RUNS = Path(__file__).parents[1] / "fixtures/runs"
SETTINGS = {"max_steps": 8, "eval_steps": 2, "batch_size": 8, "learning_rate": 0.03}


def go_on(stored, data, out, **settings):
    shutil.copytree(RUNS / stored, out, dirs_exist_ok=True)
    return run(RUNS / "base", RUNS / "data" / data, out, **SETTINGS | settings)


def losses(out, name="metrics.csv"):
    with (out / name).open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(("version", "trained", "tested"), [(1, 36, None), (2, 32, 4)])
def test_an_interrupted_run_ends_as_its_unbroken_twin(tmp_path, version, trained, tested):
    """Another processor may round differently."""
    result = go_on(f"format-{version}/interrupted", "undivided", tmp_path)
    twin = RUNS / f"format-{version}/undivided"
    assert (result.resumed_step, result.train_examples) == (5, trained)
    assert (result.test and result.test.examples) == tested
    assert losses(tmp_path) == pytest.approx(losses(twin), rel=1e-4)
    assert score(tmp_path, RUNS / "data/undivided").trained.examples == trained
    again = run(RUNS / "base", RUNS / "data/undivided", tmp_path, **SETTINGS)
    assert (again.resumed_step, again.train_examples) == (8, trained)


@pytest.mark.parametrize(
    ("stored", "tested"),
    [("1/undivided", None), ("1/with-test", None), ("1/with-both", 10), ("2/undivided", 4)],
)
def test_a_finished_run_claims_only_what_is_known(tmp_path, stored, tested):
    """In format 1, test files chose the model unless there were validation files too."""
    data = stored.partition("/")[2]
    result = go_on(f"format-{stored}", data, tmp_path)
    assert (result.resumed_step, result.test and result.test.examples) == (8, tested)
    assert_same_weights(tmp_path, RUNS / f"format-{stored}")


def test_a_language_model_goes_on_in_the_arithmetic_that_it_began_in(tmp_path):
    shutil.copytree(RUNS / "format-1/language", tmp_path, dirs_exist_ok=True)
    job = RUNS / "language-base", RUNS / "data/chats.jsonl", tmp_path
    settings = {"batch_size": 2, "accumulate": 2, "learning_rate": 0.03, "lora": Lora(rank=2)}
    with pytest.raises(SnapshotError, match="--precision was float32, not int8"):
        run(*job, max_steps=6, precision=Precision.INT8, **settings)
    result = run(*job, max_steps=6, **settings)
    assert (result.resumed_step, result.precision) == (3, None)
    assert losses(tmp_path) == pytest.approx(losses(tmp_path, "unbroken.csv"), rel=1e-5)
    assert run(*job, max_steps=8, **settings).precision is None


def test_what_a_stored_model_was_trained_on(tmp_path):
    data = RUNS / "data/undivided"
    first, second = (score(RUNS / f"format-{version}/undivided", data) for version in (1, 2))
    assert (first.unknown.examples, first.test, first.trained) == (40, None, None)
    assert (second.trained.examples, second.test.examples, second.unknown) == (32, 4, None)
    further = run(RUNS / "format-1/undivided/model", data, tmp_path, max_steps=1)
    assert (further.test, further.test_split.unknown.examples) == (None, 4)


def test_a_restart_takes_the_newest_format(tmp_path):
    assert go_on("format-1/with-test", "with-test", tmp_path, restart=True).test.examples == 10


def test_a_later_format_is_refused(tmp_path):
    origin.RUN_FORMAT = 1
    with pytest.raises(SnapshotError, match="format 2"):
        go_on("format-2/interrupted", "undivided", tmp_path)
