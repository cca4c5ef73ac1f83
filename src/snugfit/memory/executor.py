"""Follows a plan through a running step.

A plan is only advice. Whatever it says, the backend brings in each operator's operands and makes
room for each allocation, and the tape restores what an operator finds dropped. So a wrong plan
costs time and nothing else.
"""

from collections.abc import Container, Sequence
from typing import Protocol

from snugfit.memory.plays import Action, Drop, Play
from snugfit.trace.recording import Anchor, Event


class Backend(Protocol):
    """Starts moving the part of a block between two fractions of its length, and does not wait."""

    def split(self, block: int, start: float, stop: float, /) -> None: ...
    def merge(self, block: int, start: float, stop: float, /) -> None: ...
    def avoid_writes(self, avoids_writes: bool, /) -> None: ...


class Replayer(Protocol):
    def forget(self, layer: int, block: int, *, may_drop: bool) -> None: ...
    def replay(self, layer: int, *, consumes: bool) -> None: ...


class Executor:
    """Records one step, narrows down which play it is, and issues that play's moves."""

    def __init__(
        self,
        backend: Backend,
        replayer: Replayer,
        candidates: list[Play],
        previous: Sequence[Event],
    ) -> None:
        self.events: list[Event] = []
        self._backend, self._replayer = backend, replayer
        self._candidates = candidates  # those that match so far, the one being followed first
        self._previous = previous
        self._following: Play | None = None
        backend.avoid_writes(False)
        self._issue()

    def prepare(self, name: str, loose: Container[int]) -> bool:
        """Drops and replays before an operator. Returns whether a plan will want it replayed."""
        layer = len(self.events)
        play = self._following
        if play is None:
            return False
        if layer in play.scripts and play.names[layer] == name:
            for line in play.scripts[layer]:
                if isinstance(line, Action):
                    self._move(line, play)
                elif isinstance(line, Drop):
                    block = line.anchor.block_in(self.events)
                    self._replayer.forget(line.operator, block, may_drop=block in loose)
                else:
                    self._replayer.replay(line.operator, consumes=line.consumes)
        return any(layer in other.recorded for other in self._candidates)

    def advance(self, event: Event) -> None:
        layer = len(self.events)
        self.events.append(event)
        if not self._candidates:
            return
        self._candidates = matching = [
            play
            for play in self._candidates
            if layer < len(play.names)
            and play.names[layer] == event.name
            and play.latest[layer].with_grad == event.with_grad
        ]
        if len(matching) > 1 and matching[0].total_bytes[layer] != event.total_bytes:
            matching.sort(key=lambda play: play.misfit(layer, event.total_bytes))
        self._issue()

    def _issue(self) -> None:
        play = self._candidates[0] if self._candidates else None
        if play is not self._following:
            self._following = play
            self._backend.avoid_writes(play is not None and play.avoids_writes)
        if play:
            for action in play.actions.get(len(self.events), ()):
                self._move(action, play)

    def _move(self, action: Action, play: Play) -> None:
        leaves, anchor, start, stop = action
        if block := self._resolve(anchor, play):
            (self._backend.split if leaves else self._backend.merge)(block, start, stop)

    def _resolve(self, anchor: Anchor, play: Play) -> int:
        """A storage that this step has not used yet is the one that an earlier step used there."""
        if anchor.layer < len(self.events):
            return anchor.block_in(self.events)
        previous = self._previous
        alike = (
            anchor.layer < len(previous) and previous[anchor.layer].name == play.names[anchor.layer]
        )
        return anchor.block_in(previous if alike else play.latest)
