"""A GPU in the simulator, on traces that are recorded on the CPU. Nothing here runs on a GPU."""

import bisect
import dataclasses
import functools
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

from snugfit.plan.graph import build_graph
from snugfit.plan.passes.swap import plan_moves
from snugfit.plan.planner import make_plan
from snugfit.plan.records import GpuModel, Machine, Move, Plan
from snugfit.plan.simulator import simulate
from snugfit.trace.records import Operator, Trace
from snugfit.units import MIB

# What a small card sustains: an operator takes the longest of its arithmetic, its traffic and its
# launch. The links are at about 80% of their signalling rates.
FLOPS, MEMORY_BYTES_PER_SECOND, LAUNCH_SECONDS = 4e12, 250e9, 5e-5
LINKS = {"PCIe 3 x4": 3.2e9, "PCIe 3 x16": 12.5e9}
SHARES = {"1/2": 1 / 2, "1/4": 1 / 4}

OFFLOADER = "whole-tensor offload"

# The offloader of `offloader.py` has 192 MiB for both. Here it gets whichever serve it best.
_WINDOWS_MIB, _KEPT_MIB = (0, 24, 48, 96, 192, 384, 768), (0, 96, 192)
_SMALLEST_BYTES = MIB // 2


def simulated_cards(workload: str) -> list[dict]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return compare(process.submit(record_trace, workload).result())


def compare(trace: Trace) -> list[dict]:
    """For each link and share of the peak, the seconds of each planner. None if it does not fit."""
    planners = {
        "snugfit": make_plan,
        "whole tensors": functools.partial(make_plan, whole_tensors=True),
        "no recomputing": plan_moves,
        OFFLOADER: _offload,
    }
    peak_bytes, records = int(build_graph(trace).load_bytes.max()), []
    for label, share in SHARES.items():
        for link, speed in LINKS.items():
            room_bytes = int(share * peak_bytes)
            card = GpuModel(MEMORY_BYTES_PER_SECOND / 2)
            machine = Machine(room_bytes, speed, speed, reservation_bytes=8 * MIB, gpu=card)
            seconds = {
                name: _seconds(trace, planner(trace, machine), machine)
                for name, planner in planners.items()
            }
            seconds["plain"] = sum(operator.seconds for operator in trace.operators)
            records.append({"share": label, "link": link, "room_bytes": room_bytes} | seconds)
    return records


def record_trace(workload_name: str) -> Trace:
    """A steady step, with the modelled card's times."""
    import snugfit
    from benchmarks.workloads import WORKLOADS
    from snugfit.memory.manager import Tuning

    traces = []
    # A GPU has no zero pages. A default mock would keep every result alive.
    mock.patch("snugfit.memory.cpu.backend.release_zero_pages", lambda *_: 0).start()  # noqa: PT008
    runtime = snugfit.Runtime("8GiB")
    runtime._tuning = Tuning(
        on_recording=lambda step: traces.append(step.to_trace()[0]), dry_run=True, cools=False
    )
    with runtime:
        workload = WORKLOADS[workload_name]()
        for _ in range(2):
            with runtime.step():
                workload.step()
    trace, operators = traces[-1], []
    for operator in trace.operators:
        touched_bytes = sum(trace.storages[i].size_bytes for i in operator.reads + operator.writes)
        seconds = max(
            _flops(operator) / FLOPS, touched_bytes / MEMORY_BYTES_PER_SECOND, LAUNCH_SECONDS
        )
        changes = {"seconds": seconds, "tileable": False, "kernel_seconds": None, "cut": None}
        operators.append(dataclasses.replace(operator, **changes))
    return Trace(tuple(operators), trace.storages, 2 / MEMORY_BYTES_PER_SECOND)


def _flops(operator: Operator) -> int:
    """Of products, convolutions and attention. Other operators are bound by memory."""
    operands = [layout.shape for layout in operator.operand_layouts]
    results = [layout.shape for layout in operator.result_layouts]
    if operator.name in ("mm", "addmm", "bmm", "baddbmm"):
        return 2 * math.prod(results[0]) * operands[-1][-2]
    if operator.name == "convolution":
        return 2 * math.prod(results[0]) * math.prod(operands[1][1:])
    if operator.name == "convolution_backward":
        gradients = sum(len(shape) > 1 for shape in results)  # the bias's is only a sum
        return 2 * gradients * math.prod(operands[0]) * math.prod(operands[2][1:])
    if "flash_attention" in operator.name:  # two products forward, and five backward
        return (10 if "backward" in operator.name else 4) * math.prod(operands[0]) * operands[0][-2]
    return 0


def _seconds(trace: Trace, plan: Plan, machine: Machine) -> float | None:
    simulation = simulate(trace, plan, machine)
    return simulation.step_seconds if simulation.peak_bytes <= machine.room_bytes else None


def _offload(trace: Trace, machine: Machine) -> Plan:
    """Every saved activation leaves whole, and a window of them is prefetched in reverse order."""
    turn = next(i for i, operator in enumerate(trace.operators) if "backward" in operator.name)
    saved = [
        interval
        for interval in build_graph(trace).intervals.rows()
        if interval.start <= turn < interval.stop < len(trace.operators)
        and interval.needed_again
        and interval.size_bytes >= _SMALLEST_BYTES
        and trace.storages[interval.storage].first_index is not None
    ]
    saved.sort(key=lambda interval: interval.stop)
    totals = [0]
    for interval in saved:
        totals.append(totals[-1] + interval.size_bytes)

    def plan(window_bytes: int, kept_bytes: int) -> Plan:
        """The last ones saved are needed before their write has begun, and so are kept."""
        splits, merges = [], []
        for index in range(bisect.bisect_right(totals, kept_bytes) - 1, len(saved)):
            interval, ahead = saved[index], bisect.bisect_left(totals, totals[index] - window_bytes)
            layer = saved[ahead].stop if ahead or index == 0 else turn + 1
            splits.append(Move(interval.start, interval.storage, 0, interval.size_bytes))
            merges.append(Move(layer, interval.storage, 0, interval.size_bytes))
        return Plan(tuple(splits), tuple(merges))

    plans = [plan(window * MIB, kept * MIB) for window in _WINDOWS_MIB for kept in _KEPT_MIB]
    return min(plans, key=lambda plan: _seconds(trace, plan, machine) or math.inf)
