"""Writes a step's recomputations out as a trace, so that moves can be planned around them."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from snugfit.plan.passes.lineage import Lineage
from snugfit.plan.records import PlannedDrop, PlannedRecompute, Recomputation
from snugfit.trace.records import Operator, Storage, Trace


def rewrite(
    trace: Trace,
    lineage: Lineage,
    seconds: Sequence[float],
    runs: Sequence[tuple[int, int]],
    abandoned: Collection[int],
) -> Recomputation:
    """Each of `runs` is the index of an operator, and of one to recompute before it, in order.

    A recomputation's outputs are dropped after their last use before it. The `abandoned` values are
    dropped after their last use of all.
    """
    return _Rewriter(trace, lineage, seconds, abandoned).rewrite(runs)


class _Rewriter:
    """A life is one stay of a value in memory. It becomes a storage of the rewritten trace.

    A storage's first life keeps the storage's index. Layers are those of the rewritten trace.
    """

    def __init__(
        self, trace: Trace, lineage: Lineage, seconds: Sequence[float], abandoned: Collection[int]
    ) -> None:
        self._trace, self._lineage = trace, lineage
        self._seconds, self._abandoned = seconds, abandoned
        self._operators: list[Operator] = []
        self._layers: list[int] = []  # of the step's own operators so far
        self._recomputes: dict[int, PlannedRecompute] = {}
        self._planned_drops: defaultdict[int, list[PlannedDrop]] = defaultdict(list)
        self._dropped: list[int] = []
        self._lives: dict[int, int] = {}  # by value: its life, if that is not its storage's first

        # By life:
        self._homes: list[int | None] = [*lineage.storages[: len(trace.storages)]]
        self._sources = lineage.storages[: len(trace.storages)]
        self._last_uses = [-1] * len(trace.storages)
        self._first_layers: list[int] = []  # of the later lives
        self._last_layers: dict[int, int] = {}  # of those that end before the program frees them

    def rewrite(self, runs: Sequence[tuple[int, int]]) -> Recomputation:
        operators, lives, last_uses = self._operators, self._lives, self._last_uses
        step_layers: list[int] = []
        pending = list(zip(reversed(runs), self._last_readers(runs), strict=True))
        for index, operator in enumerate(self._trace.operators):
            while pending and pending[-1][0][0] == index:
                (_, recomputed), may_consume = pending.pop()
                self._recompute(recomputed, may_consume)
                step_layers.append(index)
            if not lives.keys().isdisjoint(operator.reads):
                reads = tuple([lives.get(storage, storage) for storage in operator.reads])
                operator = dataclasses.replace(operator, reads=reads)
            layer = len(operators)
            for life in operator.reads:
                last_uses[life] = layer
            operators.append(operator)
            self._layers.append(layer)
            step_layers.append(index)
        for value in {*lives, *self._abandoned}:
            self._end_life(value, len(self._layers))

        # Only some of the ancestors are recomputed. With the rest recorded too, a value that the
        # program frees or changes sooner than planned need not be kept for what depends on it.
        recorded = frozenset(self._lineage.ancestors(self._dropped))
        rewritten = Trace(tuple(operators), self._storages(recorded))
        drops = {
            layer: tuple(sorted(self._planned_drops.pop(layer)))
            for layer in sorted(self._planned_drops)
        }
        return Recomputation(rewritten, step_layers, self._homes, self._recomputes, drops, recorded)

    def _last_readers(self, runs: Sequence[tuple[int, int]]) -> list[bool]:
        """For each run, last first: whether no later one reads what it changes in place."""
        lineage, count = self._lineage, len(self._trace.storages)
        needed: set[int] = set()  # overwritten values
        found = []
        for _, index in reversed(runs):
            needed.difference_update(lineage.outputs[index])
            taken = [value for value in lineage.inputs[index] if value >= count]
            changed = [value for value in taken if lineage.last_indexes[value] == index]
            found.append(bool(changed) and needed.isdisjoint(changed))
            needed.update(taken)
        return found

    def _recompute(self, index: int, may_consume: bool) -> None:
        lineage, lives, last_uses = self._lineage, self._lives, self._last_uses
        storages, sizes, last_indexes = lineage.storages, lineage.sizes, lineage.last_indexes
        operator, layer, now = self._trace.operators[index], len(self._operators), len(self._layers)
        reads = tuple([lives.get(value, storages[value]) for value in lineage.inputs[index]])
        for life in reads:
            last_uses[life] = layer
        made = [
            value
            for value in lineage.outputs[index]
            if now >= lineage.droppable_from.get(value, last_indexes[value] + 1)
        ]
        consumed: dict[int, int] = {}  # by storage: the life that goes on
        if may_consume and len(made) == len(operator.writes):
            changed = [v for v in lineage.inputs[index] if storages[v] in operator.writes]
            consumed = {storages[value]: lives.pop(value) for value in changed}

        writes = []
        scratch_bytes, restored_bytes = sum(map(sizes.__getitem__, set(operator.writes))), 0
        for value in made:
            self._end_life(value, now)
            life = lives[value] = consumed.get(storages[value], len(self._sources))
            if life == len(self._sources):
                self._sources.append(storages[value])
                self._first_layers.append(layer)
                self._homes.append(None)
                last_uses.append(layer)
            if now <= last_indexes[value]:
                self._homes[life] = value
                restored_bytes += sizes[value]
            scratch_bytes -= sizes[value]
            writes.append(life)

        copy_seconds = restored_bytes * self._trace.restore_seconds_per_byte
        scratch_bytes += max(operator.workspace_bytes, 0) + (restored_bytes if copy_seconds else 0)
        seconds = self._seconds[index] + copy_seconds
        self._recomputes[layer] = PlannedRecompute(index, bool(consumed))
        self._operators.append(
            Operator(operator.name, seconds, reads, tuple(writes), scratch_bytes)
        )

    def _end_life(self, value: int, now: int) -> None:
        """Drops the value after its last use, unless the program has freed it before `now`."""
        lineage = self._lineage
        life, last_index = self._lives.get(value, value), lineage.last_indexes[value]
        if value in self._lives and self._homes[life] is None:  # a temporary
            layer = self._last_uses[life] + 1
        elif now <= last_index or value in self._abandoned:
            earliest = self._layers[lineage.droppable_from[value] - 1]
            layer = max(self._last_uses[life], earliest) + 1
            if now > last_index and layer > self._layers[last_index]:
                return
        else:
            return
        maker = lineage.makers[value]
        assert maker is not None
        self._last_layers[life] = layer - 1
        self._planned_drops[layer].append(PlannedDrop(maker, lineage.storages[value]))
        self._dropped.append(value)

    def _storages(self, recorded: frozenset[int]) -> tuple[Storage, ...]:
        lineage, layers, own = self._lineage, self._layers, self._trace.storages
        kept_until = {
            value: lineage.kept_until[value]
            for index in (recorded if lineage.kept_until else ())
            for value in lineage.inputs[index]
            if value in lineage.kept_until
        }
        storages = []
        for life, source in enumerate(self._sources):
            storage = own[source]
            first, last = storage.first_index, self._last_layers.get(life)
            if life != source:
                first = self._first_layers[life - len(own)]
            elif first is not None:
                first = layers[first]
            if last is None and storage.last_index is not None:
                last = layers[kept_until.get(source, storage.last_index)]
            if first != storage.first_index or last != storage.last_index:
                storage = Storage(
                    storage.size_bytes, first, last, None, storage.changing, storage.in_file
                )
            storages.append(storage)
        return tuple(storages)
