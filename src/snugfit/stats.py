"""What a runtime has done so far."""

from dataclasses import dataclass

from snugfit.units import format_size


@dataclass(frozen=True, kw_only=True)
class Stats:
    steps: int
    budget_bytes: int
    peak_bytes: int  # the process's `VmHWM`, which includes the time before the runtime
    overrun_bytes: int  # how far the peak is above the budget, or 0
    worker_bytes: int  # the most seen in child processes, which are outside the budget
    swap_written_bytes: int
    swap_read_bytes: int
    stall_seconds: float  # spent waiting for the drive
    plans: int  # how many times the planner ran
    write_limit: str = ""  # in words, with what "auto" assumes of the drive
    learning_written_bytes: int = 0  # the part of the swap writes that was one-off
    reread_bytes: int = 0  # of unchanged weights, from the model's own files
    recomputed_ops: int = 0
    tiled_ops: int = 0
    device: str = ""  # the OpenCL device and how it reaches memory, if one was opened
    device_ops: int = 0  # operators that it took a share of
    device_copied_bytes: int = 0  # of tensors, to it and back
    gpu: str = ""  # the CUDA device, if there is a budget for it
    gpu_budget_bytes: int = 0
    gpu_peak_bytes: int = 0  # the most that torch has reserved there
    gpu_moved_bytes: int = 0  # from it and back
    joules: float | None = None  # measured during steps, or None if no sensor could
    joules_per_step: float | None = None
    exact: bool = True  # results equal plain PyTorch's bit for bit
    inexact_cause: str = ""  # in words, if they do not

    def __str__(self) -> str:
        memory = f"peak {format_size(self.peak_bytes)}, budget {format_size(self.budget_bytes)}"
        if self.overrun_bytes:
            memory += f", OVER by {format_size(self.overrun_bytes)}"
        if self.worker_bytes:
            memory += f", and {format_size(self.worker_bytes)} in worker processes"
        written, read = format_size(self.swap_written_bytes), format_size(self.swap_read_bytes)
        if self.learning_written_bytes:
            written += f" ({format_size(self.learning_written_bytes)} of it one-off)"
        rows = {
            "steps": str(self.steps),
            "memory": memory,
            "swap": f"{written} written, {read} read, {self.stall_seconds:.1f} s spent waiting",
            "wear": self.write_limit and f"write limit: {self.write_limit}",
            "rework": f"{self.recomputed_ops} operators recomputed, {self.tiled_ops} tiled, "
            f"{format_size(self.reread_bytes)} read again from model files",
            "device": self.device
            and f"{self.device}: {self.device_ops} operators shared, "
            f"{format_size(self.device_copied_bytes)} copied",
            "gpu": self.gpu
            and f"{self.gpu}: peak {format_size(self.gpu_peak_bytes)}, budget "
            f"{format_size(self.gpu_budget_bytes)}, {format_size(self.gpu_moved_bytes)} moved",
            "energy": f"{self.joules_per_step:.4g} J a step"
            if self.joules_per_step
            else "unavailable",
            "results": "exact"
            if self.exact
            else f"not bit-identical to plain PyTorch: {self.inexact_cause}",
        }
        return "\n".join(f"{name:<8} {value}" for name, value in rows.items() if value)
