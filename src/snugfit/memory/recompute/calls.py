"""An operator's call, kept so that it can be made again.

A call holds no tensor of the program. It names large operands by their `Value`, and has its own
copy of small ones, so nothing that happens to them later can reach it.
"""

import ctypes
import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from snugfit.memory.operands import span_bytes, tensors_in
from snugfit.memory.recompute import shortcuts
from snugfit.memory.recompute.generators import Draw, drawing
from snugfit.torch_internals import (
    Handler,
    OperatorInfo,
    operator_named,
    read_switches,
    storage_address,
    switched,
    tensor_address,
)
from snugfit.trace.choices import Choices, run_with_choices

# Kernels choose their path by alignment, up to this, so a copy keeps its address modulo this.
_ALIGNMENT_BYTES = 64

Edges = tuple[bytes, bytes]

# A small operand as it was. Each call gives a new storage, and the operand's offset in it.
SmallCopy = Callable[[], tuple[torch.UntypedStorage, int]]


class Value:
    """One state of one storage. A root is one that no call on the tape has made."""

    __slots__ = (
        *("__weakref__", "block", "call", "dropped", "edges", "held", "home"),
        *("size_bytes", "strides", "users"),
    )

    def __init__(self, call: "Call | None", block: int, size_bytes: int = 0) -> None:
        self.call, self.block, self.size_bytes = call, block, size_bytes
        self.home: weakref.ref[torch.UntypedStorage] | None = None  # the program's, while it has it
        self.dropped = False  # from its home
        self.held: torch.UntypedStorage | None = None  # a root's storage, or a recomputed copy
        self.edges: Edges | None = None  # a root's ends, which no protection covers
        self.strides: tuple[int, ...] = ()  # of the tensor that its call gave
        self.users: list[weakref.ref[Call]] = []

    def storage(self) -> torch.UntypedStorage | None:
        """Where its bytes are now, if anywhere."""
        if self.held is not None or self.dropped or self.home is None:
            return self.held
        return self.home()


class Operand(NamedTuple):
    source: Value | SmallCopy | None  # None if only its layout counts
    offset: int  # in a value's storage
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    requires_grad: bool  # some kernels have a faster path for when nothing does


