"""The raw record of a running step, and its conversion to a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.trace.records import Operator, Storage, Trace


class Event(NamedTuple):
    """One operator. Blocks are the backend's names for storages, with 0 for an unmanaged one.

    A step keeps thousands. Lists in them would bring on the garbage collector's full passes.
    """

    name: str
    blocks: Sequence[int]  # its operands, then the blocks that it created
    written: Sequence[int]  # for each operand, whether it is changed in place
    workspace_bytes: int
    seconds: float  # since the previous operator ended, less any wait for the drive
    total_bytes: int  # of the operands of every operator so far: the measure of the step's size
    results: Sequence[int] = ()  # the blocks that a replay would give again
    tiled: bool = False
    tileable: bool = False
    kernel_seconds: float | None = None
    with_grad: bool = False  # tells training from an evaluation that runs the same operators
    in_backward: bool = False


class BlockRecord(NamedTuple):
    size_bytes: int
    ended: int  # how many operators had ended when it was freed, or -1
    older: int  # whether it was there before the step
    changing: int  # whether it is new or rewritten every so many steps


class Anchor(NamedTuple):
    """Names a storage by its first use, which holds for every step with the same operators."""

    layer: int
    position: int

    def block_in(self, events: Sequence[Event]) -> int:
        """The block that a step has in this place, or 0."""
        blocks = events[self.layer].blocks if self.layer < len(events) else ()
        return blocks[self.position] if self.position < len(blocks) else 0


@dataclass(frozen=True)
class Recording:
    events: Sequence[Event]
    blocks: Mapping[int, BlockRecord]
    saved_only_from: Mapping[int, int] = field(default_factory=dict)  # by block, as in `Storage`
    restore_seconds_per_byte: float = 0.0  # as in `Trace`

    def to_trace(self) -> tuple[Trace, tuple[Anchor, ...]]:
        """The trace, and an anchor for each storage that it uses. Those come first."""
        indexes: dict[int, int] = {}
        anchors: list[Anchor] = []
        last_uses: list[int] = []
        operators = []
        for layer, event in enumerate(self.events):
            reads: list[int] = []
            writes: list[int] = []
            for position, block in enumerate(event.blocks):
                if block not in self.blocks:
                    continue
                index = indexes.setdefault(block, len(anchors))
                if index == len(anchors):
                    anchors.append(Anchor(layer, position))
                    last_uses.append(layer)
                last_uses[index] = layer
                is_write = position >= len(event.written) or event.written[position]
                (writes if is_write else reads).append(index)
            operators.append(
                Operator(
                    event.name,
                    event.seconds,
                    tuple(reads),
                    tuple(writes),
                    event.workspace_bytes,
                    tuple(indexes[block] for block in event.results if block in indexes),
                    event.tiled,
                    event.tileable,
                    event.kernel_seconds,
                )
            )

        storages = []
        for block, index in indexes.items():
            size_bytes, ended, older, changing = self.blocks[block]
            first_index = None if older else anchors[index].layer
            last_index = (
                None if ended < 0 else max(min(ended, len(operators)) - 1, last_uses[index])
            )
            saved_only_from = self.saved_only_from.get(block)
            storages.append(
                Storage(size_bytes, first_index, last_index, saved_only_from, bool(changing))
            )

        # What the step leaves alone goes to the drive once, unless other steps keep changing it.
        idle_bytes = sum(
            record.size_bytes
            for block, record in self.blocks.items()
            if record.changing and record.ended < 0 and block not in indexes
        )
        if idle_bytes:
            storages.append(Storage(idle_bytes, changing=True))
        trace = Trace(tuple(operators), tuple(storages), self.restore_seconds_per_byte)
        return trace, tuple(anchors)
