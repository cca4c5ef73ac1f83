"""Lets an operator draw from a shared generator, and learns the state that it drew from.

The program's own call always draws from the program's own generator, as in plain PyTorch. Other
threads wait meanwhile (`native/core/torch_mutexes.h`), so the state read just before is the one
that a recomputation must start from.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from snugfit.memory.cpu.core import load_core
from snugfit.torch_internals import OperatorInfo, bare_kernels, generator_address

# A hook or a signal handler may wait, in mid-draw, for a thread that wants to draw too.
_PATIENCE_SECONDS = 1.0

_rrelu = functools.partial(torch.rrelu, training=True)


@dataclass
class Draw:
    state: torch.Tensor  # of the generator, at the start
    is_repeatable: bool = False  # known at the end: nothing but the operator drew


@functools.cache
def can_reserve() -> bool:
    """Whether this torch takes its generators' mutexes where the core sees it. Hooks them."""
    return bool(load_core().hook_mutexes()) and _count_locks(torch.Tensor.uniform_) == 1


@functools.cache
def _count_locks(draw: Callable[..., object]) -> int:
    core, generator = load_core(), torch.Generator()
    core.reserve_generator(0, generator_address(generator), 0)
    with bare_kernels():
        generator.get_state()
        draw(torch.zeros(1, device="cpu"), generator=generator)
    return int(core.release_generator(0)) - 1


@contextlib.contextmanager
def drawing(
    generator: torch.Generator,
    info: OperatorInfo,
    *,
    on_gpu: bool = False,
    patience_seconds: float = _PATIENCE_SECONDS,
) -> Iterator[Draw]:
    """Around one run of a random operator. Other threads wait for at most `patience_seconds`."""
    core, is_hooked = load_core(), can_reserve()
    own_locks = 1
    if is_hooked and not on_gpu and info.name.startswith("rrelu"):  # not every torch locks for it
        own_locks = _count_locks(_rrelu)
    try:
        core.reserve_generator(on_gpu, generator_address(generator), patience_seconds)
        with bare_kernels():
            draw = Draw(generator.get_state())
        yield draw
    finally:
        locks = core.release_generator(on_gpu)
    # One lock has read the state. One more than the operator takes is a hook's, or a handler's.
    draw.is_repeatable = is_hooked and 1 <= locks <= 1 + own_locks
