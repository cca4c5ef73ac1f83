"""A trace: the operators of one step, and the storages that they use."""

import enum
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple


class Phase(enum.IntEnum):
    EVALUATION = 0  # no graph has been started in this step
    FORWARD = 1
    BACKWARD = 2
    UPDATE = 3  # after a backward pass, until another graph is started


class Source(enum.IntEnum):
    """Where a storage's bytes come from, which says what it costs to evict them."""

    RESULT = 0  # an operator of this step
    STATE = 1  # an earlier step, or the program's set-up
    FILE = 2  # a model's file, which still has them as they are


class Layout(NamedTuple):
    """Of a tensor. Strides are in elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class RowCut(NamedTuple):
    """How an operator can run as part of a chain.

    Its work falls into equal `parts`, each of which gives the next bytes of its result.
    """

    parts: int
    # For each operand: its bytes, if they begin its storage and each part reads just its own share.
    stream_bytes: tuple[int, ...]
    result_bytes: int  # 0 if the parts are reduced, so that it can only end a chain
    # For a matrix product, whose tiles keep the bits only if a trial says so: what to try.
    product: Hashable | None = None
    tile_share: float = 0.0  # of its time, that each further tile adds


@dataclass(frozen=True, slots=True)
class Operator:
    """One call of a kernel. Storages are named by their index in the trace."""

    name: str
    seconds: float  # with the program's own code before it
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # what it creates, and what it changes in place
    workspace_bytes: int = 0  # negative if its result takes over the memory of an operand
    results: tuple[int, ...] = ()  # the writes that recomputing it would give again
    tiled: bool = False  # its operands did not fit, and were resident a part at a time
    tileable: bool = False
    kernel_seconds: float | None = None  # of a second run, where that is known
    phase: Phase = Phase.FORWARD
    operand_layouts: tuple[Layout, ...] = ()
    result_layouts: tuple[Layout, ...] = ()
    elements: int = 0  # of its results, if it creates a storage
    saves: tuple[int, ...] = ()  # the step's storages that its autograd node keeps
    with_grad: bool = False
    cut: RowCut | None = None  # only for large operands
    operands: tuple[int | None, ...] = ()  # with a cut: the storage of each, if it has one


@dataclass(frozen=True, slots=True)
class Storage:
    """The memory behind a tensor and all of its views. Indexes are those of operators."""

    size_bytes: int
    first_index: int | None = None  # None if it is older than the step
    last_index: int | None = None  # None if it outlives the step
    saved_only_from: int | None = None  # from where only built-in autograd nodes hold it
    changing: bool = False  # it is new or rewritten every so many steps, if not in this one
    in_file: bool = False

    @property
    def persistent(self) -> bool:
        """Whether it is carried from step to step, as weights and optimizer state are."""
        return self.first_index is None and self.last_index is None

    @property
    def source(self) -> Source:
        if self.first_index is not None:
            return Source.RESULT
        return Source.FILE if self.in_file else Source.STATE


@dataclass(frozen=True, slots=True)
class Trace:
    operators: tuple[Operator, ...]
    storages: tuple[Storage, ...]
    # Not 0 where a recomputed result is copied into the dropped storage, as it is on a GPU.
    restore_seconds_per_byte: float = 0.0
