"""Nested Python data as JSON, exactly and without pickle.

None, booleans, text, and numbers that JSON holds exactly stand for themselves. Anything else is a
list that starts with a tag. What needs torch or NumPy is a `Special` here, which others resolve.
"""

import functools
import math
import struct
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.errors import SnapshotError

MAX_DEPTH = 64

Keys = tuple[Any, ...]  # from the top of a state to one of its values


@dataclass(frozen=True)
class Special:
    tag: str
    value: Any


Convert = Callable[[Any, Keys], Special | None]

_SPECIAL_TAGS = {"array", "object", "scalar", "sparse", "size", "dtype", "device"}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
_FLOAT = struct.Struct(">d")


def describe(keys: Keys) -> str:
    """Such as "state['model']['fc.bias']"."""
    return "state" + "".join(f"[{key!r}]" for key in keys)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def encode(value: Any, convert: Convert, keys: Keys = (), depth: int = 0) -> Any:
    """`convert` is asked first about all but the simplest values."""
    if depth > MAX_DEPTH:
        raise SnapshotError(
            f"{describe(keys[:4])} is nested more than {MAX_DEPTH} deep, or contains itself."
        )

    def inner(item: Any, *key: Any) -> Any:
        return encode(item, convert, (*keys, *key), depth + 1)

    def constant(item: Any) -> Any:
        return encode(item, functools.partial(_constant, convert), keys, depth + 1)

    kind = type(value)
    if value is None or kind is bool:
        return value
    if kind is int:
        return value if abs(value) < 2**63 else ["int", hex(value)]
    if kind is float:
        return value if math.isfinite(value) else ["float", _FLOAT.pack(value).hex()]
    if kind is str:  # JSON would join two lone surrogates into one character
        plain = value.isascii() or not any("\ud800" <= c <= "\udfff" for c in value)
        return value if plain else ["text", value.encode(errors="surrogatepass").hex()]
    if special := convert(value, keys):
        return [special.tag, inner(special.value)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is complex:
        return ["complex", inner(value.real), inner(value.imag)]
    if kind is range:
        return ["range", inner(value.start), inner(value.stop), inner(value.step)]
    if isinstance(value, Path):
        return ["path", inner(str(value))]
    if isinstance(value, Mapping):
        tag = next((tag for tag, base in _MAPPINGS.items() if isinstance(value, base)), "dict")
        # A module's state carries the versions of its layers.
        node = [tag, constant(getattr(value, "_metadata", None))] if tag == "ordered" else [tag]
        for key, item in value.items():
            node += [constant(key), inner(item, key)]
        return node
    for tag, base in (*_SEQUENCES.items(), ("deque", deque)):
        if isinstance(value, base):
            is_set = isinstance(value, set | frozenset)
            items = [constant(x) if is_set else inner(x, index) for index, x in enumerate(value)]
            return [tag, value.maxlen, *items] if base is deque else [tag, *items]
    raise SnapshotError(
        f"{describe(keys)} is a {kind.__qualname__}, which a snapshot cannot hold: nothing is "
        "pickled. Use tensors, arrays, plain values and containers, or give it state_dict() and "
        "load_state_dict()."
    )


def _constant(convert: Convert, value: Any, keys: Keys) -> Special | None:
    """A key or a member of a set must still be equal to itself after a round trip."""
    special = convert(value, keys)
    if special and special.tag in ("array", "object", "sparse"):
        raise SnapshotError(
            f"{describe(keys)} has a {type(value).__qualname__} as a key or a set's member, which "
            "a snapshot cannot hold."
        )
    return special


def decode(node: Any, depth: int = 0) -> Any:
    """Raises one of `MALFORMED` if `encode` cannot have made this."""
    if depth > MAX_DEPTH:
        raise ValueError("it is nested too deep")
    if type(node) is dict:
        raise TypeError("a value has no tag")
    if type(node) is not list:
        return node
    tag, items = node[0], [decode(item, depth + 1) for item in node[1:]]
    if tag in _SPECIAL_TAGS:
        return Special(tag, *items)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    if tag in _MAPPINGS:
        metadata = items.pop(0) if tag == "ordered" else None
        mapping = _MAPPINGS[tag](dict(zip(items[::2], items[1::2], strict=True)))
        if metadata is not None:
            mapping._metadata = metadata
        return mapping
    return _DECODERS[tag](*items)


MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError, struct.error)

_DECODERS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": lambda digits: _FLOAT.unpack(bytes.fromhex(digits))[0],
    "text": lambda digits: bytes.fromhex(digits).decode(errors="surrogatepass"),
    "bytes": bytes.fromhex,
    "complex": complex,
    "range": range,
    "path": Path,
    "deque": lambda most, *items: deque(items, most),
}


def children(data: Any) -> Iterator[tuple[Any, Any]]:
    """The keys and values of a container. Anything else has none."""
    if isinstance(data, Mapping):
        yield from data.items()
    elif isinstance(data, list | tuple | deque | set | frozenset):
        yield from enumerate(data)


def specials(data: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Special]]:
    """Those among the values of decoded data, and in each other."""
    if isinstance(data, Special):
        yield keys, data
        yield from specials(data.value, keys)
    for key, item in children(data):
        yield from specials(item, (*keys, key))


def resolve(data: Any, function: Callable[[Special], Any]) -> Any:
    """A copy of decoded data, with `function` of each `Special` in its place, innermost first."""
    if isinstance(data, Special):
        return function(Special(data.tag, resolve(data.value, function)))
    if isinstance(data, dict):
        copy = type(data)({resolve(k, function): resolve(v, function) for k, v in data.items()})
        if hasattr(data, "_metadata"):
            vars(copy)["_metadata"] = resolve(data._metadata, function)
        return copy
    if isinstance(data, list | tuple | deque | set | frozenset):
        items = [resolve(item, function) for item in data]
        return deque(items, data.maxlen) if isinstance(data, deque) else type(data)(items)
    return data
