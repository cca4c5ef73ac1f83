"""What the planner is given about the machine, and what it returns."""

from dataclasses import dataclass

from snugfit.units import MIB


@dataclass(frozen=True, slots=True)
class Machine:
    room_bytes: int  # what the budget leaves for tensors and workspaces
    write_bytes_per_second: float
    read_bytes_per_second: float
    frame_bytes: int = 2 * MIB  # storages are cut at multiples of this
    reservation_bytes: int = 0  # held back whenever a layer is short, so that moves are not tiny


@dataclass(frozen=True, slots=True)
class Move:
    """The vTensor `[start_bytes, stop_bytes)` of a storage starts to move before a layer.

    A layer one past the last means the end of the step.
    """

    layer: int
    storage: int
    start_bytes: int
    stop_bytes: int


@dataclass(frozen=True, slots=True)
class Plan:
    """Before each layer its splits are issued first, then its merges, each in the order given."""

    splits: tuple[Move, ...] = ()
    merges: tuple[Move, ...] = ()
