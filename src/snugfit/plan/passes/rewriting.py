"""Turns a schedule of drops and replays into a trace, so that moves can be planned around them."""

import dataclasses

from snugfit.plan.passes.lineage import Lineage, Value
from snugfit.plan.passes.recompute import DropSchedule
from snugfit.plan.records import Forget, Recomputation, Replay
from snugfit.trace.records import Operator, Storage, Trace


def rewrite(trace: Trace, lineage: Lineage, schedule: DropSchedule) -> Recomputation:
    runs = schedule.runs
    places = [index for index, run in enumerate(runs) if not run.is_replay]  # of the step's layers
    recorded = _ancestors(lineage, [v for values in schedule.drops.values() for v in values])
    kept_until = {  # a recorded call keeps its roots alive
        value.storage: value.needed_until
        for maker in recorded
        for value in lineage.inputs[maker]
        if not value.recomputable
    }

    def ending(index: int) -> int | None:
        last_index = trace.storages[index].last_index
        return None if last_index is None else places[max(last_index, kept_until.get(index, 0))]

    # For each life of a storage's bytes: the step's storage, and its first and last layers.
    sources = list(range(len(trace.storages)))
    firsts = [
        s.first_index if s.first_index is None else places[s.first_index] for s in trace.storages
    ]
    lasts = [ending(index) for index in sources]
    homes: list[int | None] = list(sources)
    lives: dict[Value, int] = {}  # where a value is, if not in the first life of its storage

    operators: list[Operator] = []
    replays, forgets = {}, {}
    for layer, run in enumerate(runs):
        for value in schedule.drops.get(layer, ()):
            lasts[lives.pop(value, value.storage)] = layer - 1
        if layer in schedule.drops:
            forgets[layer] = [Forget(v.maker or 0, v.storage) for v in schedule.drops[layer]]

        operator = trace.operators[run.operator]
        taken = {v.storage: lives.get(v, v.storage) for v in lineage.inputs[run.operator]}
        if not run.is_replay:
            reads = tuple(taken[index] for index in operator.reads)
            operators.append(
                operator if reads == operator.reads else dataclasses.replace(operator, reads=reads)
            )
            continue

        replays[layer] = Replay(run.operator, bool(run.consumed))
        consumed = {value.storage: lives.pop(value) for value in run.consumed}
        for value in run.made:
            life = lives[value] = consumed.get(value.storage, len(sources))
            if life == len(sources):
                sources.append(value.storage)
                firsts.append(layer)
                lasts.append(None)
                homes.append(None)
            if value.last_index >= run.layer:
                lasts[life], homes[life] = ending(value.storage), value.storage
            else:
                lasts[life] = len(runs) - 1
        unused = set(operator.writes) - {value.storage for value in run.made}
        workspace_bytes = sum(trace.storages[index].size_bytes for index in unused)
        restored_bytes = sum(v.size_bytes for v in run.made if v.last_index >= run.layer)
        if trace.restore_seconds_per_byte:
            workspace_bytes += restored_bytes
        operators.append(
            Operator(
                operator.name,
                operator.recompute_seconds + restored_bytes * trace.restore_seconds_per_byte,
                tuple(taken.values()),
                tuple(lives[value] for value in run.made),
                operator.workspace_bytes + workspace_bytes,
            )
        )

    storages = tuple(
        Storage(
            trace.storages[source].size_bytes, first, last, None, trace.storages[source].changing
        )
        for source, first, last in zip(sources, firsts, lasts, strict=True)
    )
    step_layers = [run.layer for run in runs]
    rewritten = Trace(tuple(operators), storages)
    return Recomputation(rewritten, step_layers, homes, replays, forgets, frozenset(recorded))


def _ancestors(lineage: Lineage, dropped: list[Value]) -> set[int]:
    """The layers that these values come from, back to the roots.

    The plan replays only some. With the rest on the tape too, a value that the program frees or
    changes sooner than planned need not be kept for what depends on it.
    """
    makers: set[int] = set()
    while dropped:
        value = dropped.pop()
        if value.recomputable and value.maker is not None and value.maker not in makers:
            makers.add(value.maker)
            dropped += lineage.inputs[value.maker]
    return makers
