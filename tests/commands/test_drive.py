"""`snugfit drive`, and what `snugfit train` does when the credit is short."""

import shutil
import signal
import subprocess
import sys

import pytest
import transformers

from snugfit.system.credit import Account
from snugfit.system.endurance import drive_of
from snugfit.units import GIB, MIB
from support.processes import in_child
from support.tiny_models import write_table


@pytest.fixture
def out(drive_path):
    return drive_path


def test_it_shows_and_sets_the_credit(snugfit):
    fresh = snugfit("drive", "--json").fields
    assert fresh["credit_bytes"] == fresh["capacity_bytes"] == fresh["drive_endurance_bytes"] // 100
    assert snugfit("drive", "--allow", "0", "--json").fields["credit_bytes"] < 10 * MIB
    snugfit("drive", "--allow", "900TB")
    assert snugfit("drive", "--json").fields["credit_bytes"] == 900 * 10**12
    assert snugfit("drive", "--allow", "plenty").returncode == 2
    assert snugfit("drive", "--swap-dir", "/mnt/not/mounted").returncode == 2
    unwritable = snugfit("drive", "--allow", "1GB", XDG_STATE_HOME="/proc/nowhere")
    assert (unwritable.returncode, "cannot be written" in unwritable.stderr) == (5, True)


@pytest.fixture(scope="module")
def heavy_job(tiny, tmp_path_factory):
    """Its weights, gradients and moments take 200 MiB, and change in every step."""

    def make():
        config = transformers.AutoConfig.from_pretrained(tiny / "bert", intermediate_size=2**16)
        transformers.BertModel(config).save_pretrained(folder / "model")

    folder = tmp_path_factory.mktemp("heavy")
    shutil.copytree(tiny / "bert", folder / "model")
    in_child(make)
    write_table(folder / "data.csv")
    return "--model", folder / "model", "--data", folder / "data.csv", "--batch-size", 2


@pytest.mark.parametrize(("credit", "words"), [("5GB", "would run out"), ("1MB", "is spent")])
def test_train_does_not_start_what_it_cannot_finish(snugfit, heavy_job, out, credit, words):
    def train(name, *options):
        return snugfit("train", *heavy_job, "--out", out / name, *options, "--json")

    budget_bytes = train("ample", "--max-steps", 2).fields["peak_bytes"] - 150 * MIB
    snugfit("drive", "--allow", credit)
    refused = train("tight", "--max-steps", 300, "--memory", budget_bytes)
    assert refused.returncode == 4
    assert words in refused.fields["error"]
    enough_bytes = refused.fields["minimum_bytes"]
    assert f"A budget of {enough_bytes // MIB} MiB needs no writes" in refused.fields["error"]

    snugfit("drive", "--allow", "20GB")
    enough = train("enough", "--max-steps", 6, "--memory", enough_bytes).fields
    assert enough["swap_written_bytes"] == enough["learning_written_bytes"]


def test_models_snapshots_and_caches_are_charged(snugfit, tiny_model, colours, out):
    job = "--model", tiny_model, "--data", colours, "--image-size", 32, "--freeze"
    written = snugfit("train", *job, "--out", out, "--json").fields["written_bytes"]
    assert min(written.values()) > 0
    charged_bytes = snugfit("drive", "--json").fields["written_bytes"]
    assert charged_bytes == sum(written.values()) + (out / "report.html").stat().st_size


def test_a_run_that_waits_can_be_stopped_and_loses_nothing(snugfit, tiny_model, colours, out):
    job = "train", "--model", tiny_model, "--data", colours, "--image-size", 32, "--save-steps", 1
    job += "--epochs", 10  # on a busy machine, fewer saves would be too light to wait for
    snugfit(*job, "--out", out / "unbroken")
    (account := Account(drive_of(out))).allow(0)
    account.charge(GIB)
    command = [sys.executable, "-m", "snugfit", *map(str, job), "--out", out / "stopped"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = next(line for line in process.stderr if "waiting" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert "Save less often" in said
    account.allow(GIB)
    assert snugfit(*job, "--out", out / "stopped", "--json").fields["resumed_step"] >= 1
    weights = [out / name / "model/model.safetensors" for name in ("unbroken", "stopped")]
    assert weights[0].read_bytes() == weights[1].read_bytes()
