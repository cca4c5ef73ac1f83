"""Training under a GPU budget gives plain PyTorch's bits, with tensors really moving."""

import contextlib
import functools
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from snugfit.plan.records import Move, Plan
from snugfit.units import MIB
from support import programs, unusual_steps
from support.budgets import digest
from support.cards import slow_link, train_narrow
from support.chains import chain
from support.processes import in_child
from support.training import train

SGD, ACCUMULATING = {"optimizer": "sgd"}, {"accumulate": 2, "clip": True}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("convolutional", ACCUMULATING | {"lengths": (8, 8, 20, 20)}),
        ("transformer", SGD | {"lengths": (24,) * 2}),
    ],
)
def test_models(card, name, options):
    work = functools.partial(train, name=name, **options)
    assert card.assert_same_as_plain(work, 48).stats().plans > 0


@pytest.mark.parametrize("option", ["autocast", "foreach", "fused"])
def test_weights_and_optimizers(card, option):
    work = functools.partial(train_narrow, clip=option == "foreach", **{option: True})
    assert card.assert_same_as_plain(work, 48).stats().plans > 0


def test_only_the_planned_part_moves(card):
    """The idle tensor has 60 MiB, and the step is about 20 too large."""
    with card.tight(200) as runtime:
        idle, moved = card.pattern(60), []
        count = (runtime._gpu.budget.room_bytes - 40 * MIB) // (12 * MIB)
        for _ in range(3):
            with runtime.step():
                idle.neg_()
                others = [torch.ones(3 * MIB, device=card.device) for _ in range(count)]
                torch._foreach_neg_(others)
                del others
                torch.ones(1, device=card.device)
                idle.sum()
            moved.append(runtime.stats().gpu_moved_bytes)
        [split] = [
            a
            for instruction in runtime._gpu.plan_cache.entries[0].program.table
            for a in instruction.before
            if a.evicts
        ]
        assert moved[2] - moved[1] == pytest.approx(2 * split.stop * idle.nbytes)
        assert 0 < split.stop < 0.5
        assert torch.equal(idle, card.pattern(60).neg_())


def test_a_wrong_plan_costs_only_time(card):
    def nonsense(trace, machine):
        rng = random.Random(0)

        def moves():
            for storage in rng.choices(range(len(trace.storages)), k=len(trace.operators) // 2):
                size_bytes = rng.choice([trace.storages[storage].size_bytes, 5000, 100_000])
                yield Move(rng.randrange(len(trace.operators)), storage, 0, size_bytes)

        return Plan(tuple(moves()), tuple(moves()))

    work = functools.partial(train, name="transformer", lengths=(20,) * 2)
    assert card.assert_same_as_plain(work, 48, planner=nonsense).stats().plans > 0


def test_unusual_steps(card):
    def work(step, device):
        weight, digests = torch.nn.Parameter(card.pattern(1)), []
        for body in unusual_steps.BODIES:
            for index in (1, 2):
                with contextlib.suppress(ArithmeticError), step():
                    body(weight, index)
            digests.append(digest(weight, weight.grad))
        return digests

    def recomputations(**tuning):
        return card.assert_same_as_plain(work, 30, expected, **tuning).stats().recomputed_ops

    expected = card.plain(work)
    assert in_child(recomputations, recompute=False) == 0
    assert in_child(recomputations, planner=slow_link) > 0


def test_backward_on_another_thread_is_part_of_the_plan(card):
    def work(step, device):
        weight = card.pattern(2).requires_grad_()
        with ThreadPoolExecutor(1) as thread:
            for _ in range(3):
                with step():
                    thread.submit(chain(weight).sum().backward).result()
        return digest(weight.grad)

    runtime = card.assert_same_as_plain(work, 48, planner=slow_link)
    assert "cos" in [guard.name for guard in runtime._gpu.plan_cache.entries[0].program.guards]
    assert runtime.stats().recomputed_ops > 0


def test_ctrl_c_anywhere_in_a_step(card):
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with card.tight(64, planner=slow_link) as runtime:
        weights = [card.pattern(4, seed).requires_grad_() for seed in range(10)]

        def gradient():
            with runtime.step():
                return digest(*torch.autograd.grad(chain(sum(weights), links=12).sum(), weights[0]))

        def until_interrupted(seconds):
            signal.setitimer(signal.ITIMER_REAL, seconds)
            for _ in range(50):
                gradient()

        expected = gradient()
        for milliseconds in range(1, 100, 7):
            with pytest.raises(KeyboardInterrupt):
                until_interrupted(milliseconds / 1000)
        assert gradient() == expected


def test_a_random_program(card):
    rng, count = random.Random(0), len(programs.OPERATORS)
    program = [(i, rng.randrange(99), rng.randrange(99)) for i in rng.sample(range(count), count)]

    def work(step, device):
        torch.manual_seed(0)
        weights = [
            torch.randn(programs.SHAPE, device=device, requires_grad=True)
            for _ in range(programs.KEPT_VALUES)
        ]
        for cut in (0, 0, 5):
            with step():
                values = [chain(weight, links=2) for weight in weights]
                programs.loss_of(program[: count - cut], values).backward()
                for weight in weights:
                    weight.data.sub_(weight.grad)
        return digest(*weights, torch.rand(4, device=device))

    stats = card.assert_same_as_plain(work, 66, host_mib=60, planner=slow_link).stats()
    assert stats.recomputed_ops
    assert stats.swap_read_bytes
