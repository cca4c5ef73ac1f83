"""Messages between the ranks of a `torch.distributed` group. With no group there is one rank."""

import contextlib
import datetime
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt
import torch
from torch import distributed

from snugfit.errors import OptionError, SnugfitError
from snugfit.system import torchrun

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_Bytes = npt.NDArray[np.uint8]

# For work that each rank does alone, on a board of its own speed.
_PATIENCE = datetime.timedelta(days=7)


class LostRankError(SnugfitError):
    """Another rank has stopped, or cannot be reached."""


class Ranks:
    def __init__(self, group: "ProcessGroup | None" = None) -> None:
        if group is not None and not isinstance(group, distributed.ProcessGroup):
            raise OptionError(
                f"group must be a process group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {group!r}."
            )
        self.group = group
        self.rank, self.count = (0, 1) if group is None else (group.rank(), group.size())
        self.is_first, self.others = self.rank == 0, range(1, self.count)

    def send(self, data: _Bytes | bytes, rank: int) -> None:
        payload = torch.empty(len(data), dtype=torch.uint8, device="cpu")
        payload.numpy()[:] = np.frombuffer(data, np.uint8)
        with self._connected():
            distributed.send(_integers(len(data)), group=self.group, group_dst=rank)
            if len(data):
                distributed.send(payload, group=self.group, group_dst=rank)

    def receive(self, rank: int) -> _Bytes:
        with self._connected():
            distributed.recv(length := _integers(0), group=self.group, group_src=rank)
            payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
            if len(payload):
                distributed.recv(payload, group=self.group, group_src=rank)
        return payload.numpy()

    def tell(self, value: Any, rank: int) -> None:
        """Values travel as JSON, so that no rank runs another's pickle."""
        self.send(json.dumps(value).encode(), rank)

    def hear(self, rank: int) -> Any:
        return json.loads(self.receive(rank).tobytes())

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        if not self.is_first:
            self.tell(value, 0)
            return list(self.hear(0))
        values = [value, *map(self.hear, self.others)]
        for rank in self.others:
            self.tell(values, rank)
        return values

    def add_up(self, tensor: torch.Tensor) -> None:
        with self._connected():
            distributed.all_reduce(tensor, group=self.group)

    def take_from_first(self, tensor: torch.Tensor) -> None:
        with self._connected():
            distributed.broadcast(tensor, group=self.group, group_src=0)

    def meet(self) -> None:
        """Waits for the others, for far longer than the group's timeout."""
        if self.group is not None and self.count > 1:
            options = distributed.BarrierOptions()
            options.timeout = _PATIENCE
            with self._connected():
                self.group.barrier(options).wait()

    @contextlib.contextmanager
    def together(self, kind: type[SnugfitError]) -> Iterator[None]:
        """If the block fails on one rank, the others raise `kind`, and are not left waiting."""
        try:
            yield
        except LostRankError:
            raise
        except Exception as error:
            self.share(str(error) or type(error).__name__)
            raise
        for rank, problem in enumerate(self.share(None)):
            if problem:
                raise kind(f"On rank {rank}: {problem}")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except SnugfitError:
            raise
        except RuntimeError as error:
            raise LostRankError(
                f"Rank {self.rank} has lost touch with another rank ({_reason(error)}). "
                "Start all of them again."
            ) from error


@contextlib.contextmanager
def launched_ranks() -> Iterator[Ranks]:
    """Joins the ranks that `torchrun` has started, if it has."""
    if torchrun.rank() is None:
        yield Ranks()
        return
    if not (distributed.is_available() and distributed.is_gloo_available()):
        raise SnugfitError("Several ranks need gloo, and this build of torch is without it.")
    try:
        distributed.init_process_group("gloo")
    except (RuntimeError, ValueError) as error:
        raise LostRankError(f"The ranks cannot reach each other ({_reason(error)}).") from error
    try:
        yield Ranks(distributed.group.WORLD)
    finally:
        distributed.destroy_process_group()


def _reason(error: Exception) -> str:
    """Without gloo's source line before it, and its advice after it."""
    return re.sub(r"^\[.*?\] ", "", str(error)).partition("\n")[0].partition(". ")[0]


def _integers(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")
