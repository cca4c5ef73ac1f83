"""Which operator made each value, and which values can be dropped and recomputed.

A value is one state of a storage, from a write to the next write or to the storage's end. A
storage's last value has the storage's own index, and the overwritten ones are numbered after all
the storages. So most operators' `reads` already name their inputs.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from snugfit.trace.records import Trace


@dataclass(frozen=True)
class Lineage:
    """A value that cannot be recomputed is a root. A recorded operator keeps its roots alive."""

    # By value:
    storages: list[int]
    sizes: list[int]
    last_indexes: list[int]  # the last operator through which the storage holds it
    makers: list[int | None]  # None for a root
    droppable_from: dict[int, int]  # only for the values that can be dropped
    kept_until: dict[int, int]  # only for the roots that recomputing keeps past their last index

    # By operator:
    inputs: list[tuple[int, ...]]
    outputs: list[tuple[int, ...]]  # empty if it is never recomputed

    def is_overwritten(self, value: int) -> bool:
        return self.storages[value] != value

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """The operators that these values come from, back to the roots."""
        found: set[int] = set()
        pending = list(values)
        while pending:
            maker = self.makers[pending.pop()]
            if maker is not None and maker not in found:
                found.add(maker)
                pending += self.inputs[maker]
        return found


def trace_lineage(trace: Trace) -> Lineage:
    lineage = _name_values(trace)
    inputs, outputs, makers = lineage.inputs, lineage.outputs, lineage.makers
    sizes, last_indexes = lineage.sizes, lineage.last_indexes
    for index, made in enumerate(outputs):
        for value in made:
            storage = trace.storages[lineage.storages[value]]
            if storage.saved_only_from is None or storage.last_index is None:
                continue
            first = max(storage.saved_only_from, index + 1)
            if first <= storage.last_index and not lineage.is_overwritten(value):
                lineage.droppable_from[value] = first

    # An operator is worth recording if its roots stay as they are while it may be needed, and
    # those that it alone keeps alive take less room than it gives.
    for index, until in reversed(_needed_until(lineage)):
        ending = [v for v in inputs[index] if makers[v] is None and last_indexes[v] < until]
        if ending and (
            any(map(lineage.is_overwritten, ending))
            or sum(sizes[v] for v in ending) >= sum(sizes[v] for v in outputs[index])
        ):
            continue
        for value in outputs[index]:
            makers[value] = index
    for index, made in enumerate(outputs):
        if made and makers[made[0]] is None:
            outputs[index] = ()
            for value in made:
                lineage.droppable_from.pop(value, None)

    for index, until in _needed_until(lineage):
        for value in inputs[index]:
            if makers[value] is None and until > lineage.kept_until.get(value, last_indexes[value]):
                lineage.kept_until[value] = until
    return lineage


def _name_values(trace: Trace) -> Lineage:
    """With every result as an output, and no makers yet."""
    count = len(trace.operators)
    storages = list(range(len(trace.storages)))
    sizes = [storage.size_bytes for storage in trace.storages]
    last_indexes = [count if s.last_index is None else s.last_index for s in trace.storages]
    inputs: list[tuple[int, ...]] = [()] * count
    outputs = inputs.copy()
    earlier: dict[int, int] = {}  # by storage: its value here, if that is overwritten later
    for index in reversed(range(count)):
        operator = trace.operators[index]
        taken, made = operator.reads, operator.results
        if len(made) > 1 or not earlier.keys().isdisjoint(made):
            made = tuple([earlier.get(storage, storage) for storage in dict.fromkeys(made)])
        for storage in operator.writes:
            if trace.storages[storage].first_index != index:
                taken += (storage,)
                earlier[storage] = len(storages)
                storages.append(storage)
                sizes.append(sizes[storage])
                last_indexes.append(index)
        if made:
            if len(taken) > 1 or not earlier.keys().isdisjoint(taken):
                taken = tuple([earlier.get(storage, storage) for storage in dict.fromkeys(taken)])
            inputs[index], outputs[index] = taken, made
    return Lineage(storages, sizes, last_indexes, [None] * len(sizes), {}, {}, inputs, outputs)


def _needed_until(lineage: Lineage) -> list[tuple[int, int]]:
    """Each operator that a droppable value comes from, latest first, and how long that lasts."""
    needed = [-1] * len(lineage.sizes)
    for value in lineage.droppable_from:
        needed[value] = lineage.last_indexes[value]
    found = []
    for index in reversed(range(len(lineage.outputs))):
        made = lineage.outputs[index]
        if made and (until := max(map(needed.__getitem__, made))) >= 0:
            found.append((index, until))
            for value in lineage.inputs[index]:
                if needed[value] < until:
                    needed[value] = until
    return found
