"""Puts a snapshot back into the user's own objects.

The state is first matched against the snapshot, and every byte that it needs is checked. Only then
is anything changed. Tensors are decoded in place, so there is no second copy of the model.
"""

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from snugfit import optimizer_state
from snugfit.errors import BudgetError, SnapshotError, warn
from snugfit.snapshots import access, tree
from snugfit.snapshots.arrays import View, describe_array, is_writable
from snugfit.snapshots.capture import identity, tensor_problem
from snugfit.snapshots.loading import array_numbers, build, load_arrays
from snugfit.snapshots.reader import Readable
from snugfit.snapshots.records import Array, chain
from snugfit.snapshots.stateful import Stateful, set_random_state, stateful
from snugfit.snapshots.tree import Keys, Special

# Finishes a part of the state once the arrays are there, and returns what belongs in its place.
_Finish = Callable[[], Any]


def restore(snapshot: Readable, state: Any) -> None:
    plan = _Plan(snapshot.manifest.arrays)
    if not _can_change(state):
        raise SnapshotError(
            f"A {type(state).__name__} cannot be restored in place. Use a dict, or load()."
        )
    finish = plan.match(state, snapshot.state, ())
    random = plan.new(tree.decode(snapshot.manifest.random))

    arrays = snapshot.manifest.arrays
    in_place = sorted(plan.in_place.values(), key=lambda pair: pair[0])
    snapshot.check(link for n, _ in in_place for chunk in arrays[n].chunks for link in chain(chunk))
    plan.loaded.update(load_arrays(snapshot, sorted(plan.wanted)))
    for load_state in plan.first:  # what may yet refuse does so while the model is untouched
        load_state()
    reach = access.current()
    snapshot.read((arrays[n], View(value, arrays[n], reach).write) for n, value in in_place)
    finish()
    try:
        set_random_state(random())
    except (AttributeError, RuntimeError, *tree.MALFORMED) as error:
        raise SnapshotError(f"The saved random state cannot be restored: {error}") from error

    if any(arrays[n].rounded for n in (*plan.wanted, *(number for number, _ in in_place))):
        reach.exact = False
        warn("The optimizer's moments were saved as bf16, so this run is not bit-identical.")


