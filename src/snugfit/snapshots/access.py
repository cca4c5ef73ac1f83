"""How snapshots reach the memory of tensors. A `Runtime` puts its own way in place."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import torch

from snugfit.system.forks import at_fork


class Access(Protocol):
    managed: bool  # tensors may be swapped out
    exact: bool  # cleared when values that were rounded have been restored

    def is_on_host(self, tensor: "torch.Tensor") -> bool:
        """If not, its address may change, and only operators can reach its bytes."""

    def address(self, tensor: "torch.Tensor") -> int: ...

    def make_room(self, size_bytes: int) -> None:
        """Returns when the process may grow by this much."""

    def copy(self, to: int, address: int, size_bytes: int, ticket: int = 0) -> bool:
        """With a ticket, copies the bytes as they were when held. False if those are lost."""

    def can_overlap(self) -> bool:
        """Whether writers can be made to wait, and a step fits beside what the save has taken."""

    def hold(self, ticket: int, address: int, size_bytes: int) -> range:
        """Makes writers wait until `release`. Returns the addresses for which it can do that."""

    def release(self, ticket: int) -> None: ...

    def note_save(self, size_bytes: int) -> None:
        """A snapshot has written this much, which counts against the write limit."""


class PlainAccess:
    """There is no budget, and no way to make a writer wait."""

    managed = False
    exact = True

    def is_on_host(self, tensor: "torch.Tensor") -> bool:
        return tensor.is_cpu

    def address(self, tensor: "torch.Tensor") -> int:
        return tensor.data_ptr()

    def make_room(self, size_bytes: int) -> None:
        pass

    def copy(self, to: int, address: int, size_bytes: int, ticket: int = 0) -> bool:
        ctypes.memmove(to, address, size_bytes)
        return True

    def can_overlap(self) -> bool:
        return False

    def hold(self, ticket: int, address: int, size_bytes: int) -> range:
        return range(0)

    def release(self, ticket: int) -> None:
        pass

    def note_save(self, size_bytes: int) -> None:
        pass


_current: Access = PlainAccess()


def current() -> Access:
    return _current


@contextlib.contextmanager
def using(access: Access) -> Iterator[None]:
    global _current
    _current = access
    try:
        yield
    finally:
        _reset()


def _reset() -> None:
    global _current
    _current = PlainAccess()


at_fork(after_in_child=_reset)
