"""Keeping `torch.compile` from running generated code.

The public way, the stance "force_eager", also stops the tracing that `torch.cond` and
`flex_attention` do for themselves, without which the tensors in their closures get no gradients.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

COMPILER_MODULE = "torch._dynamo.eval_frame"

# Their backends generate nothing: they are "eager", "aot_eager", their kin, and that of an export.
_DISPATCHING_MODULES = ("torch._dynamo.backends.debugging", COMPILER_MODULE)

_NAMES = ("_callback_from_stance", "_stance", "DynamoStance")


def problem_with_compiler() -> str | None:
    """As `problem_with`, but `COMPILER_MODULE` need not be in its package yet."""
    missing = [name for name in _NAMES if not hasattr(sys.modules[COMPILER_MODULE], name)]
    return f"this torch lacks {COMPILER_MODULE}.{missing[0]}" if missing else None


@contextlib.contextmanager
def skipping_compiled_code(on_skip: Callable[[], None]) -> Iterator[None]:
    """On every thread, for functions compiled before too. `COMPILER_MODULE` must be imported."""
    frames: Any = sys.modules[COMPILER_MODULE]
    by_stance = frames._callback_from_stance
    # Under any other stance, `fullgraph=True` raises an error if nothing was compiled.
    eager, displaced = frames.DynamoStance("force_eager"), frames._stance

    def choose(callback: Any) -> Any:
        nonlocal displaced
        stance = frames._stance
        if not callback or _dispatches(callback):
            return callback if stance is eager else by_stance(callback)
        if stance.stance != "force_eager":
            displaced, frames._stance = stance, eager
            on_skip()
        return None

    frames._callback_from_stance = choose
    try:
        yield
    finally:
        frames._callback_from_stance = by_stance
        if frames._stance is eager:
            frames._stance = displaced


def _dispatches(backend: Any) -> bool:
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    backend = getattr(backend, "compiler_fn", backend)
    return getattr(backend, "__module__", None) in _DISPATCHING_MODULES
