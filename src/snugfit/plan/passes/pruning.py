"""Gives back the drops that later ones have made needless."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from snugfit.plan.passes.lineage import Lineage
from snugfit.plan.passes.timetable import Run, Timetable


def prune(table: Timetable, lineage: Lineage, seconds: Sequence[float]) -> None:
    """Removes each recomputation whose outputs there is room to keep, the dearest a byte first."""
    tightest = int(table.excess.argmax())
    spare_bytes = -int(table.excess[tightest])

    def may_stay(value: int, slot: int, earlier: int) -> bool:
        """A quick test. `earlier` is the slot that would make it instead, or -1."""
        if earlier < table.ends[value] <= slot:  # the program frees it in between
            return False
        is_large = lineage.sizes[value] > spare_bytes
        return not (is_large and table.gap(value, slot)[0] <= tightest < slot)

    runs = table.runs()
    runs.sort(key=lambda run: -seconds[run[1]] / (lineage.sizes[lineage.outputs[run[1]][0]] or 1))
    for slot, index in runs:
        if slot in (slots := table.slots[index]):
            earlier = slots[slots.index(slot) - 1] if slot != slots[0] else -1
            for value in _used_outputs(table, lineage, (slot, index)):
                if not may_stay(value, slot, earlier):
                    break
            else:
                table.change((), _with_suppliers(table, lineage, (slot, index)))


def _used_outputs(
    table: Timetable, lineage: Lineage, run: Run, removed: Sequence[Run] = ()
) -> list[int]:
    """The outputs that anything but the removed runs takes from this run."""
    slot, index = run
    slots = table.slots[index]
    stop = slots[bisect_right(slots, slot)] if slot != slots[-1] else len(table.excess)
    used = []
    for value in lineage.outputs[index]:
        uses = table.uses.get(value, ())
        count = bisect_left(uses, stop) - bisect_left(uses, slot)
        if removed:
            count -= sum(slot <= at < stop and value in lineage.inputs[by] for at, by in removed)
        if count and slot >= table.free_from[value]:
            used.append(value)
    return used


def _with_suppliers(table: Timetable, lineage: Lineage, run: Run) -> list[Run]:
    """This run, and those that are needed only for it."""
    removed = [run]
    for slot, index in removed:
        for value in lineage.inputs[index]:
            maker = lineage.makers[value]
            if maker is not None and (at := bisect_right(table.slots[maker], slot)):
                supplier = table.slots[maker][at - 1], maker
                if supplier not in removed and not _used_outputs(table, lineage, supplier, removed):
                    removed.append(supplier)
    return removed
