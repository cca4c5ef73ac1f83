"""Keeps one traced step for the report. To keep every plan's would cost megabytes."""

from snugfit.plan.records import Machine, Plan, TracedStep
from snugfit.trace.recording import Recording


class ReportedStep:
    """A step that trains is preferred to one that does not, and then the largest."""

    def __init__(self) -> None:
        self.step: TracedStep | None = None
        self.fixed_bytes = 0  # what is not tensors, in the step that is offered next
        self._rank = (False, False, False, 0)
        self._kinds: set[bool] = set()

    def offer(self, recording: Recording, plan: Plan | None, machine: Machine) -> None:
        """There is no plan if memory was ample."""
        events = recording.events
        trains = any(event.guard.in_backward for event in events)
        is_later = trains in self._kinds  # a first step has no optimizer state until its end
        self._kinds.add(trains)
        rank = (trains, plan is not None, is_later, sum(event.elements for event in events))
        if rank >= self._rank:
            self._rank = rank
            self.step = TracedStep(recording, plan, machine, self.fixed_bytes, trains)
