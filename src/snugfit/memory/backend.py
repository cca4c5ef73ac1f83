"""What recomputing needs of the memory under it: the core's, or a GPU's."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from snugfit.memory.recompute.calls import Call, Edges, Value
from snugfit.torch_internals import OperatorInfo


class Backend(Protocol):
    def key(self, tensor: torch.Tensor, /) -> int:
        """Names an ordinary tensor's storage for as long as it lives. 0 for any other tensor."""

    def own_references(self, block: int, /) -> int:
        """How many of the variables that hold this block's storage are the backend's."""

    def record(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value],
        order: int,
        /,
    ) -> Call: ...

    def protect(self, block: int, /) -> bool:
        """From now on the tape hears of any write. False if that cannot be done."""

    def unprotect(self, block: int, /) -> None:
        """0 means all."""

    def edges(self, storage: torch.UntypedStorage, /) -> Edges | None:
        """Its first and last bytes, where no protect covers them."""

    def drop(self, block: int, /) -> bool: ...

    def restore(self, block: int, storage: torch.UntypedStorage, /) -> None:
        """Gives a dropped block the bytes of a replay's result, which is not used again."""

    def holding(self, storages: Iterable[torch.UntypedStorage], /) -> AbstractContextManager[None]:
        """Lets tensors be made on these."""

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Any: ...

    def duplicate(
        self, storage: torch.UntypedStorage, edges: Edges | None = None, /
    ) -> torch.UntypedStorage: ...

    def lay_out(self, tensor: torch.Tensor, strides: tuple[int, ...], /) -> torch.Tensor:
        """A copy."""