class _Plan:
    def __init__(self, arrays: tuple[Array, ...]) -> None:
        self.in_place: dict[tuple[Any, ...], tuple[int, Any]] = {}  # by the target's identity
        self.wanted: set[int] = set()  # the arrays that become new values
        self.loaded: dict[int, Any] = {}
        self.first: list[_Finish] = []
        self._arrays = arrays
        self._containers: dict[int, Any] = {}  # what was saved for each, by its `id`

    def new(self, saved: Any) -> _Finish:
        self.wanted.update(array_numbers(saved))
        return lambda: build(saved, self.loaded)

    def match(self, target: Any, saved: Any, keys: Keys) -> _Finish:
        if owner := stateful(target):
            return self._object(target, owner, saved, keys)
        if isinstance(saved, Special) and saved.tag == "object" and (_is_live(target) or not keys):
            saved = saved.value  # a model, into its `state_dict()`
        if _is_array(target):
            return self._array(target, saved, keys)
        if isinstance(target, MutableMapping | list | deque | set) and not _is_live(target):
            # One container in two places, as after `best = last = {}`, can take one content.
            first = self._containers.setdefault(id(target), saved)
            if first is not saved and repr(first) != repr(saved):
                return self.new(saved)
        if isinstance(target, Mapping) and isinstance(saved, dict):
            return self._mapping(target, saved, keys)
        if isinstance(target, list | tuple | deque) and isinstance(saved, list | tuple | deque):
            return self._sequence(target, saved, keys)
        if isinstance(target, set) and isinstance(saved, set):
            value = self.new(saved)
            return lambda: _refill(target, target.update, value())
        if _is_live(target) or not keys:  # nothing could take the state's own place
            raise _mismatch(keys, f"is a {type(target).__name__}, but was saved as something else")
        return self.new(saved)

    def _array(self, target: Any, saved: Any, keys: Keys) -> _Finish:
        array = self._saved_array(saved)
        if not array:
            raise _mismatch(keys, "is an array, but was saved as something else")
        own = describe_array(target, "")
        if (own.kind, own.dtype, own.shape) != (array.kind, array.dtype, array.shape):
            raise _mismatch(keys, f"is {_summary(own)}, but was saved as {_summary(array)}")
        if not is_writable(target):
            return self.new(saved)
        number, _ = self.in_place.setdefault(
            identity(target, access.current()), (saved.value, target)
        )
        if [c.digest for c in self._arrays[number].chunks] != [c.digest for c in array.chunks]:
            raise _mismatch(keys, f"is tied to {self._arrays[number].name}, but was saved apart")
        return lambda: target

    def _mapping(self, target: Any, saved: dict[Any, Any], keys: Keys) -> _Finish:
        saved = {build(key, {}): item for key, item in saved.items()}
        for key, item in target.items():
            if key not in saved and (not keys or _is_live(item)):
                raise _mismatch((*keys, key), "is not in the snapshot")
        # A program may ask for the model alone, and then has no use for the optimizer.
        items = {
            key: self.match(target[key], item, (*keys, key)) if key in target else self.new(item)
            for key, item in saved.items()
            if key in target or all(special.tag != "object" for _, special in tree.specials(item))
        }

        def finish() -> Any:
            values = {key: item() for key, item in items.items()}
            if not isinstance(target, MutableMapping):
                return values
            target.clear()
            for key, value in values.items():
                target[key] = value
            return target

        return finish

    def _sequence(self, target: Any, saved: Any, keys: Keys) -> _Finish:
        # What passes through a queue is not its own to overwrite: it may be a view of the data.
        own = [] if isinstance(target, deque) and not _has_owner(target) else list(target)
        for index, item in enumerate(own[len(saved) :], start=len(saved)):
            if _is_owner(item):
                raise _mismatch((*keys, index), "is not in the snapshot")
        items = [
            self.match(own[index], item, (*keys, index)) if index < len(own) else self.new(item)
            for index, item in enumerate(saved)
        ]

        def finish() -> Any:
            values = [item() for item in items]
            if not isinstance(target, tuple):
                return _refill(target, target.extend, values)
            named = len(getattr(target, "_fields", ())) == len(values) > 0
            return type(target)(*values) if named else tuple(values)

        return finish

    def _object(self, target: Any, owner: Stateful, saved: Any, keys: Keys) -> _Finish:
        if isinstance(saved, Special) and saved.tag == "object":
            saved = saved.value
        if owner.set is None:
            raise _mismatch(keys, "has no load_state_dict()")
        if isinstance(target, torch.nn.Module):
            state = self._module(target, saved, keys)
        elif isinstance(target, torch.optim.Optimizer):
            state = self._optimizer(target, saved, keys)
        else:  # nothing says that the tensors in its state are its own to overwrite
            state = self.new(saved)
            self.first.append(lambda: _load_state(owner, state(), keys))
            return lambda: target

        def finish() -> Any:
            _load_state(owner, loaded := state(), keys)
            if isinstance(target, torch.optim.Optimizer):
                optimizer_state.undo_casts(target, loaded)
            return target

        return finish

    def _module(self, module: torch.nn.Module, saved: Any, keys: Keys) -> _Finish:
        own = module.state_dict()
        # Extra state is for the module itself to take in.
        placeholders = _placeholders(module) | {k for k in own if k.endswith("_extra_state")}
        if not isinstance(saved, dict):
            raise _mismatch(keys, "is a module, but was saved as something else")
        for key in (*own, *saved):
            if (key in own) != (key in saved):
                place = "snapshot" if key in own else "module"
                raise _mismatch((*keys, key), f"is not in the {place}")
        items = {
            key: self._array(own[key], item, (*keys, key))
            if _is_array(own[key]) and key not in placeholders
            else self.new(item)
            for key, item in saved.items()
        }
        metadata = self.new(getattr(saved, "_metadata", None))

        def finish() -> Any:
            state = type(saved)({key: item() for key, item in items.items()})
            if hasattr(saved, "_metadata"):
                vars(state)["_metadata"] = metadata()
            return state

        return finish

    def _optimizer(self, optimizer: torch.optim.Optimizer, saved: Any, keys: Keys) -> _Finish:
        own = optimizer.state_dict()
        if (sizes := optimizer_state.group_sizes(own)) is None:
            return self.new(saved)  # a wrapper, with a state of its own making
        if sizes != (saved_sizes := optimizer_state.group_sizes(saved)):
            raise _mismatch(
                keys, f"has groups of {sizes} parameters, but was saved with {saved_sizes}"
            )
        if setting := optimizer_state.lacking_setting(own, saved):
            raise _mismatch(keys, f"was saved by another kind of optimizer, with no {setting!r}")
        if type(optimizer).__module__.startswith("torch.optim."):  # others may factor their moments
            for parameter, key, item in optimizer_state.slots(optimizer, saved):
                array = self._saved_array(item) if key in optimizer_state.MOMENTS else None
                if array and not is_lazy(parameter) and array.shape != parameter.shape:
                    shape = list(parameter.shape)
                    problem = f"has a parameter of shape {shape}, but {key} of {_summary(array)}"
                    raise _mismatch(keys, problem)

        def part(target: Any, item: Any, keys: Keys) -> _Finish:
            if isinstance(target, dict) and type(item) is dict:
                parts = {k: part(target.get(k), v, (*keys, k)) for k, v in item.items()}
                return lambda: {build(key, {}): finish() for key, finish in parts.items()}
            # Counters are small, and may be shared among parameters.
            if (array := self._saved_array(item)) and array.shape and _is_array(target):
                return self._array(target, item, keys)
            return self.new(item)

        return part(own, saved, keys)

    def _saved_array(self, saved: Any) -> Array | None:
        is_array = isinstance(saved, Special) and saved.tag == "array"
        return self._arrays[saved.value] if is_array else None


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return tensor_problem(value) is None
    return isinstance(value, np.ndarray)


