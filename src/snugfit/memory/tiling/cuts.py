"""One way to cut an operator's work into tiles."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from snugfit.ops.table import Row

Arguments = dict[int | str, Any]  # by position, or by name for those that have no position

# A dimension this long or longer is cut into tiles of length 2 or more.
SHORTEST_PAIRED_CUT = 4


class Join(enum.Enum):
    """How a result that is not cut is put together."""

    SUM = enum.auto()
    FIRST = enum.auto()  # every tile gives the same


@dataclass(frozen=True)
class Cut:
    length: int  # of the dimension that is cut
    inputs: Mapping[int | str, int]  # its place in each argument. One that broadcasts stays whole
    outputs: Sequence[int | Join]  # the same for each result
    exact: bool  # whether every bit comes out as the whole operator's would
    # Changes other arguments for the tile from one index to another.
    adjust: Callable[[int, int], Arguments] | None = None
    # The indexes to cut at, given how many tiles are wanted. By default they are evenly spaced.
    bounds: Callable[[int], list[int]] | None = None
    # A tensor whose dimensions lie in memory as the result's do. By default, the first tile's.
    layout: torch.Tensor | None = None
    broadcasts: bool = False  # whether an argument may have length 1 there
    # If the operands have been flattened: the shape and strides that the result has in the end.
    unflattened: tuple[Sequence[int], Sequence[int]] | None = None

    def agrees_with(self, arguments: Arguments) -> bool:
        """False for an operand of a wrong length. Passed whole, it could match a tile's."""
        return all(
            tensor.shape[dim] in (self.length, 0, int(self.broadcasts))
            for place, dim in self.inputs.items()
            if isinstance(tensor := arguments.get(place), torch.Tensor)
            and -tensor.dim() <= dim < tensor.dim()
        )

    def applies_to(self, place: int | str, argument: Any) -> bool:
        dim = self.inputs.get(place)
        return (
            dim is not None
            and isinstance(argument, torch.Tensor)
            and -argument.dim() <= dim < argument.dim()
            and argument.shape[dim] == self.length
        )


class Work(Protocol):
    """An operator that does not fit, as a rule sees it."""

    name: str
    row: Row
    arguments: Arguments
    tiles: int  # about how many are needed

    def across(self, cuts: Sequence[Cut], changes: Arguments | None = None) -> Any:
        """Runs the operator along the best of these cuts, and returns its result."""

    def run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Runs another operator, such as "sum.dim_IntList", in tiles if need be."""

    def unbacked(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        """A tensor that takes no room until it is written."""

    def miniature(self) -> torch.Tensor:
        """The result of an element-wise operator for two indexes of each dimension."""

    def give_up_exactness(self) -> None: ...


Rule = Callable[[Work], Any]


def even_bounds(length: int, tiles: int) -> list[int]:
    """Avoids tiles of length 1, whose strides do not show the order of dimensions in memory."""
    tiles = min(tiles, length if length < SHORTEST_PAIRED_CUT else length // 2)
    return [length * index // tiles for index in range(tiles + 1)]
