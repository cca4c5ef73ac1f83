"""With ample room the gate dozes. It must wake in time, wherever memory grows."""

import threading

import pytest
import torch

from snugfit.units import MIB
from support.budgets import digest
from support.chains import chain


@pytest.fixture
def card(cuda_card):
    return cuda_card


def launches(runtime):
    return runtime._gpu.launcher._launches


def small_steps(step, weight, count=3):
    for _ in range(count):
        with step():
            chain(weight, links=2).sum().backward()


def test_steady_steps_pass_no_gate(card):
    with card.runtime(128) as runtime:
        small_steps(runtime.step, weight := card.pattern(2).requires_grad_())
        before = launches(runtime)
        small_steps(runtime.step, weight)
        assert launches(runtime) == before > 0


class _Greedy(torch.autograd.Function):
    """Its backward pass takes 120 MiB for a moment."""

    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return sum([gradient * factor for factor in range(60)])


def grow_in_forward(weight):
    chain(weight, links=80).sum().backward()


def grow_in_backward(weight):
    _Greedy.apply(weight).sin().sum().backward()


def grow_after_backward(weight):
    _Greedy.apply(weight).sum().backward()
    weight.grad += sum([weight.detach() * factor for factor in range(60)])


def grow_a_known_tensor(weight):
    torch.cat([weight.detach()] * 3, out=weight.spare.resize_(0))
    grow_in_forward(weight)
    weight.grad += weight.spare.view(3, -1).sum(0)


@pytest.mark.parametrize(
    "grow", [grow_in_forward, grow_in_backward, grow_after_backward, grow_a_known_tensor]
)
def test_a_step_that_grows_past_the_budget_wakes_the_gate(card, grow):
    def work(step, device):
        weight = card.pattern(2).requires_grad_()
        weight.spare = card.pattern(2)
        small_steps(step, weight)
        with step():
            grow(weight)
        small_steps(step, weight)
        return digest(weight.grad)

    card.assert_same_as_plain(work, 96)


def test_what_was_made_while_it_dozed_can_leave(card):
    with card.tight(128) as runtime:
        cached = [card.pattern(4) for _ in range(16)]
        del cached
        small_steps(runtime.step, weight := card.pattern(4).requires_grad_())
        before = launches(runtime)
        with runtime.step():
            loss = chain(weight, torch.sin, 12).sum()
            assert launches(runtime) == before
            for _ in range(2):  # the first wakes it
                torch.ones(10 * MIB, device="cuda")
            torch.ones(22 * MIB, device="cuda")
            loss.backward()


def test_it_stays_awake_for_a_program_with_other_threads(card):
    with card.runtime(128) as runtime:
        small_steps(runtime.step, weight := card.pattern(2).requires_grad_())
        thread = threading.Thread(target=card.pattern, args=(2,))
        thread.start(), thread.join()
        before = launches(runtime)
        small_steps(runtime.step, weight, 1)
        assert launches(runtime) > before
