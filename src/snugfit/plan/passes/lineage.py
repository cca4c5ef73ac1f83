"""Which operator made each state of each storage, and which states can be recomputed."""

from dataclasses import dataclass, field

from snugfit.trace.records import Trace


@dataclass(slots=True, eq=False)
class Value:
    """One state of a storage: from a write to the next write, or to its end."""

    index: int
    storage: int
    size_bytes: int
    maker: int | None  # the layer that wrote it. None if the step did not
    last_index: int  # through which the storage holds it
    overwritten: bool = False
    uses: list[int] = field(default_factory=list)  # the layers that take it
    recomputable: bool = False  # if not it is a root: a replay that needs it keeps it alive
    droppable_from: int | None = None
    # The last layer at which it, or something that can be dropped and comes from it, is used.
    needed_until: int = -1
    children: list["Value"] = field(default_factory=list)  # the recomputable ones


@dataclass(frozen=True)
class Lineage:
    values: list[Value]
    inputs: list[list[Value]]  # of each layer
    outputs: list[list[Value]]  # of each layer: those that a replay gives


def trace_lineage(trace: Trace) -> Lineage:
    layers = len(trace.operators)
    values: list[Value] = []
    current: dict[int, Value] = {}
    inputs: list[list[Value]] = []
    outputs: list[list[Value]] = []

    def begin(index: int, maker: int | None) -> Value:
        storage = trace.storages[index]
        last_index = layers if storage.last_index is None else storage.last_index
        values.append(Value(len(values), index, storage.size_bytes, maker, last_index))
        current[index] = values[-1]
        return values[-1]

    for layer, operator in enumerate(trace.operators):
        changed = [
            index
            for index in operator.writes
            if index in current or trace.storages[index].first_index != layer
        ]
        taken = [
            current.get(i) or begin(i, None) for i in dict.fromkeys((*operator.reads, *changed))
        ]
        for value in taken:
            value.uses.append(layer)
            if value.storage in changed:
                value.last_index, value.overwritten = layer, True
        made = [begin(index, layer) for index in dict.fromkeys(operator.writes)]
        inputs.append(taken)
        outputs.append([value for value in made if value.storage in operator.results])

    for value in current.values():
        storage = trace.storages[value.storage]
        if storage.last_index is not None and storage.saved_only_from is not None:
            value.droppable_from = max(storage.saved_only_from, (value.maker or 0) + 1)

    _spread_needs(inputs, outputs)
    for taken, made in zip(inputs, outputs, strict=True):
        if not _is_worth_recording(taken, made):
            made.clear()
        for value in made:
            value.recomputable = True
            for parent in taken:
                parent.children.append(value)
    for value in values:
        value.needed_until = -1
        if not value.recomputable:
            value.droppable_from = None
    _spread_needs(inputs, outputs)
    return Lineage(values, inputs, outputs)


def _is_worth_recording(taken: list[Value], made: list[Value]) -> bool:
    """Its roots must stay as they are while a replay may need them, and take less than it gives."""
    until = max((value.needed_until for value in made), default=-1)
    ending = [value for value in taken if not value.recomputable and value.last_index < until]
    if until < 0 or any(value.overwritten for value in ending):
        return False
    return sum(value.size_bytes for value in ending) < sum(value.size_bytes for value in made)


def _spread_needs(inputs: list[list[Value]], outputs: list[list[Value]]) -> None:
    for taken, made in zip(reversed(inputs), reversed(outputs), strict=True):
        until = -1
        for value in made:
            if value.droppable_from is not None:
                value.needed_until = max(value.needed_until, value.last_index)
            until = max(until, value.needed_until)
        for value in taken:
            value.needed_until = max(value.needed_until, until)
