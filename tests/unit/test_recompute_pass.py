"""Plans that recompute, checked by an interpreter of their own."""

import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.plan.planner import Choice, Planner, best_of, make_plan
from snugfit.plan.records import Machine
from snugfit.plan.simulator import Simulation, simulate
from snugfit.trace.records import Operator, Storage, Trace
from snugfit.units import MIB


def training_step(layers):
    """A layer is its MiB, its seconds, how far back its other input lies, and its kind."""
    operators, inputs, last_uses, saved = [], [], {}, set()
    for index, (_, seconds, back, kind) in enumerate(layers):
        reads = tuple({index - 1, max(index - back, 0)}) if index else ()
        inputs.append(reads)
        results = () if kind == "unknown" else (index,)
        operators.append(Operator("forward", seconds, reads, (index,), 0, results))
        last_uses |= dict.fromkeys((*reads, index), len(operators) - 1)
        if kind == "in place":
            operators.append(Operator("change", seconds, (), (index,), 0, results))
            last_uses[index] += 1
    firsts = [layer for layer, operator in enumerate(operators) if operator.name == "forward"]
    saved_only_from = {index: layer + 1 for index, layer in last_uses.items()}
    for (_, seconds, _, kind), reads in zip(reversed(layers), reversed(inputs), strict=True):
        reads = () if kind == "saves nothing" else reads
        saved.update(reads)
        last_uses |= dict.fromkeys(reads, len(operators))
        operators.append(Operator("backward", 2 * seconds, reads))
    storages = [
        Storage(mib * MIB, firsts[i], last_uses[i], saved_only_from[i] if i in saved else None)
        for i, (mib, *_) in enumerate(layers)
    ]
    return Trace(tuple(operators), tuple(storages))


kinds = st.sampled_from(["plain", "plain", "in place", "saves nothing", "unknown"])
layers = st.tuples(st.integers(1, 20), st.floats(0.001, 0.1), st.integers(1, 4), kinds)
steps = st.lists(layers, min_size=2, max_size=30).map(training_step)


def machine_with(room_bytes, allowed=0.0, speed=1e8):
    return Machine(room_bytes, speed, speed, allowed_bytes_per_second=allowed)


def follow(trace, rewritten):
    """Checks that each operator finds the state of each operand that it first had."""
    needs, states = [], {}
    for layer, operator in enumerate(trace.operators):
        needs.append({(i, states[i]) for i in (*operator.reads, *operator.writes) if i in states})
        states |= dict.fromkeys(operator.writes, layer)

    present = set()
    for index, layer in enumerate(rewritten.step_layers):
        for maker, storage in rewritten.forgets.get(index, ()):
            assert maker in rewritten.recorded
            present.remove((storage, maker))
        replay = rewritten.replays.get(index)
        running = replay.operator if replay else layer
        operator = trace.operators[running]
        assert needs[running] <= present
        assert not replay or (operator.results and running in rewritten.recorded)
        if not replay or replay.consumes:
            present -= {need for need in needs[running] if need[0] in operator.writes}
        present |= {(storage, running) for storage in operator.writes}
        for storage, maker in () if replay else list(present):
            is_root = not trace.operators[maker].results or maker not in rewritten.recorded
            if trace.storages[storage].last_index == layer and not is_root:
                present.remove((storage, maker))


@settings(max_examples=150)
@given(steps, st.floats(0.2, 1), st.sampled_from([0, 1e7, math.inf]))
def test_every_operand_is_there_and_the_limit_is_kept(trace, share, allowed):
    planner = Planner(trace)
    machine = machine_with(int(share * planner.peak_bytes), allowed)
    plan, outcome, within_limit, _ = planner.choose(machine)
    if plan.recomputation:
        follow(trace, plan.recomputation)
    assert plan.predicted is outcome
    simulated = dataclasses.astuple(simulate(trace, plan, machine))
    assert dataclasses.astuple(outcome) == pytest.approx(simulated, rel=1e-12)
    assert outcome.unplanned_reads == 0
    assert within_limit == (outcome.written_bytes <= allowed * outcome.step_seconds)


