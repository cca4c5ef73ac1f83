"""Plans are made rarely, and are followed."""

import dataclasses
import functools
import random

import torch

from snugfit.plan.planner import make_plan
from snugfit.plan.simulator import simulate
from snugfit.units import MIB
from support.budgets import pattern, tight


def chain_step(runtime, weight, links, function=torch.sin):
    with runtime.step():
        functools.reduce(lambda value, _: function(value), range(links), weight).sum().backward()
        weight.grad = None


def test_a_steady_step_moves_what_the_plan_says_and_cuts_tensors():
    plans = []

    def planner(trace, machine):
        # The real room varies from run to run, and at some sizes whole tensors fill it exactly.
        machine = dataclasses.replace(machine, room_bytes=160 * MIB, reservation_bytes=4 * MIB)
        plans.append((trace, make_plan(trace, machine), machine))
        return plans[-1][1]

    with tight(208, planner=planner) as runtime:  # its margins must leave the plan's 160 MiB
        weight = pattern(30).requires_grad_()
        for _ in range(4):
            chain_step(runtime, weight, 8)
        assert len(plans) <= 2
        trace, plan, machine = plans[-1]  # now, since a swing of the drive may bring another
        before = runtime.stats().swap_written_bytes
        chain_step(runtime, weight, 8)
        written_bytes = runtime.stats().swap_written_bytes - before
    assert any(move.stop_bytes < trace.storages[move.storage].size_bytes for move in plan.splits)
    assert abs(written_bytes - simulate(trace, plan, machine).written_bytes) <= 16 * MIB


def test_batches_of_many_lengths_share_a_few_plans():
    rng = random.Random(0)
    with tight(64) as runtime:
        for _ in range(40):
            chain_step(runtime, torch.rand(rng.randrange(700_000, MIB), requires_grad=True), 18)
    assert 0 < runtime.stats().plans <= 6  # a drive whose speed swings costs a few more


def test_alternating_kinds_of_step_keep_their_plans():
    with tight(64) as runtime:
        weight = pattern(4).requires_grad_()
        for index in range(18):
            chain_step(runtime, weight, 18, (torch.sin, torch.sin, torch.cos)[index % 3])
            if index == 5:
                plans = runtime.stats().plans
    assert 2 <= plans <= runtime.stats().plans <= plans + 2  # a swing of the drive revises each


def test_control_flow_that_never_repeats_stops_being_planned():
    rng = random.Random(0)
    with tight(64) as runtime:
        weight = pattern(4).requires_grad_()
        for _ in range(20):
            chain_step(runtime, weight, 18, lambda value: rng.choice((torch.sin, torch.cos))(value))
    assert runtime.stats().plans <= 4
