"""Replaces an attribute of a module, a class or an instance for the length of a block."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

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


def wrapped(
    owner: object, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Calls go to `wrapper`, with the original before their arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return replaced(owner, name, function)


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


@contextlib.contextmanager
def diverted(builtin: Callable[..., Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    """As `wrapped`, for a function written in C, by whatever name it has been imported."""
    fields = _Builtin.from_address(id(builtin) + object.__basicsize__)
    before = bytes(fields)
    original = _new_builtin(fields.method, fields.self, fields.module)

    def function(*args: Any, **kwargs: Any) -> Any:  # its frame keeps it alive during a call
        return wrapper(original, *args, **kwargs)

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
