"""What a runtime tells the report."""

from dataclasses import dataclass

from snugfit.plan.records import TracedStep
from snugfit.stats import Stats
from snugfit.system.endurance import Endurance


@dataclass(frozen=True, kw_only=True)
class Run:
    stats: Stats
    seconds: float  # since the block began
    drive: Endurance  # the swap folder's
    snapshot_bytes: int = 0  # that `Snapshots` has written inside the block
    steady_bytes_per_day: float | None = None  # of swap, once enough steady steps were measured
    step: TracedStep | None = None
    gpu_step: TracedStep | None = None
    shareable_flops: int = 0  # of the operators that an OpenCL device could have had a share of
    device_flops: int = 0  # the part that it had
