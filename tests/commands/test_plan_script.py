"""`plan --script` ends its process by itself, so each run here is a new one."""

import os
import subprocess
import sys

import pytest

from support.processes import ROOT
from support.scripts import write_script

SNUGFIT = sys.executable, "-m", "snugfit"

START = """
    import atexit, json, os, shutil, sys, tempfile, torch
    from safetensors.torch import save_file

    print("arguments", sys.argv[1:])
    model = torch.nn.Linear(64, 64)
    optimizer = torch.optim.Adam(model.parameters())

    def train():
        model(torch.ones(512, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def plain_peak_bytes(script, *arguments):
    """With a malloc that returns large blocks at once."""
    program = (
        "import runpy, sys; from snugfit.system.limits import peak_bytes; del sys.argv[0]; "
        "runpy.run_path(sys.argv[0], run_name='__main__'); print(peak_bytes())"
    )
    command = sys.executable, "-c", program, script, *map(str, arguments)
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
    return int(subprocess.check_output(command, env=environment).split()[-1])


def contents(folder):
    return {path: path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def test_the_budget_that_it_names_really_runs(snugfit):
    script = ROOT / "examples/plain_script.py", "--epochs", 1, "--batches", 6, "--pixels", 96
    plan = snugfit(
        "plan", "--json", "--memory", "3GiB", "--script", *script, program=SNUGFIT
    ).fields
    no_writes = plan["smallest_no_write_budget_bytes"]
    assert plan["smallest_budget_bytes"] <= no_writes < plan["ample_budget_bytes"]
    assert (plan["steps"], plan["budgets"][-1]["budget_bytes"]) == (None, 3 * 2**30)

    options = "--json", "--memory", no_writes, "--write-limit", 0
    run = snugfit("run", *options, *script, program=SNUGFIT).fields
    assert run["peak_bytes"] <= no_writes
    assert (run["written_bytes_per_step"], run["exact"]) == (0, True)
    assert 0 < run["recompute_seconds"] < run["step_seconds"]
    plain_bytes = plain_peak_bytes(*script)
    assert plan["ample_budget_bytes"] < plain_bytes
    assert run["plain_peak_bytes"] == pytest.approx(plain_bytes, rel=0.2)


def test_nothing_is_saved(snugfit, tmp_path):
    loop = """
        atexit.register(os.system, "touch at-exit")
        torch.save(model.state_dict(), "best.pt")
        torch.save(1, "cache.pt")
        assert torch.load("cache.pt") == 1
        traced = torch.jit.trace(torch.nn.ReLU(), torch.ones(1))
        try:
            for step in range(1000):
                train()
                os.makedirs(f"out/checkpoint-{step}")
                torch.save(model.state_dict(), "best.pt")
                save_file(model.state_dict(), f"out/checkpoint-{step}/model.safetensors")
                torch.jit.save(traced, "best.pt"), traced.save("best.pt")
                os.rename(tempfile.mkstemp(dir=".")[1], f"{step}.ckpt")  # as Lightning does
                with open("state.json", "w") as file:
                    json.dump(step, file)
        finally:
            os.system("touch finally")
    """
    script = write_script(tmp_path, START, loop)
    for name in ("best.pt", "state.json"):
        (tmp_path / name).write_text("of an earlier run")
    before = contents(tmp_path)
    result = snugfit("plan", "--script", script, "--memory", "mine", program=SNUGFIT, cwd=tmp_path)
    assert (result.returncode, contents(tmp_path)) == (0, before)
    assert result.stdout.startswith("smallest budget")
    assert "arguments ['--memory', 'mine']" in result.stderr


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ("train(); shutil.rmtree('old')", "would have changed"),
        (
            "train(); os.open('new', os.O_CREAT | os.O_RDWR); os.replace('new', 'old/best.pt')",
            "would have changed",
        ),
        ("torch.save(model, 'old/best.pt')", "without a training step"),
        ("model(torch.ones(64)); open('old/best.pt', 'w'); sys.exit(1)", "the script ended"),
        ("torch.multiprocessing.spawn(print)", "in other processes"),
        ("os.wait() if os.fork() else (train(), open('old/best.pt', 'w'))", "without a training"),
    ],
    ids=["rotation", "replacement", "no-training", "early-error", "spawn", "fork"],
)
def test_a_script_that_cannot_be_measured(snugfit, tmp_path, loop, cause):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/best.pt").write_text("of an earlier run")
    script = write_script(tmp_path, START, loop)
    result = snugfit("plan", "--json", "--script", script, program=SNUGFIT, cwd=tmp_path)
    assert result.returncode == 1
    assert cause in result.fields["error"]
    assert (tmp_path / "old/best.pt").read_text() == "of an earlier run"
