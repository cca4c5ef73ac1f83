import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.bounds import min_written_bytes
from benchmarks.planning import training_trace
from snugfit.plan.graph import build_graph
from snugfit.plan.planner import make_plan
from snugfit.plan.records import GpuModel, Machine, Move, Plan
from snugfit.plan.simulator import simulate
from snugfit.trace.records import Operator, Storage, Trace
from snugfit.units import KIB, MIB


@st.composite
def traces(draw):
    layers = draw(st.integers(1, 30))
    reads, writes = [[] for _ in range(layers)], [[] for _ in range(layers)]
    storages = []
    for index in range(draw(st.integers(1, 25))):
        uses = sorted(draw(st.sets(st.integers(0, layers - 1), min_size=1, max_size=4)))
        first = uses[0] if draw(st.booleans()) else None
        last = draw(st.none() | st.integers(uses[-1], layers - 1))
        storages.append(Storage(draw(st.integers(1, 400)) * 64 * KIB, first, last))
        for layer in uses:
            (writes if layer == first or draw(st.booleans()) else reads)[layer].append(index)
    operators = [
        Operator("op", draw(st.floats(0, 0.1)), tuple(r), tuple(w), draw(st.integers(0, 4)) * MIB)
        for r, w in zip(reads, writes, strict=True)
    ]
    return Trace(tuple(operators), tuple(storages))


def largest_operator_bytes(trace):
    return max(
        op.workspace_bytes
        + sum(trace.storages[index].size_bytes for index in {*op.reads, *op.writes})
        for op in trace.operators
    )


def peak_bytes(trace):
    return int(build_graph(trace).load_bytes.max())


@settings(max_examples=300)
@given(
    traces(),
    st.floats(0, 1),
    st.sampled_from([4e7, 1e9]),
    st.sampled_from([0, 8 * MIB]),
    st.booleans(),
    st.sampled_from([None, GpuModel(1e11)]),
)
def test_a_plan_fits_wherever_the_largest_operator_does(
    trace, share, speed, reservation, whole, gpu
):
    least = largest_operator_bytes(trace)
    room = least + int(share * (peak_bytes(trace) - least))
    machine = Machine(room, speed, speed, reservation_bytes=reservation, gpu=gpu)
    plan = make_plan(trace, machine, whole_tensors=whole)
    outcome = simulate(trace, plan, machine)
    assert outcome.peak_bytes <= room
    assert outcome.unplanned_reads == 0
    assert outcome.written_bytes >= min_written_bytes(trace, room) - KIB
    for move in plan.splits:
        size_bytes = trace.storages[move.storage].size_bytes
        assert move.stop_bytes == size_bytes or (not whole and move.stop_bytes % (2 * MIB) == 0)


@given(traces())
def test_the_graph_and_the_simulator_agree_on_the_peak(trace):
    machine = Machine(peak_bytes(trace), 1e9, 1e9)
    assert make_plan(trace, machine) == Plan()
    assert (
        simulate(trace, Plan(), dataclasses.replace(machine, room_bytes=0)).peak_bytes
        == machine.room_bytes
    )


@pytest.mark.parametrize("share", [0.15, 0.3, 0.6])
@pytest.mark.parametrize("speed", [250e6, 3e9])
def test_writes_are_near_the_lower_bound(share, speed):
    trace = training_trace(120)
    machine = Machine(int(share * peak_bytes(trace)), speed, speed, reservation_bytes=8 * MIB)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.written_bytes <= 1.15 * min_written_bytes(trace, machine.room_bytes)


def test_a_fast_drive_is_hidden_behind_compute():
    trace = training_trace(120)
    machine = Machine(peak_bytes(trace) // 4, 5e9, 5e9)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert outcome.read_bytes / 5e9 > 0.1 * outcome.step_seconds
    assert outcome.stall_seconds < 0.01 * outcome.step_seconds


def one_idle_tensor(workspaces):
    operators = [Operator("op", 1, workspace_bytes=size) for size in workspaces]
    ends = Operator("make", 1, writes=(0,)), Operator("use", 1, reads=(0,))
    return Trace((ends[0], *operators, ends[1]), (Storage(100 * MIB, 0, len(operators) + 1),))


def test_only_the_deficit_moves():
    trace, machine = one_idle_tensor([0, 9 * MIB, 0]), Machine(100 * MIB, 1e9, 1e9)
    assert make_plan(trace, machine) == Plan((Move(1, 0, 0, 10 * MIB),), (Move(3, 0, 0, 10 * MIB),))
    assert make_plan(trace, machine, whole_tensors=True).splits == (Move(1, 0, 0, 100 * MIB),)


def test_on_a_gpu_a_part_moves_only_where_its_copies_have_room():
    trace = one_idle_tensor([0, 109 * MIB, 0])
    machine = Machine(200 * MIB, 1e9, 1e9, gpu=GpuModel(1e11))
    plan = make_plan(trace, machine)
    assert plan.splits == (Move(1, 0, 0, 10 * MIB),)
    assert simulate(trace, plan, machine).peak_bytes == 199 * MIB

    trace, tighter = (
        one_idle_tensor([0, 59 * MIB, 0]),
        dataclasses.replace(machine, room_bytes=150 * MIB),
    )
    assert make_plan(trace, tighter).splits == (Move(1, 0, 0, 100 * MIB),)
    assert simulate(trace, plan, tighter).peak_bytes == 190 * MIB


def test_the_reservation_turns_a_tiny_deficit_into_an_efficient_move():
    machine = Machine(100 * MIB, 1e9, 1e9, frame_bytes=4 * KIB, reservation_bytes=MIB)
    [move] = make_plan(one_idle_tensor([0, 4 * KIB, 0]), machine).splits
    assert move.stop_bytes == MIB + 4 * KIB


def test_unchanging_weights_leave_before_anything_is_written():
    operators = (
        Operator("make", 1, reads=(1,), writes=(0,)),
        Operator("large", 1, workspace_bytes=50 * MIB),
        Operator("use weight", 1, reads=(1,)),
        Operator("use", 1, reads=(0,)),
    )
    trace = Trace(operators, (Storage(50 * MIB, 0, 3), Storage(50 * MIB)))
    machine = Machine(100 * MIB, 1e12, 1e12)
    outcome = simulate(trace, make_plan(trace, machine), machine)
    assert (outcome.written_bytes, outcome.read_bytes) == (0, 50 * MIB)