class Call:
    """On the CPU."""

    __slots__ = (
        "__weakref__",
        "_args",
        "_choices",
        "_device_type",
        "_info",
        "_kwargs",
        "_statistics",
        "_switches",
        "copied_bytes",
        "draw",
        "has_inputs",
        "inputs",
        "order",
        "original_place",
        "outputs",
        "seconds",
        "written",
    )

    def __init__(
        self,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        values: Mapping[int, Value | None],
        order: int,
        device_type: str = "cpu",
    ) -> None:
        """Made before the operator runs.

        `values` has the large operands by their `id`, with None for one that is only overwritten.
        """
        self.copied_bytes, self.seconds = 0, 0.0
        self.has_inputs: bool | None = None  # whether its roots are held. False if one is gone
        self._info, self._device_type = info, device_type
        self._args = [
            _layout_of(arg, None) if info.shape_only and index == 0 else self._keep(arg, values)
            for index, arg in enumerate(args)
        ]
        self._kwargs = {name: self._keep(argument, values) for name, argument in kwargs.items()}
        if info.shape_only:
            self._kwargs["device"] = kwargs.get("device") or args[0].device
        self._switches = read_switches(device_type)
        self._choices: Choices = {}
        self._statistics: list[Operand] = []  # of a batch norm
        self.draw: Draw | None = None
        self.order = order
        # Where `produced` has the copy that autograd has saved of what it overwrites, if any.
        self.original_place: int | None = None
        self.inputs = {value for value in values.values() if value}
        self.written = {value for t in _written(info, args) if (value := values.get(id(t)))}
        self.outputs: list[tuple[int, weakref.ref[Value]]] = []  # with their place in `produced`

    def template(self) -> tuple[OperatorInfo, list[Any], dict[str, Any], list[Any]]:
        """Its operator, its arguments with an `Operand` for each tensor, and torch's settings."""
        return self._info, self._args, self._kwargs, self._switches

    def run_first(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs the program's own call, and keeps what a shortcut needs."""
        info = self._info
        if shortcuts.is_foldable_norm(info, args):
            result = info.run(*args, **kwargs)
            self._statistics = self._keep([*result[1:]], {})
            return result
        if info.generator is None:
            return run_with_choices(self._choices, lambda: info.run(*args, **kwargs))
        if args and shortcuts.is_mask(info, args[0]):
            result = info.run(*args, **kwargs)
            self._info, self._kwargs = shortcuts.UNPACK, {}
            self._args = [self._args[0], batches := shortcuts.pack(result)]
            self.copied_bytes += sum(bits.nbytes for bits in batches)
            return result
        generator = info.given_generator(args, kwargs) or torch.default_generator
        with drawing(generator, info) as self.draw:
            self.copied_bytes += self.draw.state.nbytes
            return info.run(*args, **kwargs)

    def run_again(
        self,
        storages: Mapping[Value, torch.UntypedStorage],
        run: Handler,
        wanted: Collection[int] | None = None,
    ) -> Mapping[int, torch.Tensor]:
        """Returns what `produced` does, by index. Those that are not `wanted` may be left out."""
        args = tuple([_build(argument, storages) for argument in self._args])
        kwargs = {name: _build(argument, storages) for name, argument in self._kwargs.items()}
        place, tensors = self.original_place, {}
        with switched(self._device_type, self._switches):
            if self._statistics and wanted is not None and not any(wanted):  # its first result
                args = shortcuts.folded_norm(args, *_build(self._statistics, storages))
            if place is not None and (wanted is None or place in wanted):
                if wanted is not None and len(wanted) == 1 and _is_whole(args[0]):
                    return {place: args[0]}  # the operand is this recomputation's own copy
                tensors[place] = run(operator_named("aten::clone"), args[:1], {})
            tensors.update(enumerate(produced(self._info, args, self._repeat(args, kwargs, run))))
        return tensors

    def _repeat(self, args: tuple[Any, ...], kwargs: dict[str, Any], run: Handler) -> Any:
        if self.draw:
            args, kwargs = self._with_own_generator(args, kwargs, self.draw.state)
        return run_with_choices(self._choices, lambda: run(self._info, args, kwargs))

    def _keep(self, argument: Any, values: Mapping[int, Value | None]) -> Any:
        if type(argument) is list:
            return [self._keep(item, values) for item in argument]
        if not isinstance(argument, torch.Tensor):
            return argument
        if id(argument) not in values:
            return _layout_of(argument, self._copy(argument))
        return _layout_of(argument, values[id(argument)] or self._unfilled(argument))

    def _unfilled(self, tensor: torch.Tensor) -> SmallCopy:
        size_bytes, device = tensor.nbytes, tensor.device
        return lambda: (torch.UntypedStorage(size_bytes, device=device), 0)

    def _copy(self, tensor: torch.Tensor) -> SmallCopy:
        address = tensor_address(tensor)
        data = ctypes.string_at(address, span_bytes(tensor)) if address else b""
        self.copied_bytes += len(data)
        return functools.partial(_storage_with, data, address)

    def _with_own_generator(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], state: torch.Tensor
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        own, place = torch.Generator(self._device_type).set_state(state), self._info.generator
        if isinstance(place, int):
            args = self._info.complete(args)
            return (*args[:place], own, *args[place + 1 :]), kwargs
        return args, kwargs | {str(place): own}


def produced(
    info: OperatorInfo, args: tuple[Any, ...], result: Any, original: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """The tensors that a call has written or made."""
    return _written(info, args) + tensors_in(result) + tensors_in(original)


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def aligned_storage(
    size_bytes: int,
    like_address: int,
    allocate: Callable[[int], torch.UntypedStorage] | None = None,
) -> torch.UntypedStorage:
    """New memory whose address is aligned no better, and no worse, than another."""
    lead = like_address % _ALIGNMENT_BYTES
    size_bytes += lead
    whole = allocate(size_bytes) if allocate else torch.UntypedStorage(size_bytes, device="cpu")
    return whole[lead:] if lead else whole


def _storage_with(data: bytes, like_address: int) -> tuple[torch.UntypedStorage, int]:
    storage = aligned_storage(len(data), like_address)
    ctypes.memmove(storage_address(storage), data, len(data))
    return storage, 0


def _layout_of(tensor: torch.Tensor, source: Value | SmallCopy | None) -> Operand:
    offset = int(tensor.storage_offset())
    return Operand(
        source, offset, tensor.dtype, tensor.shape, tensor.stride(), tensor.requires_grad
    )


def _build(argument: Any, storages: Mapping[Value, torch.UntypedStorage]) -> Any:
    if type(argument) is list:
        return [_build(item, storages) for item in argument]
    if type(argument) is not Operand:
        return argument
    source, offset, dtype, shape, strides, requires_grad = argument
    if source is None:
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    storage, offset = (storages[source], offset) if isinstance(source, Value) else source()
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.set_(storage, offset, shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.storage_offset()


def _written(info: OperatorInfo, args: tuple[Any, ...]) -> list[torch.Tensor]:
    return [args[index] for index, written in info.positional if written]