@settings(max_examples=60)
@given(steps)
def test_the_least_room_needs_no_write(trace):
    planner = Planner(trace)
    machine = machine_with(planner.min_room_bytes(machine_with(0)))
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes == 0
    assert outcome.peak_bytes <= machine.room_bytes


def test_a_chain_fits_in_about_the_root_of_its_length_for_one_more_forward_pass():
    trace = training_step([(4, 0.01, 1, "plain")] * 100)
    machine = machine_with(20 * 4 * MIB)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes == 0
    assert outcome.step_seconds <= 3 + 1.1


def test_cheap_operators_are_replayed_and_dear_ones_kept():
    trace = training_step([(4, 0.001, 1, "plain"), (4, 0.1, 1, "plain")] * 20)
    rewritten = make_plan(trace, machine_with(24 * 4 * MIB)).recomputation
    assert {trace.operators[replay.operator].seconds for replay in rewritten.replays.values()} == {
        0.001
    }


def test_with_no_limit_the_drives_speed_decides():
    trace = training_step([(4, 0.01, 1, "plain")] * 40)

    def plan_at(speed):
        return make_plan(trace, machine_with(15 * 4 * MIB, math.inf, speed))

    assert plan_at(1e10).recomputation is None
    assert plan_at(1e7).splits == ()


def test_nothing_is_replayed_from_a_root_that_has_changed():
    trace = training_step([(4, 0.01, 1, "unknown"), *[(4, 0.01, 1, "plain")] * 19])
    operators = list(trace.operators)
    operators[10] = dataclasses.replace(operators[10], writes=(10, 0))
    trace = Trace(tuple(operators), trace.storages)
    rewritten = make_plan(trace, machine_with(8 * 4 * MIB)).recomputation
    follow(trace, rewritten)
    assert 1 not in rewritten.recorded


def test_over_the_limit_only_a_real_saving_of_writes_is_worth_time():
    def choice(seconds, written_mib):
        return Choice(None, Simulation(seconds, 0, 0, written_mib * MIB, 0, 0), False)

    quick, machine = choice(18, 1000), machine_with(MIB)
    assert best_of([quick, choice(30, 990)], machine) is quick
    assert best_of([quick, choice(30, 800)], machine) is not quick


@settings(max_examples=30)
@given(st.integers(15, 80))
def test_replays_do_not_fight_for_room_that_the_update_must_clear_anyway(count):
    """The update has 20 MiB for its state. What that sends out leaves 40 MiB for the chain."""
    chain = training_step([(2, 0.01, 1, "plain")] * 60)
    indexes = range(len(chain.storages), len(chain.storages) + count)
    updates = tuple(Operator("update", 0.001, (), (index,), 40 * MIB) for index in indexes)
    trace = Trace(chain.operators + updates, chain.storages + (Storage(2 * MIB),) * count)
    machine = machine_with(60 * MIB, speed=1e10)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes <= 1.05 * (2 * count - 16) * MIB
    assert outcome.step_seconds <= 1.8 + 0.65  # one more forward pass


def test_replays_do_not_fight_for_room_that_one_large_operator_must_clear_anyway():
    """It sends the 4 MiB of state out, whatever is dropped. So the chain may use those too."""
    chain = training_step([(2, 0.01, 1, "plain")] * 100)
    large = Operator("large", 0.001, (), (), 30 * MIB)
    update = Operator("update", 0.001, (), (len(chain.storages),))
    trace = Trace((*chain.operators, large, update), (*chain.storages, Storage(4 * MIB)))
    machine = machine_with(30 * MIB, speed=1e10)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes == 4 * MIB
    assert outcome.step_seconds <= 3 + 0.95  # less than one more forward pass
