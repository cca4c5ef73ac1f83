"""A plan, in the terms of a running step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from snugfit.plan.records import Machine, Plan, Replay
from snugfit.plan.simulator import Simulation
from snugfit.trace.recording import Anchor, Event
from snugfit.trace.records import Trace

# The core's slack absorbs a step that is larger than its plan by this share.
_HARMLESS_GROWTH = 0.002


class Action(NamedTuple):
    """A move, in fractions of a storage so that it stretches with the batch."""

    leaves: bool
    anchor: Anchor
    start: float
    stop: float


class Drop(NamedTuple):
    """What the operator at this layer made in this storage is thrown away."""

    operator: int
    anchor: Anchor


class Misfit(NamedTuple):
    """How far a step's size is from a play's. The least is the best."""

    outgrown: bool  # the step would write more than the limit lets it
    is_one_off: bool  # as a first step is, whose plan leaves no room for the optimizer's state
    error: float


@dataclass(eq=False)
class Play:
    """A plan for one sequence of operators at one size."""

    names: list[str]
    total_bytes: list[int]  # at each layer, as in `Event`
    machine: Machine
    predicted: Simulation
    latest: Sequence[Event]  # the last step that it served, which names its persistent storages
    # By layer: the moves for when the operator before it ends, and all that waits until it begins.
    actions: dict[int, list[Action]] = field(default_factory=dict)
    scripts: dict[int, list[Action | Drop | Replay]] = field(default_factory=dict)
    recorded: frozenset[int] = frozenset()  # the layers that a replay may need
    follower: "Play | None" = None  # what came after the last step
    served: int = 0  # steps
    is_one_off: bool = False  # its sequence has come only once
    is_second_look: bool = False  # at a step that was over the write limit
    margin_bytes: int = 0  # of room that it left unused, since an earlier plan wrote too much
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
        """Whether the core should go to some lengths to write nothing, as the plan does."""
        return self.is_limited and not self.predicted.written_bytes

    def has_sequence(self, events: Sequence[Event]) -> bool:
        return len(events) == len(self.latest) and all(
            ours.name == theirs.name and ours.with_grad == theirs.with_grad
            for ours, theirs in zip(self.latest, events, strict=True)
        )

    def misfit(self, layer: int, total_bytes: int) -> Misfit:
        planned_bytes = self.total_bytes[layer]
        error = abs(planned_bytes - total_bytes) / max(planned_bytes, total_bytes, 1)
        is_larger = total_bytes > planned_bytes and error > _HARMLESS_GROWTH
        return Misfit(self.is_limited and is_larger, self.is_one_off, error)

    def take(self, plan: Plan, trace: Trace, anchors: Sequence[Anchor]) -> None:
        rewritten = plan.recomputation
        storages = (rewritten.trace if rewritten else trace).storages
        moves = defaultdict(list)
        for leaves, some in ((True, plan.splits), (False, plan.merges)):
            for move in some:
                own = rewritten.step_storages[move.storage] if rewritten else move.storage
                if own is not None and own < len(anchors):  # the core alone moves the others
                    size_bytes = storages[move.storage].size_bytes
                    start, stop = move.start_bytes / size_bytes, move.stop_bytes / size_bytes
                    moves[move.layer].append(Action(leaves, anchors[own], start, stop))
        if not rewritten:
            self.actions = dict(moves)
            return

        for index, layer in enumerate([*rewritten.step_layers, len(self.names)]):
            forgets = rewritten.forgets.get(index, ())
            script: list[Action | Drop | Replay]
            script = [Drop(forget.operator, anchors[forget.storage]) for forget in forgets]
            if script or layer in self.scripts:
                script += moves.get(index, ())
            elif index in moves:
                self.actions[layer] = moves[index]
            if index in rewritten.replays:
                script.append(rewritten.replays[index])
            if script:
                self.scripts.setdefault(layer, []).extend(script)
        self.recorded = rewritten.recorded
