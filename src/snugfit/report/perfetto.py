"""A step's timeline in Chrome's JSON trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from typing import Any

from snugfit.plan.records import TracedStep
from snugfit.plan.timeline import Holdings, Timeline, play_through
from snugfit.report.run import Run
from snugfit.units import MIB

Event = dict[str, Any]

_SOURCE = (
    "The operators' names, order and durations, and the tensors' sizes, were measured in one "
    "step. Start times, replays, transfers, waits and memory are its plan, as simulated."
)

_OPERATORS = "operators (measured durations)"
_REPLAYS = "replays (planned)"
_WAITS = "waits (simulated)"
_WRITES = "swap out (planned)"
_READS = "swap in (planned)"
_REREADS = "read again (planned)"
_TRACKS = _OPERATORS, _REPLAYS, _WAITS, _WRITES, _READS, _REREADS

_COUNTERS = "kept", "workspace", "to read again", "swapped", "to recompute"  # as in `Holdings`

# A process's id is followed by those of its threads, which are the tracks.
_HOST, _GPU = 10, 20


def render_trace(run: Run) -> Iterator[str]:
    yield '{"traceEvents":['
    separator = "\n"
    for process, name, step, budget_bytes in (
        (_HOST, "CPU", run.step, run.stats.budget_bytes),
        (_GPU, "GPU", run.gpu_step, run.stats.gpu_budget_bytes),
    ):
        for event in _events(process, name, step, budget_bytes) if step else ():
            yield separator + json.dumps({"pid": process, **event}, separators=(",", ":"))
            separator = ",\n"
    yield f'\n],"displayTimeUnit":"ms","otherData":{json.dumps({"source": _SOURCE})}}}\n'


def _events(process: int, name: str, step: TracedStep, budget_bytes: int) -> Iterator[Event]:
    threads = {track: process + 1 + index for index, track in enumerate(_TRACKS)}
    kind = "a planned step, as simulated" if step.plan else "a traced step, in ample memory"
    yield {"ph": "M", "name": "process_name", "args": {"name": f"{name}: {kind}"}}
    for track, thread in threads.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": track}}
    timeline = play_through(step)
    ends = dict.fromkeys(_TRACKS, 0)
    for track, label, start, seconds, args in _slices(timeline):
        # Slices on a track may not overlap, even by a rounding error.
        first = max(_nanoseconds(start), ends[track])
        ends[track] = last = max(_nanoseconds(start + seconds) - 1, first)
        times = {"ts": first / 1000, "dur": (last - first) / 1000}
        yield {"ph": "X", "name": label, "tid": threads[track], **times, "args": args}
    yield from _counters(timeline, step.fixed_bytes, budget_bytes)


def _slices(timeline: Timeline) -> Iterator[tuple[str, str, float, float, dict[str, object]]]:
    for moment in timeline.moments:
        args: dict[str, object] = {"operator": moment.operator_index}
        if (waited := moment.started_at - moment.issued_at) > 1e-6:
            yield _WAITS, f"wait for {moment.name}", moment.issued_at, waited, args
        track = _REPLAYS if moment.is_recomputed else _OPERATORS
        args = args | {"tiled": True} if moment.is_tiled else args
        yield track, moment.name, moment.started_at, moment.seconds, args
    for one in timeline.transfers:
        track = _WRITES if one.leaves else _REREADS if one.is_unchanging else _READS
        label = "write" if one.leaves else "read"
        args = {"storage": one.storage, "bytes": one.size_bytes}
        yield track, label, one.started_at, one.seconds, args


def _counters(timeline: Timeline, fixed_bytes: int, budget_bytes: int) -> Iterator[Event]:
    """In MiB, whenever they change, and at both ends so that they span the step."""

    def values(holdings: Holdings) -> dict[str, int]:
        totals = {"budget": budget_bytes, "in memory": fixed_bytes + holdings.resident_bytes}
        return totals | dict(zip(_COUNTERS, holdings, strict=True))

    def counter(name: str, at: float, size_bytes: int) -> Event:
        args = {"MiB": round(size_bytes / MIB, 3)}
        return {"ph": "C", "name": name, "ts": _nanoseconds(at) / 1000, "args": args}

    latest: dict[str, int] = {}
    for moment in timeline.moments:
        for name, size_bytes in values(moment.holdings).items():
            if latest.get(name) != size_bytes:
                latest[name] = size_bytes
                yield counter(name, moment.started_at, size_bytes)
    for name, size_bytes in latest.items():
        yield counter(name, timeline.simulation.step_seconds, size_bytes)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
