"""A run is killed at random moments and resumed each time, and must end as an unbroken one."""

import itertools
import multiprocessing
import random
import signal

import snugfit
from endurance.learner import Learner
from support.budgets import kernel_peak_bytes, runtime_with_room
from support.processes import in_child

_ROOM_MIB, _LONGEST_LIFE_SECONDS = 110, 2.5


def run(count, seed, folder):
    chance, context = random.Random(seed), multiprocessing.get_context("fork")
    saved, in_saves = context.RawValue("q", 0), 0
    for _ in range(count):
        process = context.Process(target=_train, args=(seed, folder, saved, None))
        process.start()
        process.join(chance.uniform(0, _LONGEST_LIFE_SECONDS))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL, "the run failed by itself"
        in_saves += any(folder.glob("*.partial"))
    assert saved.value, "no run lived to save"
    steps = saved.value + 5
    assert in_child(_train, seed, folder, saved, steps) == in_child(_train_unbroken, seed, steps)
    return {"kills": count, "that left a partial snapshot": in_saves, "steps": steps}


def _train(seed, folder, saved, steps):
    with runtime_with_room(_ROOM_MIB, None, "auto") as runtime:
        learner, snapshots = Learner(seed), snugfit.Snapshots(folder, keep=2)
        done = snapshots.restore(learner.state) or 0
        assert done >= saved.value, f"step {saved.value} was reported saved, and is lost"
        for step in range(done + 1, steps + 1) if steps else itertools.count(done + 1):
            with runtime.step():
                learner.learn()
            assert kernel_peak_bytes() <= runtime.stats().budget_bytes
            snapshots.save(step, learner.state, background=step % 2 == 1)
            if step % 2 == 0:
                saved.value = step
        snapshots.close()
        return learner.bits()


def _train_unbroken(seed, steps):
    learner = Learner(seed)
    for _ in range(steps):
        learner.learn()
    return learner.bits()
