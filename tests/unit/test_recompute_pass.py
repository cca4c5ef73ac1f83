"""Plans that recompute, checked by an interpreter of their own."""

import dataclasses
import math
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.planning import recomputable_trace, training_trace
from snugfit.plan.graph import build_graph
from snugfit.plan.passes import recompute
from snugfit.plan.planner import Choice, Planner, best_of, make_plan, planning_bytes
from snugfit.plan.records import Machine
from snugfit.plan.simulator import Simulation, simulate
from snugfit.trace.records import Layout, Operator, Storage, Trace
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


@st.composite
def tangled_steps(draw):
    """With several results an operator, weights, workspaces, and values held but not used."""
    rng = draw(st.randoms(use_true_random=False))
    count = draw(st.integers(2, 40))
    sizes, firsts, operators = [rng.randint(1, 4) for _ in range(3)], [None] * 3, []
    for index in range(count):
        recent = range(max(len(sizes) - 5, 0), len(sizes))
        reads = (
            *rng.sample(recent, rng.randint(0, 2)),
            *[rng.randrange(len(sizes))] * (index % 3 == 0),
        )
        if firsts[-1] is not None and rng.random() < 0.2:
            writes = (rng.choice([i for i in recent if firsts[i] is not None]),)
        else:
            writes = tuple(range(len(sizes), len(sizes) + rng.choice([1, 1, 2, 3])))
            sizes += [rng.randint(1, 12) for _ in writes]
            firsts += [index] * len(writes)
        results = rng.choice([writes] * 8 + [writes[:1], ()])
        seconds, workspace_bytes = rng.uniform(0.001, 0.1), rng.choice([0, 0, 5 * MIB])
        operators.append(Operator("forward", seconds, reads, writes, workspace_bytes, results))

    lasts = {i: index for index, op in enumerate(operators) for i in (*op.reads, *op.writes)}
    saved = {i: lasts[i] + rng.randint(1, 3) for i in range(3, len(sizes)) if rng.random() < 0.7}
    for forward in reversed(operators[:count]):
        reads = tuple(i for i in (*forward.reads, *forward.writes) if i in saved or i < 3)
        reads = tuple(i for i in reads if rng.random() < 0.8)
        lasts |= dict.fromkeys(reads, len(operators))
        operators.append(Operator("backward", 0.05, reads, (), rng.choice([0, 3 * MIB])))
    lasts |= {i: rng.randint(lasts[i], 2 * count - 1) for i in saved if rng.random() < 0.2}
    operators.append(Operator("update", 0.01, (), (0,)))
    storages = [
        Storage(mib * MIB, first, None if first is None else lasts[i], saved.get(i))
        for i, (mib, first) in enumerate(zip(sizes, firsts, strict=True))
    ]
    return Trace(tuple(operators), tuple(storages), draw(st.sampled_from([0, 1e-11])))


def follow(trace, rewritten):
    """Checks that each operator finds the state of each operand that it first had.

    It also checks that the rewritten trace, which moves are planned on, holds all that is present.
    """
    needs, states = [], {}
    for index, operator in enumerate(trace.operators):
        needs.append({(i, states[i]) for i in (*operator.reads, *operator.writes) if i in states})
        states |= dict.fromkeys(operator.writes, index)
    roots = {
        (storage, maker)
        for index in rewritten.recorded
        for storage, maker in needs[index]
        if maker not in rewritten.recorded or storage not in trace.operators[maker].results
    }

    def is_held(storage, maker, index):
        """By the program, before this operator."""
        writes = (storage in op.writes for op in trace.operators[maker + 1 : index])
        last_index = trace.storages[storage].last_index
        return (last_index is None or index <= last_index) and not any(writes)

    present = set()
    loads = build_graph(rewritten.trace).load_bytes
    for layer, index in enumerate(rewritten.step_layers):
        for maker, storage in rewritten.drops.get(layer, ()):
            assert maker in rewritten.recorded
            assert (
                not is_held(storage, maker, index)
                or trace.storages[storage].saved_only_from <= index
            )
            present.remove((storage, maker))
        recompute = rewritten.recomputes.get(layer)
        running = recompute.operator if recompute else index
        operator = trace.operators[running]
        assert needs[running] <= present
        assert not recompute or (operator.results and running in rewritten.recorded)
        if not recompute or recompute.consumes:
            present -= {need for need in needs[running] if need[0] in operator.writes}
        present |= {(i, running) for i in (operator.results if recompute else operator.writes)}
        assert sum(trace.storages[i].size_bytes for i, _ in present - roots) <= loads[layer]
        for storage, maker in () if recompute else present - roots:
            if trace.storages[storage].last_index == index and is_held(storage, maker, index):
                present.remove((storage, maker))

        planned = rewritten.trace.operators[layer]
        for life in map(rewritten.trace.storages.__getitem__, (*planned.reads, *planned.writes)):
            assert (life.first_index or 0) <= layer
            assert life.last_index is None or layer <= life.last_index


