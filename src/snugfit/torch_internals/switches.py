"""The global and per-thread settings that decide which kernel runs, and so its last bits."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

_C: Any = torch._C


def _flushes_denormals(smallest: float = sys.float_info.min) -> bool:
    return smallest / 2 == 0


def _precision(operation: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (
        functools.partial(_C._get_fp32_precision_getter, "mkldnn", operation),
        functools.partial(_C._set_fp32_precision_setter, "mkldnn", operation),
    )


_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_C._get_mkldnn_enabled, _C._set_mkldnn_enabled),
    (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    (_flushes_denormals, torch.set_flush_denormal),
    _precision("matmul"),
    _precision("conv"),
)


def read_switches() -> list[Any]:
    return [read() for read, _ in _SWITCHES]


@contextlib.contextmanager
def switched(wanted: list[Any]) -> Iterator[None]:
    """Puts the settings as `read_switches` once found them."""
    changes = [
        (write, now, then)
        for (read, write), then in zip(_SWITCHES, wanted, strict=True)
        if (now := read()) != then
    ]
    try:
        for write, _, then in changes:
            write(then)
        yield
    finally:
        for write, now, _ in changes:
            write(now)