def _is_live(value: Any) -> bool:
    """Whether others refer to what it holds, so that replacing it would restore nothing."""
    if _is_array(value) or stateful(value):
        return True
    return any(_is_live(item) for _, item in tree.children(value))


def _is_owner(value: Any) -> bool:
    return bool(stateful(value)) or isinstance(value, torch.nn.Parameter)


def _has_owner(value: Any) -> bool:
    return _is_owner(value) or any(_has_owner(item) for _, item in tree.children(value))


def _can_change(state: Any) -> bool:
    if isinstance(state, tuple):
        return all(map(_can_change, state))
    mutable = isinstance(state, MutableMapping | list | deque | set)
    return mutable or bool(stateful(state)) or (_is_array(state) and is_writable(state))


def _placeholders(module: torch.nn.Module) -> set[str]:
    """Buffers that their layers may resize on loading, as quantization's observers do."""
    return {
        name
        for prefix, layer in module.named_modules()
        if type(layer)._load_from_state_dict is not torch.nn.Module._load_from_state_dict
        for name, buffer in layer.named_buffers(prefix, recurse=False)
        if not is_lazy(buffer) and buffer.numel() <= 1
    }


def _refill(container: Any, fill: Callable[[Any], None], values: Any) -> Any:
    container.clear()
    fill(values)
    return container


def _load_state(owner: Stateful, state: Any, keys: Keys) -> None:
    assert owner.set
    try:
        owner.set(state)
    except BudgetError:
        raise
    except (AttributeError, RuntimeError, *tree.MALFORMED) as error:
        raise SnapshotError(f"{tree.describe(keys)} refused its saved state: {error}") from error


def _summary(array: Array) -> str:
    return f"{array.kind} {array.dtype} of shape {list(array.shape)}"


def _mismatch(keys: Keys, problem: str) -> SnapshotError:
    return SnapshotError(f"{tree.describe(keys)} {problem}. Nothing was restored.")
