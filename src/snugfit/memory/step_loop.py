"""The one step loop, for every backend. It decides whether a step is recorded or executed.

A step starts in the recorder. Once its first new storage shows its size, the plan cache is asked
for a program, and again where training starts after an evaluation. If a guard then fails, another
program with the same beginning takes over, or else the recorder does, and drops greedily.
"""

from time import monotonic
from typing import Any

import torch

from snugfit.memory.backend import Backend
from snugfit.memory.executor import Executor
from snugfit.memory.plan_cache import PlanCache
from snugfit.memory.plan_entry import Entry
from snugfit.memory.recompute.greedy import Greedy
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.recorder import Recorder
from snugfit.plan.records import Machine
from snugfit.torch_internals import Handler, OperatorInfo, in_backward
from snugfit.trace.recording import EVENT_BYTES, Guard, Recording
from snugfit.trace.records import Phase

# The shares of the room that a trace, and the calls of a step with no program, may take.
_TRACE_SHARE, _TAPE_SHARE = 1 / 4, 1 / 8

# Until a run is known to be short of memory, nothing is taped before a step has taken this share.
# Taping makes tensors read-only, which native code can notice.
_UNTAPED_SHARE = 1 / 8

# A step that `snugfit run` has guessed may never end. Past this it goes on with no trace.
_MAX_OPERATORS = 200_000


