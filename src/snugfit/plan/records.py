"""What the planner is given about the machine, and what it returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.trace.recording import Recording
from snugfit.trace.records import Trace
from snugfit.units import FRAME_BYTES


@dataclass(frozen=True, slots=True)
class Card:
    """A GPU. Its link carries both directions at once, and its storages cannot shrink in place.

    So the part that stays is copied out of a storage and back in, and for a moment is there twice.
    """

    copy_bytes_per_second: float  # within its own memory
    host_bytes: float = math.inf  # of a step's writes, that stop short of the drive


@dataclass(frozen=True, slots=True)
class Machine:
    room_bytes: int  # what the budget leaves for tensors and workspaces
    write_bytes_per_second: float
    read_bytes_per_second: float
    frame_bytes: int = FRAME_BYTES  # storages are cut at multiples of this
    reservation_bytes: int = 0  # held back whenever a layer is short, so that moves are not tiny
    allowed_bytes_per_second: float = math.inf  # of writes, over a whole step
    # What the kernel's work on a move takes from the operators, where they use every core.
    move_seconds_per_byte: float = 0.0
    card: Card | None = None  # if the room is a GPU's. Writes and reads then go over its link

    def wearing_bytes(self, written_bytes: int) -> float:
        """The part of a step's writes that reaches the drive."""
        return max(written_bytes - self.card.host_bytes, 0) if self.card else written_bytes


@dataclass(frozen=True, slots=True)
class Move:
    """The vTensor `[start_bytes, stop_bytes)` of a storage starts to move before a layer.

    A layer one past the last means the end of the step.
    """

    layer: int
    storage: int
    start_bytes: int
    stop_bytes: int


class Replay(NamedTuple):
    """The step's operator runs again."""

    operator: int
    consumes: bool  # what it changes in place is not needed afterwards


class Forget(NamedTuple):
    """The bytes that the step's operator made for this storage are thrown away."""

    operator: int
    storage: int


@dataclass(frozen=True, slots=True)
class Recomputation:
    """A step, rewritten: each replay is a layer, and each life of a storage's bytes a storage."""

    trace: Trace
    step_layers: Sequence[int]  # for each layer: the step's own layer that it is, or precedes
    step_storages: Sequence[int | None]  # for each storage: the step's own, if it is one
    replays: Mapping[int, Replay]  # by layer
    forgets: Mapping[int, Sequence[Forget]]  # by the layer that they precede
    recorded: frozenset[int]  # the step's operators that all that is dropped comes from


@dataclass(frozen=True, slots=True)
class Plan:
    """Before each layer its splits are issued first, then its merges, each in the order given.

    If it recomputes, the layers and storages of its moves are those of the rewritten step.
    """

    splits: tuple[Move, ...] = ()
    merges: tuple[Move, ...] = ()
    recomputation: Recomputation | None = None


@dataclass(frozen=True, slots=True)
class TracedStep:
    """A step as it was measured, and what was planned for steps like it."""

    recording: Recording
    plan: Plan | None  # None if memory was ample
    machine: Machine
    fixed_bytes: int  # in the budget besides the machine's room, or 0 if that is not known
    trains: bool  # it has a backward pass
