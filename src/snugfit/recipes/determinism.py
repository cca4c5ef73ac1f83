"""A resumed run must have the same bits, which CUDA's quickest kernels do not give."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from snugfit.errors import warn
from snugfit.system.patching import wrapped
from snugfit.torch_internals import overriding

_COMPLAINT = " does not have a deterministic implementation"

# These have a deterministic form, but take it only where torch is told to refuse all others.
_STUBBORN = [
    f"aten::_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient")
]


@contextlib.contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """A kernel with no such form runs all the same, since a step cannot be taken back."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(_demanding("warn"))
            stack.enter_context(wrapped(warnings, "showwarning", _show))
            stack.enter_context(overriding(_STUBBORN, _insist))
            backends = torch.backends.cuda
            stack.callback(backends.enable_cudnn_sdp, backends.cudnn_sdp_enabled())
            backends.enable_cudnn_sdp(False)  # it has no such form, and its rivals do
        yield


@contextlib.contextmanager
def _demanding(mode: str) -> Iterator[None]:
    before = torch.get_deterministic_debug_mode()
    try:
        torch.set_deterministic_debug_mode(mode)
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


def _insist(name: str, args: object, kwargs: object, run: Callable[[], Any]) -> Any:
    with _demanding("error"):
        return run()


def _show(show: Callable[..., None], message: object, *args: Any, **kwargs: Any) -> None:
    kernel, is_complaint, _ = str(message).partition(_COMPLAINT)
    if not is_complaint:
        show(message, *args, **kwargs)
        return
    warnings.filterwarnings("ignore", f".*{_COMPLAINT}")
    warn(
        f"This model needs {kernel}, whose last bits vary on a GPU. So two runs of this job, or a "
        "resumed one, may differ a little."
    )
