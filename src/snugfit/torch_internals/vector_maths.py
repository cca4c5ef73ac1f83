"""A race in the MKL that torch's x86-64 wheels contain: pytorch/pytorch#188792."""

import torch

from snugfit.torch_internals.dispatch import bare_kernels


def settle_vector_maths() -> None:
    """Makes MKL choose its kernels for `tanh`, `exp` and the like now, on one thread.

    The first call stores the processor's type in two steps. A second thread that reads it between
    them runs a kernel of half the precision, so recomputing would not repeat that call's bits.
    """
    with bare_kernels():
        torch.ones(1, dtype=torch.float32, device="cpu").tanh()
