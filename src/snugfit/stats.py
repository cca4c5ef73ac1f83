"""What a runtime has done so far."""

from dataclasses import dataclass

from snugfit.units import format_size

# Plain PyTorch's need is shown where it is more than so many times the peak.
_WORTH_SAYING = 1.1


@dataclass(frozen=True, kw_only=True)
class Stats:
    steps: int
    budget_bytes: int  # "auto" has it smaller while other programs need memory
    peak_bytes: int  # the process's `VmHWM`, which includes the time before the runtime
    overrun_bytes: int  # how far the job's peak is above the budget that it began with, or 0
    worker_bytes: int  # the most that child processes have added
    swap_written_bytes: int
    swap_read_bytes: int
    stall_seconds: float  # spent waiting for the drive
    plans: int  # how many times the planner ran
    job_peak_bytes: int = 0  # with child processes
    plain_peak_bytes: int = 0  # about what the job would hold, had nothing left memory
    yielded_bytes: int = 0  # that "auto" has given up to other programs, just now
    step_seconds: float = 0  # of all steps, with their planning
    recompute_seconds: float = 0
    planning_seconds: float = 0
    written_bytes_per_step: int = 0  # in steady steps, as is the next
    read_bytes_per_step: int = 0  # from swap and from the model's files
    advice: str = ""  # the one change that would help most, if any would
    write_limit: str = ""  # in words, with what "auto" assumes of the drive
    learning_written_bytes: int = 0  # the part of the swap writes that was one-off
    parked_bytes: int = 0  # of the interpreter's idle heap, written once and not counted as swap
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

    @property
    def lost_seconds(self) -> float:
        return self.recompute_seconds + self.stall_seconds + self.planning_seconds

    def describe_memory(self) -> str:
        peak_bytes = max(self.peak_bytes, self.job_peak_bytes)
        text = f"peak {format_size(peak_bytes)}, budget {format_size(self.budget_bytes)}"
        if self.yielded_bytes:
            text += f" (and {format_size(self.yielded_bytes)} given up to other programs)"
        if self.overrun_bytes:
            text += f", OVER by {format_size(self.overrun_bytes)}"
        if self.worker_bytes:
            text += f", with up to {format_size(self.worker_bytes)} in worker processes"
        if self.plain_peak_bytes > _WORTH_SAYING * peak_bytes:
            text += f". Plain PyTorch would need {format_size(self.plain_peak_bytes)} or more"
        return text

    def describe_time(self) -> str:
        losses = {
            "recomputing": self.recompute_seconds,
            "waiting for the drive": self.stall_seconds,
            "planning": self.planning_seconds,
        }
        lost = ", ".join(f"{s:.1f} s {name}" for name, s in losses.items() if round(s, 1))
        return f"{self.step_seconds:.1f} s in steps" + (f", with {lost}" if lost else "")

    def describe_swap(self) -> str:
        text = f"{format_size(self.swap_written_bytes)} written"
        if self.learning_written_bytes:
            text += f" ({format_size(self.learning_written_bytes)} of it one-off)"
        text += f", {format_size(self.swap_read_bytes + self.reread_bytes)} read"
        if self.reread_bytes:
            text += f" ({format_size(self.reread_bytes)} of it from model files)"
        if self.parked_bytes:
            text += f". The idle heap took one write of {format_size(self.parked_bytes)}"
        if self.written_bytes_per_step or self.read_bytes_per_step:
            text += (
                f". A steady step writes {format_size(self.written_bytes_per_step)} and reads "
                f"{format_size(self.read_bytes_per_step)}"
            )
        return text

    def __str__(self) -> str:
        rows = {
            "steps": str(self.steps),
            "memory": self.describe_memory(),
            "time": self.describe_time() if self.steps else "",
            "swap": self.describe_swap(),
            "wear": self.write_limit and f"write limit: {self.write_limit}",
            "rework": f"{self.recomputed_ops} operators recomputed, {self.tiled_ops} tiled"
            if self.recomputed_ops or self.tiled_ops
            else "",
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
            "next": self.advice,
        }
        return "\n".join(f"{name:<8} {value}" for name, value in rows.items() if value)
