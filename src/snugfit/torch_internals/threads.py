"""torch's OpenMP threads."""

import ctypes

import torch


def work_alone() -> None:
    """Keeps the calling thread's operators on that thread. `set_num_threads` would reach others.

    With a second team, libgomp has more threads than cores. It then sends the first team to sleep
    after each operator, and each of the next must wake it.
    """
    if torch.get_num_threads() > 1 and torch.backends.openmp.is_available():  # torch has set it now
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)
