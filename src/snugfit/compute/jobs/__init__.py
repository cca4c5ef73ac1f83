"""Cuts heavy operators in two: the first rows, images or sequences go to the device.

Each function takes an operator's arguments. It returns None for whatever it is not sure of, errors
included, which torch then runs or refuses as ever.
"""

from collections.abc import Callable

from snugfit.compute.jobs import attending
from snugfit.compute.jobs.convolving import convolution, convolution_backward
from snugfit.compute.jobs.frozen import frozen_product
from snugfit.compute.jobs.job import Job
from snugfit.compute.jobs.multiplying import addmm, bmm, mm

__all__ = ["JOBS", "Job"]

JOBS: dict[str, Callable[..., Job | None]] = {
    **{f"aten::{job.__name__}": job for job in (mm, bmm, addmm, convolution, convolution_backward)},
    f"aten::{attending.NAME}": attending.attention,
    f"aten::{attending.NAME}_backward": attending.attention_backward,
    "snugfit::frozen_product": frozen_product,
}
