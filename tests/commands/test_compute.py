import itertools
import json

from snugfit.compute import engine, trials
from snugfit.compute.opencl.driver import DeviceError
from snugfit.system.energy import Meter


def test_training_with_a_device(snugfit, opencl, tiny_model, colours, tmp_path):
    job = "--model", tiny_model, "--data", colours, "--out", tmp_path, "--max-steps", 2
    result = snugfit("train", *job, "--compute", "opencl@50%", "--json")
    assert result.fields["device_ops"] > 0
    assert (result.fields["exact"], result.fields["device_copied_bytes"]) == (False, 0)
    assert result.stderr.count("last bits") == 1


def test_training_reports_energy_without_the_evaluation(
    snugfit, tiny_model, colours, tmp_path, monkeypatch
):
    readings = itertools.count(0, 27)
    monkeypatch.setattr(Meter, "__enter__", lambda self: self)
    monkeypatch.setattr(Meter, "joules", lambda self: next(readings))
    monkeypatch.setattr(engine, "open_meter", lambda: Meter(None))
    job = "--model", tiny_model, "--data", colours, "--out", tmp_path, "--batch-size", 18
    fields = snugfit("train", *job, "--max-steps", 2, "--json").fields
    assert (fields["joules_per_step"], fields["joules_per_example"]) == (
        27,
        27 / 16,
    )  # of 48 images


def test_a_bad_compute_is_named(snugfit, tiny_model, colours, tmp_path):
    job = "--model", tiny_model, "--data", colours, "--out", tmp_path
    result = snugfit("train", *job, "--compute", "cuda")
    assert (result.returncode, "compute is 'cuda'" in result.stderr) == (2, True)


def test_doctor_measures_a_gpu_and_escapes_its_name(snugfit, stand_in):
    output = snugfit("doctor", **stand_in("mali")).stdout
    assert r"Stand-in \x1b[31mGPU (gpu" in output
    assert "shared memory" in output
    assert "x the CPU alone" in output


def test_bench(snugfit, opencl, monkeypatch):
    for name in list(trials.WORKLOADS)[1:]:  # the next test runs them all
        monkeypatch.delitem(trials.WORKLOADS, name)
    fields = snugfit("bench", "--seconds", 0.01, "--json").fields
    assert "no gain" in fields["device"]
    assert [row["way"] for row in fields["rows"]] == ["cpu", "device", "together"] * 2
    assert {row["copied_bytes"] for row in fields["rows"]} == {0}
    assert [row["device_share"] for row in fields["rows"] if row["way"] != "together"] == [0, 1] * 2


def test_bench_with_no_such_device_measures_the_cpu(snugfit, opencl):
    result = snugfit("bench", "--seconds", 0.01, "--device", "Voodoo")
    assert "no device has 'Voodoo'" in result.stderr
    assert result.stdout.count(", CPU alone |") == 4
    assert all(line.count("|") == 3 for line in result.stdout.splitlines())
    assert "| Device 1: products, convolutions, decoding and softmax | right |" in result.stdout


def test_bench_prints_its_table_and_fails_when_the_device_does(snugfit, opencl, monkeypatch):
    def race(work, device, *arguments, race=trials.race):
        if device:
            raise DeviceError("it failed in mid-run")
        return race(work, device, *arguments)

    monkeypatch.setattr(trials, "race", race)
    for name in list(trials.WORKLOADS)[1:]:
        monkeypatch.delitem(trials.WORKLOADS, name)
    result = snugfit("bench", "--seconds", 0.01)
    assert result.returncode == 1
    assert "| Matrix product | the device failed: it failed in mid-run |" in result.stdout
    result = snugfit("bench", "--seconds", 0.01, "--json")
    fields = json.loads(result.stdout)
    assert (result.returncode, [row["way"] for row in fields["rows"]]) == (1, ["cpu", "cpu"])
    assert fields["failures"]["matrix product"] == "it failed in mid-run"
