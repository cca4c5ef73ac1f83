"""The budget that an error names holds the whole step, and the look ahead has no effect."""

import contextlib
import json
import mmap
import os
import socket
import sys
import threading
import time

import pytest
import torch
from torch import nn

import snugfit
from snugfit.system.children import descendants
from snugfit.units import MIB
from support.budgets import kernel_peak_bytes, pattern, runtime_with_room
from support.processes import in_child, run_script


def growing_step(weight):
    """None of these operators has a tiling."""
    rows = weight.expand(24, -1).cumsum(1)
    if torch.tensor(3).item() == 3:  # small values are real
        rows = torch.cat([rows, rows])
    rows.cumprod(0)[:, :4].sum().backward()


def test_a_named_budget_works_the_first_time_and_a_tenth_less_does_not():
    def named_bytes(budget_bytes):
        weight = pattern(2).requires_grad_()
        runtime = runtime_with_room(70)
        runtime._memory = budget_bytes or runtime._memory
        with runtime:
            try:
                with runtime.step():
                    growing_step(weight)
            except snugfit.BudgetError as error:
                return error.minimum_bytes, str(error)
            finally:
                assert kernel_peak_bytes() <= runtime.stats().budget_bytes
                assert not descendants()
        return None

    budget_bytes, message = in_child(named_bytes, 0)
    assert "does not fit. The operator cumprod on 48 x 524288, which comes later," in message
    assert in_child(named_bytes, budget_bytes) is None
    assert in_child(named_bytes, int(budget_bytes / 1.1))


def test_the_rest_of_the_step_changes_nothing(tmp_path):
    (path := tmp_path / "checkpoint").write_text("good")
    shared, (near, far) = mmap.mmap(-1, 4096), socket.socketpair()
    runtime, model = runtime_with_room(80), nn.Linear(4, 4)
    weight, state = model.weight.clone(), torch.get_rng_state()

    def attempt(log, data):
        large = pattern(48).cumsum(0)
        for effect in (
            lambda: print("trained", file=log, flush=True),
            data.read,
            lambda: path.write_text("bad"),
            path.unlink,
            lambda: torch.save(large, tmp_path / "new"),
            (tmp_path / "folder").mkdir,
            lambda: near.send(b"!"),
            lambda: os.system(f"touch {tmp_path}/touched"),
            lambda: os.kill(os.getppid(), 9),
            model.reset_parameters,
        ):
            with contextlib.suppress(OSError, RuntimeError):
                effect()
        torch.cat([large] * 4)
        shared[0] = 1

    with open(tmp_path / "log", "w") as log, open(path) as data, runtime:
        with pytest.raises(snugfit.BudgetError, match=r"operator cat on .* comes later"):
            attempt(log, data)
        assert data.read() == "good"
    assert {p.name: p.read_text() for p in tmp_path.iterdir()} == {"checkpoint": "good", "log": ""}
    far.setblocking(False)
    with pytest.raises(BlockingIOError):
        far.recv(1)
    assert shared[0] == 0
    assert torch.equal(model.weight, weight)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("rest", [threading.Event().wait, lambda: b"x" * (900 * MIB)])
def test_a_look_ahead_that_waits_or_grows_is_ended(rest):
    with runtime_with_room(80) as runtime:
        started = time.monotonic()
        with pytest.raises(snugfit.BudgetError) as caught:
            pattern(48).cumsum(0), rest(), torch.empty(900 * MIB)
        assert time.monotonic() - started < 10
        assert caught.value.minimum_bytes < runtime.stats().budget_bytes + 100 * MIB
        assert not descendants()


def test_a_script_runs_in_the_budget_that_it_is_told(tmp_path):
    """With cold memory, and with steps that are guessed."""
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "layers = torch.nn.ModuleList(torch.nn.Linear(n, 2 * n) for n in (32, 64))\n"
        "optimizer = torch.optim.SGD(layers.parameters(), 0.1)\n"
        "rows = torch.randn(9000, 32)\n"
        "for layer in layers:\n"
        "    rows = layer(rows).repeat(105, 1)[:9000].clone()\n"
        "rows.mean().backward()\n"
        "optimizer.step()\n"
    )

    def run(budget_bytes):
        options = "--json", "--write-limit=unlimited", f"--memory={budget_bytes}", str(script)
        command = [sys.executable, "-m", "snugfit", "run", *options]
        return json.loads(run_script(f"import subprocess; subprocess.run({command})").stdout)

    imports = "import torch, snugfit.runtime as r; print(r.limits.peak_bytes())"
    refused = run(int(run_script(imports).stdout) + 24 * MIB)
    assert "which comes later" in refused["error"]
    finished = run(refused["minimum_bytes"])
    assert (finished["optimizer_steps"], finished["overrun_bytes"]) == (1, 0)
