"""A program in the plan cache: the steps that it fits, and how it has fared."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from snugfit.plan.planner import is_within_limit
from snugfit.plan.program import Place, Program
from snugfit.plan.records import Machine
from snugfit.plan.simulator import Simulation
from snugfit.trace.recording import Recording
from snugfit.units import MIB

Sizes = Sequence[tuple[int, int]]  # as `Program.growth` takes them

# How much more than planned a step may need, as a share of the room. The core's slack absorbs the
# first, up to some bytes. The second is for a program whose steps may write the difference.
_TOLERANCE, _MAX_TOLERANCE_BYTES = 1 / 64, 6 * MIB
_WRITING_TOLERANCE = 0.06


@dataclass(eq=False)
class Entry:
    program: Program
    machine: Machine
    predicted: Simulation
    base_bytes: int  # of the storages at the start of a step, as planned for
    recorded_elements: Sequence[int]  # `Program.elements` before any scaling
    blocks: dict[Place, Sequence[int]]  # at the program's anchors, in the latest step
    recording: Recording | None  # as planned for. Only the latest entries keep it
    served: int = 0  # steps
    follower: "Entry | None" = None  # that of the step after its last one
    # The backend's evictions at the start of its last whole step, which brought in all it uses.
    resident_since: int | None = None
    small_steps: float = 0  # rises while its steps would fit a lower bucket
    margin_bytes: int = 0  # of room that it leaves unused, since an earlier plan ran short
    cuts_products: bool = False  # in its chains, which holds only for the shapes that were tried
    has_run_short: bool = False  # in its last step, so the next new program takes its place
    is_second_look: bool = False  # at a step that was over the write limit
    # Only if it is over the write limit: finds the room for so many bytes a second, which is slow.
    find_room_bytes: Callable[[float], int] | None = None

    @property
    def is_limited(self) -> bool:
        return self.machine.allowed_bytes_per_second < math.inf

    @property
    def is_surely_over_limit(self) -> bool:
        """A first step is not like the rest, so its plan alone does not settle that."""
        return bool(self.find_room_bytes and (self.served or self.is_second_look))

    @property
    def avoids_writes(self) -> bool:
        return self.is_limited and not self.predicted.written_bytes

    def excess_bytes(self, sizes: Sizes, base_bytes: int) -> float:
        """About how much more than the room a step of this size would need."""
        peak_bytes = min(self.predicted.peak_bytes, self.machine.room_bytes)
        growing_bytes = max(peak_bytes - self.base_bytes, peak_bytes / 4)
        grown_bytes = (self.program.growth(sizes) - 1) * growing_bytes
        return peak_bytes + grown_bytes + base_bytes - self.base_bytes - self.machine.room_bytes

    def fits(self, sizes: Sizes, base_bytes: int) -> bool:
        room_bytes, excess_bytes = self.machine.room_bytes, self.excess_bytes(sizes, base_bytes)
        if self.avoids_writes:
            return excess_bytes <= min(_TOLERANCE * room_bytes, _MAX_TOLERANCE_BYTES)
        return excess_bytes <= _WRITING_TOLERANCE * room_bytes

    def is_outdated(self, now: Machine) -> bool:
        """Whether the room, the drive or the limit has changed by more than a plan can absorb."""
        then, predicted = self.machine, self.predicted
        margin_bytes = max(now.reservation_bytes, now.frame_bytes)
        if not self.program.has_actions and predicted.peak_bytes <= now.room_bytes:
            return False
        speed = now.read_bytes_per_second / then.read_bytes_per_second
        return not (
            -margin_bytes <= now.room_bytes - then.room_bytes <= 4 * margin_bytes
            and (0.5 <= speed <= 2 or not predicted.read_bytes)
            and is_within_limit(predicted, now) >= is_within_limit(predicted, then)
        )
