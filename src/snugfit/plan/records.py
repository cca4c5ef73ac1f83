"""What the planner is given about the machine, and what it returns."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.trace.recording import Recording
from snugfit.trace.records import Trace
from snugfit.units import FRAME_BYTES


@dataclass(frozen=True, slots=True)
class GpuModel:
    """A GPU's link carries both directions at once, and its storages cannot shrink in place.

    A partial eviction copies the part that stays, so for a moment that part takes room twice.
    """

    copy_bytes_per_second: float  # within its own memory
    host_bytes: float = math.inf  # of a step's writes, that host memory absorbs


@dataclass(frozen=True, slots=True)
class Machine:
    room_bytes: int  # what the budget leaves for tensors and workspaces
    write_bytes_per_second: float
    read_bytes_per_second: float
    frame_bytes: int = FRAME_BYTES  # storages are cut at multiples of this
    reservation_bytes: int = 0  # freed on top of each deficit, so that moves are not tiny
    allowed_bytes_per_second: float = math.inf  # of writes, over a whole step
    # What the kernel's work on a move takes from the operators, where they use every core.
    move_seconds_per_byte: float = 0.0
    gpu: GpuModel | None = None  # if the room is a GPU's. Writes and reads then go over its link

    def wearing_bytes(self, written_bytes: int) -> float:
        """The part of a step's writes that reaches the drive."""
        return max(written_bytes - self.gpu.host_bytes, 0) if self.gpu else written_bytes


@dataclass(frozen=True, slots=True)
class Move:
    """The vTensor `[start_bytes, stop_bytes)` of a storage starts to move.

    It is issued before this layer of the graph. One past the last means the end of the step.
    """

    layer: int
    storage: int
    start_bytes: int
    stop_bytes: int


class PlannedRecompute(NamedTuple):
    """Recomputes the step's operator at this index."""

    operator: int
    consumes: bool  # what it changes in place is not needed afterwards


class PlannedDrop(NamedTuple):
    """Drops what the step's operator at this index wrote to this storage."""

    operator: int
    storage: int


@dataclass(frozen=True, slots=True)
class Recomputation:
    """The step with its drops and recomputations written out, as a trace of its own.

    Each recomputation is a layer of that trace's graph, and each value that it makes a storage.
    """

    trace: Trace
    step_layers: Sequence[int]  # by layer: the index of the operator that it is, or precedes
    step_storages: Sequence[int | None]  # by storage: the step's own, or None for a temporary
    recomputes: Mapping[int, PlannedRecompute]  # by layer
    drops: Mapping[int, Sequence[PlannedDrop]]  # by the layer that they precede
    recorded: frozenset[int]  # the operators that dropped values come from, back to the roots


class Defer(NamedTuple):
    """The operator does not run. Its result is born dropped, and is computed where it is read."""

    holds: tuple[int, ...] = ()  # operands, by slot, that the program frees sooner than the result


class RunTiled(NamedTuple):
    """The operator runs a tile at a time, and with it the deferred ones that it reads from."""

    tiles: int
    donor: int | None = None  # the slot of an operand that is dropped, to hold the result


class ProductCut(NamedTuple):
    """A matrix product in a chain of so many parts. A trial must show that it keeps the bits."""

    product: Hashable
    parts: int
    tiles: int


@dataclass(frozen=True, slots=True)
class Chains:
    """The step with some operators deferred, as a trace with the same indexes."""

    trace: Trace
    links: Mapping[int, Defer | RunTiled]  # by operator
    recorded: frozenset[int]  # the operators that donors come from
    cuts: frozenset[ProductCut]


@dataclass(frozen=True, slots=True)
class Simulation:
    """One steady step."""

    step_seconds: float
    stall_seconds: float
    peak_bytes: int  # above the machine's room if the plan does not fit
    written_bytes: int
    read_bytes: int
    unplanned_reads: int  # operands that the plan had not asked back


@dataclass(frozen=True, slots=True)
class Plan:
    """Before each layer its splits are issued first, then its merges, each in the order given.

    If it recomputes, the layers and storages of its moves are those of the rewritten step.
    """

    splits: tuple[Move, ...] = ()
    merges: tuple[Move, ...] = ()
    recomputation: Recomputation | None = None
    # On the machine that it was made for. `make_plan` and `Planner.choose` always give it.
    predicted: Simulation | None = field(default=None, compare=False)
    chains: Chains | None = None  # the rest of the plan is for its trace

    def chained(self, trace: Trace) -> Trace:
        return self.chains.trace if self.chains else trace


@dataclass(frozen=True, slots=True)
class TracedStep:
    """A step as it was measured, and what was planned for steps like it."""

    recording: Recording
    plan: Plan | None  # None if memory was ample
    machine: Machine
    fixed_bytes: int  # in the budget besides the machine's room, or 0 if that is not known
    trains: bool  # it has a backward pass
