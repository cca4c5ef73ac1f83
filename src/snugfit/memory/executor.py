"""Follows a plan through a running step.

A plan is only advice. Whatever it says, the backend brings in each operator's operands and makes
room for each allocation, so a wrong plan costs time and nothing else.
"""

from collections.abc import Sequence
from typing import Protocol

from snugfit.memory.playbook import Play
from snugfit.trace.recording import Anchor, Event


class Backend(Protocol):
    """Starts moving the part of a block between two fractions of its length, and does not wait."""

    def split(self, block: int, start: float, stop: float, /) -> None: ...
    def merge(self, block: int, start: float, stop: float, /) -> None: ...


class Executor:
    """Records one step, narrows down which play it is, and issues that play's moves."""

    def __init__(self, backend: Backend, candidates: list[Play], previous: Sequence[Event]) -> None:
        self.events: list[Event] = []
        self._backend = backend
        self._candidates = candidates  # those that match so far, the one being followed first
        self._previous = previous
        self._issue()

    def advance(self, event: Event) -> None:
        layer = len(self.events)
        self.events.append(event)
        if not self._candidates:
            return
        self._candidates = matching = [
            play
            for play in self._candidates
            if layer < len(play.names) and play.names[layer] == event.name
        ]
        if len(matching) > 1 and matching[0].total_bytes[layer] != event.total_bytes:
            matching.sort(key=lambda play: play.size_error(layer, event.total_bytes))
        self._issue()

    def _issue(self) -> None:
        if not self._candidates:
            return
        play = self._candidates[0]
        for leaves, anchor, start, stop in play.actions.get(len(self.events), ()):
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
