"""Cuts torch's heavy operators in two: the first rows or images for the device, the rest for torch.

Each function takes an operator's arguments. It returns None for whatever it is not sure of, errors
included, which torch then runs or refuses as ever.
"""

from collections.abc import Callable

from snugfit.compute.jobs.convolving import convolution, convolution_backward
from snugfit.compute.jobs.job import Job
from snugfit.compute.jobs.multiplying import addmm, bmm, mm

__all__ = ["JOBS", "Job"]

JOBS: dict[str, Callable[..., Job | None]] = {
    function.__name__: function for function in (mm, bmm, addmm, convolution, convolution_backward)
}
