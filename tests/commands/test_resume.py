"""`snugfit train` goes on where it stopped, and only with the same job."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from support.tiny_models import write_table


@pytest.fixture(scope="module")
def job(tiny_model, colours):
    return "train", "--model", tiny_model, "--data", colours, "--epochs", 9, "--batch-size", 4


@pytest.fixture(scope="module")
def unbroken(snugfit, job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return out, snugfit(*job, "--image-size", 48, "--out", out, "--json").fields


def stop_after_a_save(arguments, out, number):
    def saves():
        return set(out.glob("snapshots/*.snapshot"))

    before = saves()
    command = [sys.executable, "-m", "snugfit", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while saves() <= before and process.poll() is None:
            time.sleep(0.005)
        process.send_signal(number)
        return process.communicate()[0], process.returncode


def test_a_run_stopped_three_ways_ends_with_the_same_bits(snugfit, job, unbroken, tmp_path):
    arguments = *job, "--image-size", 48, "--out", tmp_path
    assert stop_after_a_save((*arguments, "--save-steps", 5), tmp_path, signal.SIGKILL)[1] == -9
    for number in (signal.SIGTERM, signal.SIGINT):
        said, status = stop_after_a_save((*arguments, "--save-minutes", 0.002), tmp_path, number)
        assert status == 128 + number
    result = snugfit(*arguments, "--json")

    out, expected = unbroken
    assert f"after step {result.fields['resumed_step']}, which is saved" in said
    assert 5 < result.fields["resumed_step"] < result.fields["steps"] == 108
    assert result.fields["train_loss"] == expected["train_loss"]
    weights = "model/model.safetensors"
    assert (tmp_path / weights).read_bytes() == (out / weights).read_bytes()


def test_a_finished_run_reports_on_new_test_examples(snugfit, tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    write_table(data / "train.csv")
    job = "train", "--model", tiny / "bert", "--data", data, "--out", tmp_path, "--max-steps", 1
    for count in (2, 3):
        rows = (f"new {number},fruit\n" for number in range(count))
        (data / "test.csv").write_text("text,label\n" + "".join(rows))
        assert f"on {count} texts that had no part" in snugfit(*job).stdout.splitlines()[0]
    assert "Test accuracy, on 3" in (tmp_path / "report.html").read_text()
    assert "Test accuracy, on 2" in (tmp_path / "report.previous.html").read_text()


def test_changes_are_named(snugfit, job, unbroken, tiny_model, colours, tmp_path):
    out = shutil.copytree(unbroken[0], tmp_path / "out")
    data, model = (shutil.copytree(f, tmp_path / f.name) for f in (colours, tiny_model))
    arguments = *job, "--image-size", 48, "--out", out, "--data", data, "--model", model, "--json"
    assert snugfit(*arguments).fields["resumed_step"] == 108  # folders may move
    assert not (out / "model.previous").exists()
    assert (out / "report.html").read_bytes() == (unbroken[0] / "report.html").read_bytes()

    shutil.copy(data / "red/1.png", data / "red/3.png")
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    error = snugfit(*arguments, "--lr", 0.5).fields["error"]
    for change in ("--lr was 0.001, not 0.5", "(--data) changed", "weights (--model) changed"):
        assert change in error
    assert snugfit(*arguments, "--max-steps", 1, "--restart").fields["resumed_step"] == 0
    assert list(out.glob("snapshots.previous/*-step-108.snapshot"))
