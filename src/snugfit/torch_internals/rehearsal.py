"""Tries the private interfaces once, since one can keep its name and change its ways."""

import functools
from typing import Any

import torch

from snugfit.torch_internals.autograd import in_backward
from snugfit.torch_internals.dispatch import (
    BelowAutograd,
    Interceptor,
    OperatorInfo,
    bare_kernels,
    has_dispatch_modes,
    interceptor,
)
from snugfit.torch_internals.requirements import unsupported
from snugfit.torch_internals.switches import read_switches
from snugfit.torch_internals.tensors import is_ordinary, plain_tensors


@functools.cache
def rehearse() -> None:
    """Raises `SnugfitError` unless operators can be traced. No `Runtime` may be active."""
    try:
        with torch.inference_mode(False):
            problem = _first_problem(interceptor())
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        problem = f"fails a trial with {type(error).__name__}: {reason}"
        raise unsupported("memory", f"torch {torch.__version__} {problem}") from error
    if problem:
        raise unsupported("memory", f"torch {torch.__version__} {problem}")


def _first_problem(hooks: Interceptor) -> str | None:
    seen = []

    def handler(info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        seen.append((info.name, info.positional))
        return info.run(*args, **kwargs)

    # Only that these can be called. They are otherwise first used in the middle of a step.
    read_switches("cpu"), in_backward(), has_dispatch_modes()
    with bare_kernels():
        tensor = torch.ones(2, dtype=torch.float32, device="cpu")
    if not (is_ordinary(tensor) and list(plain_tensors(tensor))):
        return "does not show where a tensor's memory is"

    expected = [("add_", ((0, True), (1, False)))]
    hooks.handler = handler
    try:
        hooks.turn(True)
        tensor.view(1, 2).add_(1)
        if seen != expected:
            return "does not let snugfit trace its operators"
        with bare_kernels():
            tensor.add_(1)
        if seen != expected:
            return "does not let snugfit recompute an operator unseen"
    finally:
        hooks.stop()
    with BelowAutograd(handler):
        tensor.add_(1)
    return None if seen == 2 * expected else "does not let snugfit run an operator in tiles"
