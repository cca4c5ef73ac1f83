"""With ample room the gate dozes. It must wake in time, wherever memory grows."""

import threading

import pytest
import torch

import snugfit
from snugfit.units import MIB
from support.budgets import digest
from support.cards import is_away
from support.chains import chain
from support.mock_card import open_card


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


@pytest.mark.usefixtures("mock_card")
def test_it_wakes_after_the_kernel_that_missed():
    """That of `number ** tensor` calls an operator that Python cannot take. The mock's arithmetic
    is Python too, so it is left out."""
    open_card(4000)
    with snugfit.Runtime(gpu_memory=400 * MIB) as runtime:
        values, counts = torch.ones(2 * MIB, device="cuda"), []
        for length in (8, 8, 8, 2 * MIB):
            with runtime.step():
                before = launches(runtime)
                powers = [torch.pow(10000, values[:length]) for _ in range(3)]
                counts.append(launches(runtime) - before)
    assert counts[-2] == 0 < counts[-1] < len(powers)


def test_a_guard_that_began_while_it_dozed_does_not_end_it(card):
    with card.tight(128) as runtime:
        small_steps(runtime.step, card.pattern(2).requires_grad_())
        step = runtime.step()
        step.__enter__()
        with torch.inference_mode():
            tensors = [card.pattern(4, seed) for seed in range(40)]
            step.__exit__(None, None, None)
        assert any(map(is_away, tensors))
        assert all(torch.equal(t, card.pattern(4, seed)) for seed, t in enumerate(tensors))


def test_an_empty_tensor_that_cannot_fit_keeps_it_awake(card):
    with card.runtime(128) as runtime:
        promised = torch.empty(50 * MIB, device="cuda")
        small_steps(runtime.step, card.pattern(2).requires_grad_())
        with pytest.raises(snugfit.BudgetError), runtime.step():
            promised.zero_()
        del promised
