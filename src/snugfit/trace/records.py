"""A trace: the operators of one step, and the storages that they use."""

from dataclasses import dataclass

# What a replay costs besides its operator: rebuilding the arguments, and moving the frames.
_REPLAY_SECONDS = 2e-4


@dataclass(frozen=True, slots=True)
class Operator:
    """One call of a kernel. Storages are named by their index in the trace."""

    name: str
    seconds: float
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()  # what it creates, and what it changes in place
    workspace_bytes: int = 0
    results: tuple[int, ...] = ()  # the writes that a replay would give again
    tiled: bool = False  # its operands did not fit, and were resident a part at a time
    tileable: bool = False
    shortcut_seconds: float | None = None  # of a replay, if it has a quicker way

    @property
    def replay_seconds(self) -> float:
        seconds = self.seconds if self.shortcut_seconds is None else self.shortcut_seconds
        return seconds + _REPLAY_SECONDS


@dataclass(frozen=True, slots=True)
class Storage:
    """The memory behind a tensor and all of its views."""

    size_bytes: int
    first_layer: int | None = None  # None if it is older than the step
    last_layer: int | None = None  # None if it outlives the step
    loose_from: int | None = None  # the layer from which only built-in autograd nodes hold it
    changing: bool = False  # it is new or rewritten every so many steps, if not in this one

    @property
    def persistent(self) -> bool:
        """Whether it is carried from step to step, as weights and optimizer state are."""
        return self.first_layer is None and self.last_layer is None


@dataclass(frozen=True, slots=True)
class Trace:
    operators: tuple[Operator, ...]
    storages: tuple[Storage, ...]
    # Not 0 where a replay's result is copied into the dropped storage, as it is on a GPU.
    refill_seconds_per_byte: float = 0.0
