"""Under "auto" every write is charged to its drive, and a job that writes waits for credit."""

import concurrent.futures
import contextlib
import io
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import snugfit
from snugfit.system.credit import Account
from snugfit.system.drive import choose_swap_directory
from snugfit.system.endurance import drive_of
from snugfit.units import GIB, MIB
from support.budgets import (
    crowd_out,
    kernel_written_bytes,
    pattern,
    runtime_with_room,
    swap_out,
    warm_up,
)
from support.chains import ROOM_MIB, chain
from support.processes import in_child, start_child


def account():
    return Account(drive_of(choose_swap_directory(None)))


def charged_bytes():
    return account().balance().written_bytes


def overdraw():
    """By more than the drive earns during a test."""
    (spent := account()).allow(0)
    spent.charge(10 * GIB)


def automatic():
    return runtime_with_room(ROOM_MIB, write_limit="auto")


def update_steps(runtime, count, tensors=None):
    tensors = tensors or [torch.zeros(MIB) for _ in range(30)]
    for _ in range(count):
        with runtime.step():
            for tensor in tensors:
                tensor.add_(1)
    return tensors


@contextlib.contextmanager
def answering(answer):
    """Calls `answer` with what the job says once it waits. Gives the future of its result."""

    def listen():
        while "waiting" not in said.getvalue():
            if ended.wait(0.02):
                return None
        return answer(said.getvalue())

    said, ended = io.StringIO(), threading.Event()
    with contextlib.redirect_stderr(said), concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            yield thread.submit(listen)
        finally:
            ended.set()


def allow(message):
    account().allow(100 * GIB)
    return message


def test_a_job_waits_until_the_command_that_it_names_is_run():
    def answer(message):
        steps = runtime.stats().steps
        time.sleep(1.2)
        assert runtime.stats().steps == steps
        command = message.split("`")[1]
        subprocess.run(f"{sys.executable} -m {command}", shell=True, check=True)
        return message, steps, time.monotonic()

    warnings.simplefilter("ignore")  # the message is no warning
    account().allow(250 * MIB)
    with automatic() as runtime, answering(answer) as answered:
        tensors = update_steps(runtime, 6)
        message, steps, allowed_at = answered.result()
        assert time.monotonic() < allowed_at + 10
        assert all(tensor.min() == tensor.max() == 6 for tensor in tensors)
    assert 1 <= steps <= 3
    assert message.count("waiting") == 1
    assert "is spent" in message


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_the_budget_that_a_waiting_job_names_needs_no_credit(with_optimizer):
    def work(runtime):
        weights = [torch.zeros(MIB, requires_grad=True) for _ in range(8 if with_optimizer else 20)]
        optimizer = (torch.optim.Adam if with_optimizer else torch.optim.SGD)(weights)
        for _ in range(6):
            with runtime.step():
                before = runtime.stats().swap_written_bytes
                sum(chain(weight, links=3).sum() for weight in weights).backward()
                optimizer.step()
                optimizer.zero_grad()
        return runtime.stats().swap_written_bytes - before

    def named_budget():
        with automatic() as runtime, answering(allow) as answered:
            assert work(runtime) > 0
        return int(re.search(r"A budget of (\d+) MiB needs no writes", answered.result())[1]) * MIB

    overdraw()
    budget_bytes = in_child(named_budget)
    overdraw()
    warm_up()
    with snugfit.Runtime(budget_bytes) as runtime, answering(allow) as answered:
        assert work(runtime) == 0
    assert answered.result() is None


def test_a_job_that_writes_nothing_or_has_its_own_limit_never_waits():
    overdraw()
    before = charged_bytes()
    with answering(allow) as answered:
        with runtime_with_room(ROOM_MIB, write_limit="9TB/s") as runtime:
            update_steps(runtime, 4)
        assert runtime.stats().swap_written_bytes > 0
        with snugfit.Runtime() as runtime:
            update_steps(runtime, 4)
    assert answered.result() is None
    assert charged_bytes() == before


def on_a_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(work).result()


@pytest.mark.parametrize("where", [lambda work: work(), on_a_thread])
def test_work_without_steps_waits_too(where):
    def work():
        tensors, deadline = [torch.zeros(MIB) for _ in range(20)], time.monotonic() + 60
        while not answered.done() and time.monotonic() < deadline:
            for index, tensor in enumerate(tensors):
                tensors[index] = tensor + 1
                done.append(index)

    def answer(message):
        time.sleep(0.3)
        count = len(done)
        time.sleep(0.7)
        return allow(len(done) - count)

    done = []
    overdraw()
    with automatic(), answering(answer) as answered:
        where(work)
    assert answered.result() == 0


def test_snapshots_without_steps_wait_between_saves(drive_path):
    overdraw()
    with snugfit.Runtime(), answering(allow) as answered:
        snapshots, deadline = snugfit.Snapshots(drive_path), time.monotonic() + 60
        while not answered.done() and time.monotonic() < deadline:
            snapshots.save(1, [torch.rand(MIB)])
    assert "Save less often" in answered.result()


