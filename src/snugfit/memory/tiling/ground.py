"""What chains need of the memory that they run in: the CPU's core, or a CUDA device."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from snugfit.torch_internals import OperatorInfo

_Result = TypeVar("_Result")


class Operands(NamedTuple):
    tensors: Sequence[torch.Tensor]
    written: Sequence[int]
    blocks: list[int]  # 0 for a small one


class Ground(Protocol):
    device: torch.device

    def operands(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Operands | None:
        """None if one of them can be neither protected nor copied."""

    def block_of(self, tensor: torch.Tensor, /) -> int: ...

    def new_result(self, shape: Sequence[int], dtype: torch.dtype, /) -> torch.Tensor:
        """It takes no room until it is written."""

    def bring(self, storage: torch.UntypedStorage, /) -> bool:
        """Makes all of it resident, if there is room."""

    def donate(self, donor: int, result: torch.Tensor, /) -> bool:
        """Drops a block, and gives a new result its bytes. False if that cannot be done."""

    def reaching(self, held: Iterable[Any], work: Callable[[], _Result], /) -> _Result:
        """For work that is no operator, such as making views of these tensors and storages.

        It may be run again, if it finds no room.
        """

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any:
        """A bare kernel, on a tile."""

    def run_whole(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Any:
        """The same for a trial, which must not be cut."""

    def run_other(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /
    ) -> Any:
        """An operator of the program's, whose operands may be deferred."""

    def copy(self, to: torch.Tensor, source: torch.Tensor, /) -> None: ...

    def must_cut(self, info: OperatorInfo, args: tuple[Any, ...], /) -> bool:
        """Whether it would be cut anyway, with other bits, since it does not fit."""

    def note_chain(self, inexact_name: str | None, /) -> None:
        """One is about to run. If it may change bits, this is the operator that does."""
