"""What the step loop needs of the memory under it: the CPU's core, or a CUDA device."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch

from snugfit.memory.recompute.calls import Call, Edges, Value
from snugfit.plan.records import Defer, RunTiled
from snugfit.torch_internals import OperatorInfo
from snugfit.trace.recording import Event, Recording


class Taping(enum.IntEnum):
    """Whether a launched operator goes on the tape."""

    NO = 0
    ASK = 1  # no, but the launch says whether it could have
    PLANNED = 2
    SPECULATIVE = 3  # in case memory runs short. The call keeps none of its inputs alive


class Launch(NamedTuple):
    """An operator that has run."""

    result: Any
    operands: Sequence[Any]
    written: Sequence[int]  # for each operand
    blocks: list[int]  # as in `Event`
    created: dict[int, int]  # blocks, by their key
    workspace_bytes: int
    seconds: float = 0.0  # of its kernel, where the host can time that
    is_recomputable: bool = False
    call: Call | None = None
    is_tiled: bool = False


class Backend(Protocol):
    """Every method is safe with any arguments: a wrong program costs time and nothing else."""

    device_type: str

    # Running operators

    def launch(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], taping: Taping, /
    ) -> Launch:
        """Runs one of the program's operators, with its operands restored, resident and pinned."""

    def launch_in_chain(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        taping: Taping,
        link: Defer | RunTiled,
        /,
    ) -> Launch:
        """Defers it, or runs it in tiles. Where that would not keep the bits, it runs whole."""

    def run_plain(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], has_blocks: bool, /
    ) -> Any:
        """Runs one that needs no room made for it, by the quickest way that is safe."""

    def assume_resident(self, since_evictions: int | None, /) -> None:
        """Lets `run_plain` skip pinning for as long as `evictions` gives this count."""

    def stand_down(self) -> bool:
        """Stops intercepting for a while, if that is safe."""

    def evictions(self) -> int:
        """A count that rises whenever bytes are moved out."""

    def live_bytes(self) -> int: ...

    def begin_trace(self) -> None: ...

    def end_trace(
        self, events: Sequence[Event], saved_only_from: Mapping[int, int], /
    ) -> Recording: ...

    # Moving the part of a block between two fractions of its length. Neither call waits.

    def split(self, block: int, start: float, stop: float, /) -> None: ...

    def merge(self, block: int, start: float, stop: float, /) -> None: ...

    def avoid_writes(self, on: bool, /) -> None:
        """Whether to use up the slack before anything is written."""

    # Recomputing

    def key(self, tensor: torch.Tensor, /) -> int:
        """Names an ordinary tensor's storage for as long as it lives. 0 for any other tensor."""

    def own_references(self, block: int, /) -> int:
        """How many of the variables that hold this block's storage are the backend's."""

    def record(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value | None],
        order: int,
        /,
    ) -> Call: ...

    def protect(self, block: int, /) -> bool:
        """From now on the tape hears of any write. False if that cannot be done."""

    def unprotect(self, block: int, /) -> None:
        """0 means all."""

    def edges(self, storage: torch.UntypedStorage, /) -> Edges | None:
        """Its first and last bytes, where no protection covers them."""

    def drop(self, block: int, /) -> bool: ...

    def restore(self, block: int, storage: torch.UntypedStorage, /) -> None:
        """Gives a dropped block the bytes of a recomputed result, which is not used again."""

    def holding(self, storages: Iterable[torch.UntypedStorage], /) -> AbstractContextManager[None]:
        """Lets tensors be made on these."""

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """Runs a bare kernel for a recomputation."""

    def duplicate(
        self, storage: torch.UntypedStorage, edges: Edges | None = None, /
    ) -> torch.UntypedStorage: ...

    def lay_out(self, tensor: torch.Tensor, strides: tuple[int, ...], /) -> torch.Tensor:
        """A copy with these strides."""