@settings(max_examples=250)
@given(
    steps | tangled_steps(),
    st.floats(0.2, 1),
    st.sampled_from([0, 0, 1e7, math.inf]),
    st.booleans(),
)
def test_every_operand_is_there_and_the_limit_is_kept(trace, share, allowed, is_grouped):
    planner = Planner(trace)
    machine = machine_with(int(share * planner.peak_bytes), allowed)
    groups = max(len(trace.operators) // 3, 1)
    with mock.patch.multiple(recompute, _MAX_UNGROUPED=0 if is_grouped else 1000, _GROUPS=groups):
        plan, outcome, within_limit, _ = planner.choose(machine)
    if plan.recomputation:
        follow(trace, plan.recomputation)
    assert plan.predicted is outcome
    simulated = dataclasses.astuple(simulate(trace, plan, machine))
    assert dataclasses.astuple(outcome) == pytest.approx(simulated, rel=1e-12)
    assert outcome.unplanned_reads == 0
    assert within_limit == (outcome.written_bytes <= allowed * outcome.step_seconds)


@settings(max_examples=60)
@given(steps | tangled_steps())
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


def test_cheap_operators_are_recomputed_and_dear_ones_kept():
    trace = training_step([(4, 0.001, 1, "plain"), (4, 0.1, 1, "plain")] * 20)
    rewritten = make_plan(trace, machine_with(24 * 4 * MIB)).recomputation
    assert {
        trace.operators[recompute.operator].seconds for recompute in rewritten.recomputes.values()
    } == {0.001}


def test_with_no_limit_the_drives_speed_decides():
    trace = training_step([(4, 0.01, 1, "plain")] * 40)

    def plan_at(speed):
        return make_plan(trace, machine_with(15 * 4 * MIB, math.inf, speed))

    assert plan_at(1e10).recomputation is None
    assert plan_at(1e7).splits == ()


def test_nothing_is_recomputed_from_a_root_that_has_changed():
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
def test_recomputations_do_not_fight_for_room_that_the_update_must_clear_anyway(count):
    """The update has 20 MiB for its state. What that sends out leaves 40 MiB for the chain."""
    chain = training_step([(2, 0.01, 1, "plain")] * 60)
    indexes = range(len(chain.storages), len(chain.storages) + count)
    updates = tuple(Operator("update", 0.001, (), (index,), 40 * MIB) for index in indexes)
    trace = Trace(chain.operators + updates, chain.storages + (Storage(2 * MIB),) * count)
    machine = machine_with(60 * MIB, speed=1e10)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes <= 1.05 * (2 * count - 16) * MIB
    assert outcome.step_seconds <= 1.8 + 0.65  # one more forward pass


def test_recomputations_do_not_fight_for_room_that_one_large_operator_must_clear_anyway():
    """It sends the 4 MiB of state out, whatever is dropped. So the chain may use those too."""
    chain = training_step([(2, 0.01, 1, "plain")] * 100)
    large = Operator("large", 0.001, (), (), 30 * MIB)
    update = Operator("update", 0.001, (), (len(chain.storages),))
    trace = Trace((*chain.operators, large, update), (*chain.storages, Storage(4 * MIB)))
    machine = machine_with(30 * MIB, speed=1e10)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes == 4 * MIB
    assert outcome.step_seconds <= 3 + 0.95  # less than one more forward pass


def recomputed(trace, room_mib):
    """The indexes of the operators, in a plan that writes nothing."""
    plan = make_plan(trace, machine_with(room_mib * MIB))
    assert plan.predicted.written_bytes == 0
    assert plan.predicted.peak_bytes <= room_mib * MIB
    return [recompute.operator for recompute in plan.recomputation.recomputes.values()]


def test_nothing_is_recomputed_twice_where_checkpoints_have_room():
    indexes = recomputed(training_step([(1, 0.01, 1, "plain")] * 100), 16)
    assert len(indexes) == len(set(indexes)) == 100 - 16


def test_a_very_deep_chain_fits_below_the_root_of_its_length():
    assert len(recomputed(recomputable_trace(100), 8)) <= 2.5 * 200


def test_a_long_step_is_planned_in_groups_and_recomputes_hardly_more_than_it_must():
    trace = recomputable_trace(4000)
    assert len(recomputed(trace, 1000)) <= 1.02 * 2 * 3000


def separate_values(costs, size_mib=None):
    """Each is made from nothing, and they are all held at once."""
    count, layout = len(costs), (Layout((1,), (1,), "float32"),)
    makers = [
        Operator(name, seconds, (), (index,), 0, (index,), result_layouts=layout)
        for index, (name, seconds) in enumerate(costs)
    ]
    users = [Operator("use", 1, (index,)) for index in reversed(range(count))]
    storages = [
        Storage(mib * MIB, index, 2 * count - index, index + 1)
        for index, mib in enumerate(size_mib or [1] * count)
    ]
    return Trace((*makers, Operator("turn", 1, workspace_bytes=MIB), *users), tuple(storages))


def test_a_drop_that_a_larger_one_makes_needless_is_given_back():
    trace = separate_values([("small", 0.001), ("large", 0.1), ("dear", 5)], [1, 8, 1])
    assert recomputed(trace, 9) == [1]


def test_one_lucky_timing_does_not_make_an_operator_cheap():
    trace = separate_values([("mm", 0.001), ("mm", 0.1), ("mm", 0.1), ("add", 0.01), ("last", 1)])
    assert recomputed(trace, 5) == [3]


@pytest.mark.parametrize(
    ("trace", "room_mib", "allowed"),
    [
        (recomputable_trace(80), 7, 0),
        (recomputable_trace(400), 60, math.inf),
        (training_trace(500), 200, math.inf),
    ],
    ids=["most recomputing", "several tries", "moves in many pieces"],
)
def test_planning_takes_no_more_memory_than_it_says(trace, room_mib, allowed):
    tracemalloc.start()
    try:
        make_plan(trace, machine_with(room_mib * MIB, allowed))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    said_bytes = planning_bytes(len(trace.operators), len(trace.storages))
    assert peak_bytes <= said_bytes
    assert peak_bytes > said_bytes / 16  # the bound allows for three plans at once, of any kind
