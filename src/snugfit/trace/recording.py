"""The raw record of a running step, and its conversion to a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.trace.records import Layout, Operator, Phase, RowCut, Storage, Trace

# What a recorded operator takes in memory, with its share of the blocks' records.
EVENT_BYTES = 700

# The operators that add gradients up. Which of them run depends on whether `.grad` is set, and on
# who else holds the first one. So they do not count when steps are compared.
_ACCUMULATING = frozenset(("add", "add_", "clone", "copy_", "new_empty_strided"))


class Guard(NamedTuple):
    """What two steps must agree on at each operator, to be the same sequence."""

    name: str
    with_grad: bool
    in_backward: bool

    @property
    def is_optional(self) -> bool:
        return self.in_backward and not self.with_grad and self.name in _ACCUMULATING


class Event(NamedTuple):
    """One operator. Blocks are the backend's names for storages, with 0 for an unmanaged one.

    A step keeps thousands. Lists in them would bring on the garbage collector's full passes.
    """

    guard: Guard
    phase: Phase
    blocks: Sequence[int]  # its operands, then the blocks that it created
    written: Sequence[int]  # for each operand, whether it is changed in place
    workspace_bytes: int
    # The rest are as in `Operator`, with blocks in the place of storages.
    seconds: float
    kernel_seconds: float
    results: Sequence[int] = ()
    saves: Sequence[int] = ()
    tiled: bool = False
    tileable: bool = False
    elements: int = 0
    operand_layouts: tuple[Layout, ...] = ()
    result_layouts: tuple[Layout, ...] = ()
    cut: RowCut | None = None

    @property
    def name(self) -> str:
        return self.guard.name

    @property
    def created(self) -> Sequence[int]:
        return self.blocks[len(self.written) :]


class BlockRecord(NamedTuple):
    size_bytes: int
    ended: int  # how many operators had ended when it was freed, or -1
    older: int  # whether it was there before the step
    in_file: int  # whether a model's file has its bytes
    changing: int  # whether it is new or rewritten every so many steps


class Anchor(NamedTuple):
    """Names a storage by its first use, which holds for every step with the same operators."""

    operator: int
    slot: int  # among that event's blocks


@dataclass(frozen=True)
class Recording:
    events: Sequence[Event]
    blocks: Mapping[int, BlockRecord]
    saved_only_from: Mapping[int, int]  # by block, as in `Storage`
    restore_seconds_per_byte: float = 0.0  # as in `Trace`

    @property
    def base_bytes(self) -> int:
        """Of the storages that were there at the start."""
        return sum(record.size_bytes for record in self.blocks.values() if record.older)

    def to_trace(self) -> tuple[Trace, tuple[Anchor, ...]]:
        """The trace, and an anchor for each storage that it uses. Those come first."""
        indexes: dict[int, int] = {}
        anchors: list[Anchor] = []
        last_uses: list[int] = []
        operators = []
        for position, event in enumerate(self.events):
            reads: list[int] = []
            writes: list[int] = []
            for slot, block in enumerate(event.blocks):
                if block not in self.blocks:
                    continue
                index = indexes.setdefault(block, len(anchors))
                if index == len(anchors):
                    anchors.append(Anchor(position, slot))
                    last_uses.append(position)
                last_uses[index] = position
                is_write = slot >= len(event.written) or event.written[slot]
                (writes if is_write else reads).append(index)
            operators.append(_operator(event, tuple(reads), tuple(writes), indexes))

        storages = []
        for block, index in indexes.items():
            size_bytes, ended, older, in_file, changing = self.blocks[block]
            first = None if older else anchors[index].operator
            last = None if ended < 0 else max(min(ended, len(operators)) - 1, last_uses[index])
            saved_only_from = self.saved_only_from.get(block)
            storages.append(
                Storage(size_bytes, first, last, saved_only_from, bool(changing), bool(in_file))
            )

        # What the step leaves alone goes to the drive once, unless other steps keep changing it.
        idle = [r for block, r in self.blocks.items() if r.changing and block not in indexes]
        if idle_bytes := sum(record.size_bytes for record in idle if record.ended < 0):
            storages.append(Storage(idle_bytes, changing=True))
        # Such as the last step's outputs, which live until the program replaces them.
        storages += [
            Storage(record.size_bytes, None, min(record.ended, len(operators)) - 1, changing=True)
            for record in idle
            if record.older and record.ended > 0
        ]
        trace = Trace(tuple(operators), tuple(storages), self.restore_seconds_per_byte)
        return trace, tuple(anchors)


def _operator(
    event: Event, reads: tuple[int, ...], writes: tuple[int, ...], indexes: Mapping[int, int]
) -> Operator:
    def storages(blocks: Sequence[int]) -> tuple[int, ...]:
        return tuple([indexes[block] for block in blocks if block in indexes]) if blocks else ()

    return Operator(
        event.guard.name,
        event.seconds,
        reads,
        writes,
        event.workspace_bytes,
        storages(event.results),
        event.tiled,
        event.tileable,
        event.kernel_seconds,
        event.phase,
        event.operand_layouts,
        event.result_layouts,
        event.elements,
        storages(event.saves),
        event.guard.with_grad,
        event.cut,
        tuple(map(indexes.get, event.blocks[: len(event.written)])) if event.cut else (),
    )
