"""How much of the GPU may be used, and how much of the host for what leaves it."""

import torch

from snugfit.errors import BudgetError
from snugfit.memory.budget import Budget, OutOfMemoryError
from snugfit.memory.cpu.core import CoreOutOfMemory, load_core
from snugfit.memory.cuda.device import Gpu, Usage
from snugfit.system import limits
from snugfit.torch_internals import bare_kernels
from snugfit.units import MIB, format_size, round_up

# torch reserves 20 MiB at a time for tensors of 1 to 10 MiB, and cannot return a part of that.
_SEGMENT_BYTES = 20 * MIB

_PROBE_BYTES = 16 * MIB
_WIDENINGS_BYTES = (256 * MIB, 64 * MIB, 16 * MIB, 4 * MIB)


class GpuBudget:
    """torch's allocator enforces `cap_bytes`. The slack under it is for fragmentation.

    Where the GPU shares the host's memory, the cap grows while `memory` has room. What is still
    free is halved between the two, since some of either's allocations pass no gate.
    """

    def __init__(self, gpu: Gpu, total_bytes: int | None, host: Budget) -> None:
        if total_bytes is None:  # "auto". CUDA's libraries take more as they are first used
            free_bytes = gpu.usage().reserved_bytes + gpu.free_bytes() * 9 // 10
            total_bytes = host.total_bytes if gpu.shares_memory else free_bytes
        self.total_bytes = self.cap_bytes = total_bytes
        self.other_bytes = self.max_other_bytes = 0  # allocated, but not to a block
        self.shared_peak_bytes = 0  # of the host and the GPU together, as sampled
        self._gpu, self._host, self._core = gpu, host, load_core()
        self._slack_share = 1 / 16
        self._is_in_force = self._is_widest = self._is_counted = False
        self._host_margin_bytes = 0
        self._claimed_bytes = 0  # the cap, but for its half of what is free
        self._slack_bytes = self._wanted_slack_bytes()

    @property
    def room_bytes(self) -> int:
        """For blocks and workspaces, just now."""
        return self.cap_bytes - self._slack_bytes - self.other_bytes

    @property
    def max_tensor_bytes(self) -> int:
        """A larger one may not fit, or only just, with all others gone."""
        if not self._is_in_force:
            return 2**62
        now_bytes = max(self.cap_bytes - self.other_bytes, _SEGMENT_BYTES)
        return min(self.total_bytes - self.other_bytes - _SEGMENT_BYTES, now_bytes)

    @property
    def planned_room_bytes(self) -> int:
        return max(self.cap_bytes - self._slack_bytes - self.max_other_bytes, 0)

    def start(self) -> None:
        """The core is running."""
        host_room_bytes = self._host.limit_bytes - self._core.counters().fixed_bytes
        self._host_margin_bytes = min(max(host_room_bytes // 4, 16 * MIB), 512 * MIB)
        self._is_in_force, cap_bytes = True, self.total_bytes
        if self._gpu.shares_memory:
            self._is_counted = _kernel_counts(self._gpu)
            cap_bytes = min(self._gpu.usage().reserved_bytes, cap_bytes)
        self._claim(cap_bytes)

    def end(self) -> None:
        """Shared memory stays capped, since the kernel would kill the process for passing it."""
        self._is_in_force = False
        if not self._gpu.shares_memory:
            self.cap_bytes = self._gpu.total_bytes
            self._gpu.set_cap(None)

    def observe(self, usage: Usage, resident_bytes: int) -> None:
        self.other_bytes = max(usage.allocated_bytes - resident_bytes, 0)
        self.max_other_bytes = max(self.max_other_bytes, self.other_bytes)
        if self._gpu.shares_memory and self._is_in_force:
            self._halve_free_memory(usage.reserved_bytes)

    def begin_step(self) -> None:
        self.max_other_bytes, self._is_widest = self.other_bytes, False

    def note_fragmentation(self, cleared_bytes: int) -> None:
        """More slack pays once a planned step has to clear more than twice the slack."""
        if cleared_bytes > 2 * self._slack_bytes:
            self._slack_share = min(1.5 * self._slack_bytes / max(self.cap_bytes, 1), 1 / 3)
            self._slack_bytes = self._wanted_slack_bytes()

    def may_pin(self, size_bytes: int) -> bool:
        if self._gpu.shares_memory:  # a copy there would free nothing
            return False
        return not self._is_in_force or self._host_has(size_bytes + self._host_margin_bytes)

    def is_host_short(self) -> bool:
        """Whether the rest of the process has used up half of the margin that was left for it."""
        return not self._host_has(self._host_margin_bytes // 2)

    def widen(self, short_bytes: int) -> bool:
        """Raises the cap on shared memory, if the host can spare any."""
        if self.cap_bytes < self.total_bytes and self._is_in_force and not self._is_widest:
            max_bytes = max(4 * short_bytes, self.cap_bytes // 2, _WIDENINGS_BYTES[-2])
            for size_bytes in (size for size in _WIDENINGS_BYTES if size <= max_bytes):
                if self._host_has(size_bytes + self._host_margin_bytes):
                    self._claim(min(self.cap_bytes + size_bytes, self.total_bytes))
                    return True
            self._is_widest = True
        return False

    def narrow(self) -> None:
        self._claim(max(self.cap_bytes - _WIDENINGS_BYTES[-2], 0))

    def sample_peak(self) -> None:
        if self._gpu.shares_memory and not self._is_counted:
            both_bytes = limits.resident_bytes() + self._gpu.usage().reserved_bytes
            self.shared_peak_bytes = max(self.shared_peak_bytes, both_bytes)

    def explain(self, subject: str, needed_bytes: int) -> BudgetError:
        """`subject` completes the sentence "... needs at least"."""
        cap_bytes = self.cap_bytes
        needed = format_size(minimum_bytes := round_up(max(needed_bytes, cap_bytes + 1), MIB))
        free_bytes = self._gpu.usage().reserved_bytes + self._gpu.free_bytes()
        if self._gpu.shares_memory and cap_bytes < self.total_bytes:
            total_bytes = self._host.total_bytes
            problem = f"memory, at {format_size(total_bytes)}, leaves it {format_size(cap_bytes)}"
            advice, minimum_bytes = "Raise memory", total_bytes + minimum_bytes - cap_bytes
        elif free_bytes < cap_bytes:
            needed = format_size(minimum_bytes := round_up(max(needed_bytes, free_bytes + 1), MIB))
            problem, advice = f"only {format_size(free_bytes)} of it is free", "Free some"
        else:
            problem, advice = f"gpu_memory is {format_size(cap_bytes)}", "Raise it"
        return OutOfMemoryError(
            f"{subject} needs at least {needed} on the GPU, but {problem}, so it is out of memory. "
            f"{advice}, or use a smaller batch.",
            minimum_bytes,
        )

    def _host_has(self, size_bytes: int) -> bool:
        """Moves the CPU's own tensors out to make it so."""
        if self._is_counted:  # what the GPU may yet take is not in the kernel's count
            size_bytes += max(self.cap_bytes - self._gpu.usage().reserved_bytes, 0)
        try:
            self._core.make_room(size_bytes)
        except CoreOutOfMemory:
            return False
        return True

    def _wanted_slack_bytes(self) -> int:
        min_bytes = min(_SEGMENT_BYTES, self.cap_bytes // 6)
        return max(int(self._slack_share * self.cap_bytes), min_bytes)

    def _halve_free_memory(self, reserved_bytes: int) -> None:
        self._claimed_bytes = max(self._claimed_bytes, min(reserved_bytes, self.cap_bytes))
        host_bytes = limits.resident_bytes() - reserved_bytes * self._is_counted
        used_bytes = host_bytes + self._host_margin_bytes + self._claimed_bytes
        half_bytes = max(self._host.limit_bytes - used_bytes, 0) // 2
        self._set_cap(min(self._claimed_bytes + half_bytes, self.total_bytes))

    def _claim(self, cap_bytes: int) -> None:
        self._claimed_bytes = cap_bytes
        self._set_cap(cap_bytes)

    def _set_cap(self, cap_bytes: int) -> None:
        self.cap_bytes = cap_bytes
        self._slack_bytes = self._wanted_slack_bytes()
        self._gpu.set_cap(cap_bytes)
        if self._gpu.shares_memory and not self._is_counted:
            self._core.set_uncounted(cap_bytes)


def _kernel_counts(gpu: Gpu) -> bool:
    """Whether the GPU's memory is part of the process's resident memory. Drivers differ."""
    gpu.release_cache()
    with bare_kernels():
        probe = torch.zeros(_PROBE_BYTES, dtype=torch.uint8, device=gpu.device)
        probe[0].item()
    before_bytes = limits.resident_bytes()
    del probe
    gpu.release_cache()
    return before_bytes - limits.resident_bytes() > _PROBE_BYTES // 2
