"""A plan, laid out as the table that the executor follows."""

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.planning import recomputable_trace
from snugfit.plan.graph import build_graph
from snugfit.plan.planner import make_plan
from snugfit.plan.program import Drop, Recompute, compile_program, places_of
from snugfit.plan.records import Machine
from snugfit.trace.recording import Anchor, Guard


def test_sums_of_gradients_have_no_position():
    names = "mm", "add_", "mm", "add", "add_", "mm"
    guards = [Guard(name, False, index > 1) for index, name in enumerate(names)]
    assert places_of(guards) == [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (3, 0)]


@given(st.integers(20, 60), st.floats(0.6, 0.9))
def test_whatever_is_dropped_or_recomputed_has_been_recorded_before(depth, share):
    trace = recomputable_trace(depth)
    room_bytes = int(share * build_graph(trace).load_bytes.max())
    plan = make_plan(trace, Machine(room_bytes, 1e8, 1e8, allowed_bytes_per_second=0))
    guards = [Guard(operator.name, True, False) for operator in trace.operators]
    anchors = [Anchor(storage.first_index or 0, 0) for storage in trace.storages]
    table = compile_program(trace, anchors, guards, plan).table

    actions = [(at, action) for at, row in enumerate(table) for action in row.before]
    recomputes = [action for _, action in actions if isinstance(action, Recompute)]
    assert len(recomputes) == len(plan.recomputation.recomputes) > 0
    for at, action in actions:
        assert not table[at].is_plain
        if isinstance(action, Drop | Recompute):
            assert action.position < at
            assert table[action.position].records
    assert sum(row.records for row in table) <= len(plan.recomputation.recorded)