def test_short_jobs_in_a_row_cannot_each_start_free():
    (spent := account()).charge(int(2.1 * spent.capacity_bytes))
    with automatic() as runtime, answering(lambda _: allow(runtime.stats().steps)) as answered:
        update_steps(runtime, 1)
    assert answered.result() == 0


def test_a_signal_that_the_program_handles_lets_its_loop_stop():
    stop = threading.Event()
    signal.signal(signal.SIGTERM, handler := lambda *_: stop.set())
    overdraw()
    with automatic() as runtime, answering(lambda _: os.kill(os.getpid(), signal.SIGTERM)):
        tensors = None
        while not stop.is_set():
            tensors = update_steps(runtime, 1, tensors)
    assert signal.getsignal(signal.SIGTERM) is handler
    assert account().balance().credit_bytes < 0


def test_the_programs_own_files_and_a_trickle_of_saves_hold_nothing_up(drive_path):
    array = np.memmap(drive_path / "own", np.uint8, "w+", shape=32 * MIB)
    with automatic() as runtime:
        crowd_out(runtime)
        update_steps(runtime, 2, [torch.zeros(1)])
        overdraw()
        with answering(allow) as answered:
            for step in range(4):
                with runtime.step():
                    array[:] = step
                    array.flush()
    assert answered.result() is None

    with snugfit.Runtime() as runtime, answering(allow) as answered:
        snugfit.Snapshots(drive_path / "saves").save(1, [1])
        update_steps(runtime, 1, [torch.zeros(1)])
    assert answered.result() is None


def test_steps_that_are_always_new_wait_too():
    chance = random.Random(0)
    overdraw()
    with automatic() as runtime, answering(lambda text: allow(runtime.stats().steps)) as answered:
        state = [torch.zeros(MIB) for _ in range(24)]
        for _ in range(7):
            with runtime.step():
                for tensor in state:
                    chance.choice((torch.sin_, torch.cos_))(tensor)
    assert answered.result() <= 4


def test_a_snapshot_is_not_held_up_but_the_next_step_is(drive_path):
    def answer(message):
        return len(list(drive_path.glob("*.snapshot"))), allow(message)

    overdraw()
    with snugfit.Runtime() as runtime, answering(answer) as answered:
        snapshots = snugfit.Snapshots(drive_path)
        for step in range(3):
            snapshots.save(step, [pattern(8, step)])
        update_steps(runtime, 1, [torch.zeros(1)])
    saved, message = answered.result()
    assert saved == 3
    assert "Save less often" in message
    assert charged_bytes() > 10 * GIB + 2 * MIB


def through_numpy(runtime):
    tensors = [pattern(seed=seed) for seed in range(8)]
    for _ in range(4):
        swap_out(runtime, *tensors)
        for tensor in tensors:
            tensor.numpy()[:] += 1


def forks(runtime):
    kept = [pattern(seed=seed) for seed in range(10)]
    for _ in range(4):
        crowd = [pattern(seed=seed) for seed in range(30)]
        crowd_out(runtime)
        in_child(int)
        del crowd
    return kept


WRITERS = {
    "learning": lambda runtime: update_steps(runtime, 1),
    "outside steps": crowd_out,
    "through a mapping": through_numpy,
    "forks": forks,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_what_the_kernel_has_written_is_charged(writer):
    runtime = automatic()
    before = kernel_written_bytes()
    with runtime:
        WRITERS[writer](runtime)
    written_bytes = kernel_written_bytes() - before
    assert written_bytes > 4 * MIB
    assert charged_bytes() == pytest.approx(written_bytes, abs=12 * MIB)
    assert charged_bytes() > 0


def test_processes_share_one_account():
    def charge():
        own = account()
        for _ in range(50):
            own.charge(20 * MIB)
        while own._unsaved_bytes:
            own.save()

    for wait in [start_child(charge) for _ in range(4)]:
        wait()
    shown = subprocess.run([sys.executable, "-m", "snugfit", "drive", "--json"], stdout=-1).stdout
    assert json.loads(shown)["written_bytes"] == 4 * 50 * 20 * MIB


@pytest.mark.parametrize("state", ["/proc/nowhere", "/sys", "a file", "damaged"])
def test_a_state_folder_that_cannot_be_used_stops_nothing(state, tmp_path):
    if state == "damaged":
        overdraw()
        account().path.write_bytes(b"\0" * 70)
    else:
        (tmp_path / "a file").touch()
        os.environ["XDG_STATE_HOME"] = str(tmp_path / Path(state))
    with automatic() as runtime, answering(allow) as answered:
        update_steps(runtime, 3)
    assert answered.result() is None


@pytest.mark.parametrize("write_limit", ["auto", "unlimited"])
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_no_life_is_projected_before_steady_steps_were_measured(write_limit, steps):
    with warnings.catch_warnings():
        runtime = runtime_with_room(ROOM_MIB, write_limit=write_limit)
        warnings.simplefilter("error")
        with runtime:
            update_steps(runtime, steps)
    assert runtime.stats().swap_written_bytes > 0
