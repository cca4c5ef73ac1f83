"""The global and per-thread settings that decide which kernel runs, and so its last bits."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]  # to read it, and to write it


def _flushes_denormals(smallest: float = sys.float_info.min) -> bool:
    return smallest / 2 == 0


def _precision(backend: str, operation: str) -> _Switch:
    return (
        functools.partial(_C._get_fp32_precision_getter, backend, operation),
        functools.partial(_C._set_fp32_precision_setter, backend, operation),
    )


def _named(name: str) -> _Switch:
    write = getattr(_C, f"_set_{name}")
    return getattr(_C, f"_get_{name}"), lambda to: write(*to) if type(to) is tuple else write(to)


@functools.cache
def _switches(device_type: str) -> list[_Switch]:
    everywhere: list[_Switch] = [
        (torch.is_grad_enabled, _C._set_grad_enabled),
        (torch.get_default_dtype, torch.set_default_dtype),
    ]
    if device_type == "cpu":
        return [
            *everywhere,
            (torch.get_num_threads, torch.set_num_threads),
            (_flushes_denormals, torch.set_flush_denormal),
            *map(_named, ("mkldnn_enabled", "nnpack_enabled")),
            *(_precision("mkldnn", operation) for operation in ("matmul", "conv")),
        ]
    return [
        *everywhere,
        *map(_named, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
        *(_named(f"cublas_allow_{kind}_reduced_precision_reduction") for kind in ("fp16", "bf16")),
        _named("cublas_allow_fp16_accumulation"),
        *(_precision("cuda", operation) for operation in ("matmul", "conv")),
        (
            lambda: (
                _C._get_deterministic_algorithms(),
                _C._get_deterministic_algorithms_warn_only(),
            ),
            lambda to: _C._set_deterministic_algorithms(to[0], warn_only=to[1]),
        ),
    ]


def read_switches(device_type: str) -> list[Any]:
    return [read() for read, _ in _switches(device_type)]


@contextlib.contextmanager
def switched(device_type: str, wanted: list[Any]) -> Iterator[None]:
    """Puts the settings as `read_switches` once found them."""
    changes = [
        (write, now, then)
        for (read, write), then in zip(_switches(device_type), wanted, strict=True)
        if (now := read()) != then
    ]
    try:
        for write, _, then in changes:
            write(then)
        yield
    finally:
        for write, now, _ in changes:
            write(now)
