"""What a run that takes a night needs: to be stopped, made longer, ended early and looked at."""

import csv
import json
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.errors import OptionError, SnapshotError
from snugfit.recipes.cards import read_card
from snugfit.recipes.job import Lora, Stopped
from snugfit.recipes.passes import Passes
from snugfit.weights import kernels
from snugfit.weights.precision import Precision
from support.jobs import Stopper, assert_same_weights, run, score, weights
from support.tiny_models import write_chats, write_table


def rates(out):
    with (out / "metrics.csv").open() as file:
        return [float(row["learning_rate"]) for row in csv.DictReader(file)]


def test_a_stopped_run_leaves_an_adapter_and_keeps_its_choices(tiny, tmp_path):
    job = tiny / "llama", write_chats(tmp_path / "a.jsonl")
    settings = {"max_steps": 6, "lora": Lora(alpha=4, dropout=0.1)}
    run(*job, tmp_path / "unbroken", precision=Precision.BFLOAT16, **settings)
    with pytest.raises(Stopped) as stop:
        run(
            *job,
            out := tmp_path / "run",
            Stopper(2, signal.SIGINT),
            precision=Precision.BFLOAT16,
            **settings,
        )
    assert stop.value.result.validation is None
    assert read_card(out / "model").step == 2
    assert score(out, job[1]).overall.loss > 0
    config = json.loads((out / "model/adapter_config.json").read_text())
    assert (config["lora_alpha"], config["lora_dropout"]) == (4, 0.1)

    with pytest.raises(SnapshotError, match="--precision was bfloat16, not int8"):
        run(*job, out, precision=Precision.INT8, **settings)
    with pytest.raises(SnapshotError, match=r"--lora-dropout was 0\.1, not the default"):
        run(*job, out, max_steps=6, lora=Lora(alpha=4))
    assert run(*job, out, **settings).precision is Precision.BFLOAT16
    assert_same_weights(out, tmp_path / "unbroken")
    assert not (out / "model.previous").exists()
    assert run(*job, out, restart=True, **settings).precision is kernels.choose(Precision.AUTO)
    assert any(
        (a != b).any()
        for a, b in zip(*(weights(o).values() for o in (out, tmp_path / "unbroken")), strict=True)
    )


def test_a_finished_run_can_be_made_longer_but_not_shorter(tiny, tmp_path):
    job = tiny / "llama", write_chats(tmp_path / "a.jsonl")
    first = run(*job, tmp_path / "a", epochs=1)
    run(*job, tmp_path / "b", epochs=1)
    longer = run(*job, tmp_path / "a", epochs=3)
    assert (longer.resumed_step, longer.steps) == (first.steps, 3 * first.steps)
    assert longer.validation.loss < first.validation.loss
    later = rates(tmp_path / "a")[first.steps :]
    assert later[0] < max(later) == 5e-4 > 5 * later[-1]
    assert not (tmp_path / "a/model.previous").exists()

    with pytest.raises(Stopped):
        run(*job, tmp_path / "b", Stopper(first.steps + 3), epochs=3)
    run(*job, tmp_path / "b", epochs=3)
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    for epochs in (1, 2):
        with pytest.raises(SnapshotError, match=rf"--max-steps\) was {longer.steps}, not"):
            run(*job, tmp_path / "a", epochs=epochs)


def test_early_stopping(tiny, tmp_path):
    """The validation answers are others, so they get less likely after a while."""
    (data := tmp_path / "data").mkdir()
    text = write_chats(data / "train.jsonl").read_text()
    (data / "val.jsonl").write_text(text.replace("fig axe", "Quite other words"))
    settings = {"max_steps": 60, "eval_steps": 2, "learning_rate": 0.02, "patience": 2}
    result = run(tiny / "llama", data, tmp_path / "run", **settings)
    assert (result.stopped_early, result.steps) == (True, result.best_step + 4)
    assert run(tiny / "llama", data, tmp_path / "run", **settings).steps == result.steps
    assert (
        run(tiny / "llama", data, tmp_path / "run", **settings | {"patience": 3}).steps
        > result.steps
    )


@pytest.mark.parametrize("full", [False, True])
def test_answers_before_and_after_and_the_card(tiny, tmp_path, full):
    data = write_chats(tmp_path / "a<b>|.jsonl")
    result = run(tiny / "llama", data, tmp_path / "run", epochs=4, learning_rate=0.01, full=full)
    assert {(sample.wanted, sample.after) for sample in result.samples} == {("fig axe", "fig axe")}
    assert all("fig axe" not in sample.before for sample in result.samples)
    card = (tmp_path / "run/model/README.md").read_text()
    assert f"{result.validation} on" in card
    assert r"32 from a\<b\>\|.jsonl" in card
    assert str(tiny) not in card


def test_options_that_do_not_apply(tiny, tmp_path):
    with pytest.raises(OptionError, match="--precision does not apply"):
        run(tiny / "bert", write_table(tmp_path / "a.csv"), tmp_path, precision=Precision.INT8)
    with pytest.raises(OptionError, match="leave out --lora-alpha"):
        run(
            tiny / "llama",
            write_chats(tmp_path / "a.jsonl"),
            tmp_path,
            full=True,
            lora=Lora(alpha=2),
        )


def test_passes_have_each_item_once_and_keep_to_their_size():
    @given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 4), st.booleans())
    def check(lengths, size, packs):
        items, limit = list(range(len(lengths))), size * max(lengths)
        batches = [items[start : start + size] for start in items[::size]]
        passes = Passes(np.array(lengths), limit, packs).of(batches)
        assert sorted(item for rows in passes for row in rows for item in row) == items
        for rows in passes:
            assert len(rows) * max(sum(lengths[item] for item in row) for row in rows) <= limit
            assert packs or all(len(row) == 1 for row in rows)

    check()
    assert Passes(np.array([8, 3, 4, 1]), 16, True).of([[0, 1], [2, 3]]) == [[[0], [2, 1, 3]]]
