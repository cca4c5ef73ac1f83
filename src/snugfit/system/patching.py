"""Replaces an attribute of a module, a class or an instance for the length of a block."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar

_METH_VARARGS_AND_KEYWORDS = 3


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Builtin(ctypes.Structure):
    """CPython's `PyCFunctionObject`, after its header."""

    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("method", "self", "module", "weakrefs", "vectorcall")
    )


# It takes what such a method does: its `self`, the arguments and the keywords.
_CALL_SELF = _MethodDef(
    b"diverted",
    ctypes.cast(ctypes.pythonapi.PyObject_Call, ctypes.c_void_p),
    _METH_VARARGS_AND_KEYWORDS,
)
_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Layer(contextlib.ExitStack):
    """One wrapper of a function. If it ends while a later one lasts, it only lets calls through."""

    _piles: ClassVar[dict[Hashable, list["_Layer"]]] = {}

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        super().__init__()
        self.wrapper = wrapper

    @contextlib.contextmanager
    def on(self, key: Hashable, patch: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        self.enter_context(patch)
        (pile := self._piles.setdefault(key, [])).append(self)
        try:
            yield
        finally:
            self.wrapper = _let_through
            while pile and pile[-1].wrapper is _let_through:
                pile.pop().close()
            if not pile:
                del self._piles[key]


def _let_through(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


def wrapped(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Calls go to `wrapper`, with the original before their arguments."""
    original, layer = getattr(owner, name), _Layer(wrapper)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return layer.wrapper(original, *args, **kwargs)

    return layer.on((id(owner), name), replaced(owner, name, function))


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name)  # None if it is inherited
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextlib.contextmanager
def removed(owner: object, name: str) -> Iterator[None]:
    own = vars(owner)[name]
    delattr(owner, name)
    try:
        yield
    finally:
        setattr(owner, name, own)


def diverted(
    builtin: Callable[..., Any], wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """As `wrapped`, for a function written in C, by whatever name it has been imported."""
    layer = _Layer(wrapper)
    return layer.on(id(builtin), _diverted(builtin, layer))


@contextlib.contextmanager
def _diverted(builtin: Callable[..., Any], layer: _Layer) -> Iterator[None]:
    fields = _Builtin.from_address(id(builtin) + object.__basicsize__)
    before = bytes(fields)
    original = _new_builtin(fields.method, fields.self, fields.module)

    def function(*args: Any, **kwargs: Any) -> Any:  # its frame keeps it alive during a call
        return layer.wrapper(original, *args, **kwargs)

    after = _Builtin(ctypes.addressof(_CALL_SELF), id(function), fields.module)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))  # the collector finds it in `fields`
    try:
        _overwrite(fields, after)
        yield
    finally:
        _overwrite(fields, _Builtin.from_buffer_copy(before))
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(function))


def _overwrite(fields: _Builtin, new: _Builtin) -> None:
    """At once, so that no other thread can call half of each."""
    new.weakrefs = fields.weakrefs
    memoryview(fields).cast("B")[:] = bytes(new)