class StepLoop:
    """`run` takes the operators of a step. It is None between steps."""

    def __init__(self, backend: Backend, tape: Tape, cache: PlanCache, *, recomputes: bool) -> None:
        self.cache = cache
        self.run: Handler | None = None
        self.greedy: Greedy | None = None  # drops activations when the backend asks for room
        self.recording: Recording | None = None  # of the last step, if all of it was recorded
        self._backend, self._tape = backend, tape
        self._recomputes = recomputes
        self._recorder: Recorder | None = None
        self._executor: Executor | None = None
        self._entry: Entry | None = None
        self._has_strayed = False  # from every program, in this step

    def begin(self, *, room_bytes: int, is_ample: bool, drops_greedily: bool) -> None:
        """An ample step is not noted. Its operators come here only if memory does run short."""
        backend = self._backend
        self._saved = SavedTensors(backend) if self._recomputes else None
        self.greedy = Greedy(self._tape, self._saved) if self._saved and drops_greedily else None
        self.recording = self._executor = self._entry = None
        self._base_bytes, self._evictions = backend.live_bytes(), backend.evictions()
        self._room_bytes, self._began_at = room_bytes, monotonic()
        self._is_seeking = not is_ample and not self.cache.wants_recording()
        self._strayed_last_time, self._has_strayed = self._has_strayed, False
        self._record(Phase.EVALUATION, notes=not is_ample)

    def end(self, *, has_finished: bool) -> None:
        """Also after an exception."""
        recorder, executor, saved = self._recorder, self._executor, self._saved
        if recorder and self.greedy and not self._entry:
            # More slack is kept between steps, which is not worth a write.
            self._backend.avoid_writes(True)
        self._has_dropped = bool(self.greedy and self.greedy.has_dropped)
        self.run = self.greedy = self._recorder = self._executor = self._saved = None
        if executor and has_finished:
            executor.finish()
        if self._entry and has_finished:
            is_whole = not executor or executor.position == len(self._entry.program.guards)
            self._entry.resident_since = self._evictions if is_whole else self._entry.resident_since
        events = recorder.events if recorder and has_finished else None
        recording = self._backend.end_trace(events or [], saved.saved_only_from if saved else {})
        # What follows a failed guard is a sequence of its own only if training starts in it.
        if events and recorder and not (self._has_strayed and recorder.phase is Phase.EVALUATION):
            self.recording = recording
        elif recorder and has_finished and (self._entry or self._has_strayed):
            ran_short = self._has_dropped or self._backend.evictions() > self._evictions_then
            if self._entry:
                self._entry.has_run_short = ran_short and not self._has_strayed
            if ran_short or not self._entry:
                self._entry = None
                self.cache.note_miss()

    def learn(self, machine: Machine, *, wrote_too_much: bool) -> Entry | None:
        """After a step that has finished. Returns the program that such steps now have."""
        recording, self.recording = self.recording, None
        if recording:
            entry = self.cache.learn(recording, machine, wrote_too_much)
            if entry:
                entry.resident_since = self._evictions
        else:
            ran_short, seconds = wrote_too_much or self._has_dropped, monotonic() - self._began_at
            entry = self.cache.note_executed(self._entry, machine, ran_short, seconds)
        if entry:
            self._backend.avoid_writes(entry.avoids_writes)
        return entry

    def stand_down(self) -> bool:
        """Stops intercepting if no program that begins like this step has anything left to do."""
        if not (self._entry and self._executor):
            return False
        position = self._executor.position
        alike = self.cache.starting_with([*self._entry.program.guards[:position]])
        is_idle = all(entry.program.idle_from <= position for entry in alike)
        if is_idle := is_idle and self._backend.stand_down():
            self._record(Phase.UPDATE, notes=False)
        return is_idle

    def leave_out(self, seconds: float) -> None:
        """Time spent waiting for write credit, or cooling, is no part of an operator's."""
        if self._recorder:
            self._recorder.left_at += seconds

    def _record(self, phase: Phase, *, notes: bool) -> None:
        max_operators = int(_TRACE_SHARE * self._room_bytes) // EVENT_BYTES
        # Until a program takes over, its first calls must be on the tape.
        speculates = self.greedy or (self._is_seeking and self.cache.records)
        untaped_bytes = int(_UNTAPED_SHARE * self._room_bytes)
        self._recorder = recorder = Recorder(
            self._backend,
            self._tape,
            self._saved,
            self._seek_program,
            phase=phase,
            max_operators=min(max_operators, _MAX_OPERATORS) if notes else 0,
            max_tape_bytes=int(_TAPE_SHARE * self._room_bytes) if speculates else 0,
            tapes_from_bytes=0 if self.cache.entries else self._base_bytes + untaped_bytes,
        )
        self._evictions_then = self._backend.evictions()
        self._backend.assume_resident(None)
        if self._entry is None:
            self._backend.avoid_writes(False)
        self._executor, self.run = None, recorder.run

    def _seek_program(self) -> None:
        recorder = self._recorder
        assert recorder
        events = recorder.events
        if not (self._is_seeking and events):
            return
        start = next((at for at, e in enumerate(events) if e.phase is not Phase.EVALUATION), 0)
        guards = [event.guard for event in events[start:]]
        trains = recorder.phase is not Phase.EVALUATION
        entries = self.cache.starting_with(guards, in_training=trains)
        offsets = {e: e.program.training_from * trains - start for e in entries}
        sizes = {e: [(offsets[e] + len(events) - 1, events[-1].elements)] for e in entries}
        entry = self.cache.choose(sizes, self._base_bytes, may_refine=True)
        if entry is None:
            self._is_seeking = not (entries or trains)  # a known sequence, in a new size bucket
            if not (self.greedy or self._is_seeking):
                recorder.max_tape_bytes = 0
            return

        # The program's evaluation is another, or none. If memory was short in this one, it counts.
        if start and self._backend.evictions() > self._evictions:
            self.cache.note_miss()
        parts = self._backend, self._tape, self._saved
        executor = Executor(*parts, self._on_mismatch, self._on_growth, self.stand_down)
        self._executor = executor
        offset, program = offsets[entry], entry.program
        executor.position, executor.sizes = offset + len(events), sizes[entry]
        for index in range(max(-offset, 0), len(events)):
            if program.guards[position := index + offset] == events[index].guard:
                if (position, 0) in program.anchors:
                    entry.blocks[position, 0] = events[index].blocks
                if index in recorder.calls:
                    executor.calls[position] = recorder.calls[index]
        self._backend.end_trace([], {})
        self._recorder, self.run = None, executor.run
        self._follow(entry, entry.resident_since)

    def _follow(self, entry: Entry, resident_since: int | None) -> None:
        assert self._executor
        self._entry = entry
        self._backend.avoid_writes(entry.avoids_writes)
        self._backend.assume_resident(resident_since)
        self._executor.follow(entry.program, entry.blocks)

    def _on_mismatch(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        guard = Guard(info.name, torch.is_grad_enabled(), in_backward())
        # A first step's update, which makes the optimizer's state, is not like the later ones.
        is_in_update = (
            self._entry
            and self._executor
            and self._entry.program.is_in_update(self._executor.position)
        )
        if guard.with_grad or guard.in_backward or not (is_in_update and self.stand_down()):
            self._change_program([guard])
        assert self.run
        return self.run(info, args, kwargs)

    def _on_growth(self) -> None:
        assert self._entry
        assert self._executor
        if not self._entry.fits(self._executor.sizes, self._base_bytes):
            self._change_program([])

    def _change_program(self, next_guards: list[Guard]) -> None:
        entry, executor = self._entry, self._executor
        assert entry
        assert executor
        program, position = entry.program, executor.position
        entries = self.cache.starting_with([*program.guards[:position], *next_guards])
        other = self.cache.choose(dict.fromkeys(entries, executor.sizes), self._base_bytes)
        if other:
            if other is not entry:
                self._follow(other, None)
            return
        # A program has done its work if only the update differs, now and then.
        has_trained = program.training_from < program.update_from <= position
        has_trained &= not self._strayed_last_time
        is_early = position <= program.training_from and bool(next_guards)
        self._entry, self._has_strayed = entry if has_trained else None, True
        self._is_seeking = is_early
        self._record(Phase.EVALUATION if is_early else Phase.FORWARD, notes=is_early)
