"""Runs a plan against a model of the machine: one compute queue, and a drive or a GPU's link.

It keeps its own accounts, from the trace alone, so it also checks the graph and the planner.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Protocol

from snugfit.plan.records import Machine, Plan, Simulation
from snugfit.trace.records import Operator, Trace

__all__ = ["Observer", "Simulation", "simulate"]


class Observer(Protocol):
    """Is told what happens in the steady step. The clock does not start at 0."""

    def note_layer(
        self, issued_at: float, ready_at: float, resident_bytes: int, absent_bytes: Sequence[int]
    ) -> None:
        """The next operator begins. `absent_bytes` is by storage, and changes afterwards."""

    def note_move(self, storage: int, size_bytes: int, done_at: float, *, leaves: bool) -> None:
        """A transfer has been queued."""


def simulate(
    trace: Trace, plan: Plan, machine: Machine, observer: Observer | None = None
) -> Simulation:
    """`trace` is the step's own, even if the plan rewrites it."""
    kind = _GpuState if machine.gpu else _State
    state = kind(
        plan.recomputation.trace if plan.recomputation else plan.chained(trace), plan, machine
    )
    state.run_step()  # it leaves the persistent storages where a steady step finds them
    state.observer = observer
    return state.run_step()


class _State:
    """One drive serves writes and reads, in order."""

    def __init__(self, trace: Trace, plan: Plan, machine: Machine) -> None:
        self.observer: Observer | None = None
        self._trace, self._machine = trace, machine
        self._splits = sorted(plan.splits, key=attrgetter("layer"))
        self._merges = sorted(plan.merges, key=attrgetter("layer"))
        layers = len(trace.operators)
        self._born_bytes = [0] * layers
        self._dying: list[tuple[int, ...]] = [()] * layers
        for index, storage in enumerate(trace.storages if layers else ()):
            first, last = storage.first_index, storage.last_index
            if first is not None or last is not None:
                self._born_bytes[first or 0] += storage.size_bytes
                self._dying[-1 if last is None else last] += (index,)

        count = len(trace.storages)
        self._absent_bytes = [0] * count
        self._on_drive_bytes = [0] * count
        self._back_at = [0.0] * count
        self._resident_bytes = sum(s.size_bytes for s in trace.storages if s.persistent)
        self._leaving: deque[tuple[float, int]] = deque()  # when each write ends, and its bytes
        self._now = self._drive_free_at = 0.0
        self._written_bytes = self._read_bytes = self._peak_bytes = 0

    def run_step(self) -> Simulation:
        started = self._now
        self._written_bytes = self._read_bytes = 0
        storages, leaving, back_at = self._trace.storages, self._leaving, self._back_at
        absent_bytes, on_drive_bytes = self._absent_bytes, self._on_drive_bytes
        for index, storage in enumerate(storages):
            if storage.changing and not absent_bytes[index]:
                on_drive_bytes[index] = 0
        self._peak_bytes = unplanned_reads = charged_bytes = 0
        stall_seconds = 0.0
        room_bytes, seconds_per_byte = self._machine.room_bytes, self._machine.move_seconds_per_byte
        issuing = self._issue_moves()
        next_moves = next(issuing)
        for layer, operator in enumerate(self._trace.operators):
            issued_at = self._now
            if layer == next_moves:
                next_moves = next(issuing)
            self._resident_bytes += self._born_bytes[layer]
            ready_at = self._now
            for index in operator.reads + operator.writes:
                if absent_bytes[index]:
                    unplanned_reads += 1
                    self._read(index, absent_bytes[index])
                    ready_at = max(ready_at, self._now)
                if back_at[index] > ready_at:
                    ready_at = back_at[index]
            if leaving:
                ready_at = self._await_room(ready_at, operator.workspace_bytes)
            load_bytes = self._resident_bytes + operator.workspace_bytes
            if load_bytes > self._peak_bytes:
                self._peak_bytes = load_bytes
            if load_bytes > room_bytes:
                ready_at = self._spill(operator, load_bytes)
            stall_seconds += ready_at - issued_at
            if self.observer:
                self.observer.note_layer(issued_at, ready_at, self._resident_bytes, absent_bytes)
            moved_bytes = self._written_bytes + self._read_bytes - charged_bytes
            charged_bytes += moved_bytes
            self._now = ready_at + operator.seconds + moved_bytes * seconds_per_byte
            for index in operator.writes:
                on_drive_bytes[index] = 0
            for index in self._dying[layer]:
                self._resident_bytes -= storages[index].size_bytes - absent_bytes[index]
                absent_bytes[index] = on_drive_bytes[index] = 0
        next(issuing, None)
        return Simulation(
            self._now - started,
            stall_seconds,
            self._peak_bytes,
            self._written_bytes,
            self._read_bytes,
            unplanned_reads,
        )

    def _issue_moves(self) -> Iterator[int]:
        """Yields each layer that has moves, and issues them when it is resumed."""
        splits, merges = iter(self._splits), iter(self._merges)
        split, merge = next(splits, None), next(merges, None)
        while first := split if split and not (merge and merge.layer < split.layer) else merge:
            yield first.layer
            while split and split.layer == first.layer:
                self._write(split.storage, split.stop_bytes)
                split = next(splits, None)
            while merge and merge.layer == first.layer:
                self._read(merge.storage, merge.stop_bytes - merge.start_bytes)
                merge = next(merges, None)
        yield len(self._trace.operators)

    def _write(self, storage: int, size_bytes: int) -> None:
        """Takes the first bytes of a storage out of memory. Those on the drive go at once."""
        dirty_bytes = max(size_bytes - self._on_drive_bytes[storage], 0)
        self._on_drive_bytes[storage] += dirty_bytes
        self._absent_bytes[storage] += size_bytes
        self._resident_bytes -= size_bytes - dirty_bytes
        self._written_bytes += dirty_bytes
        if dirty_bytes:
            done_at = self._occupy_drive(dirty_bytes / self._machine.write_bytes_per_second)
            self._leaving.append((done_at, dirty_bytes))
            self._tell(storage, dirty_bytes, done_at, leaves=True)

    def _read(self, storage: int, size_bytes: int) -> None:
        size_bytes = min(size_bytes, self._absent_bytes[storage])
        self._absent_bytes[storage] -= size_bytes
        self._resident_bytes += size_bytes
        self._read_bytes += size_bytes
        self._back_at[storage] = self._occupy_drive(
            size_bytes / self._machine.read_bytes_per_second
        )
        self._tell(storage, size_bytes, self._back_at[storage], leaves=False)

    def _tell(self, storage: int, size_bytes: int, done_at: float, *, leaves: bool) -> None:
        if self.observer and size_bytes:
            self.observer.note_move(storage, size_bytes, done_at, leaves=leaves)

    def _spill(self, operator: Operator, load_bytes: int) -> float:
        """The operator does not fit, so it runs in tiles. Returns when it can be said to begin."""
        excess_bytes = load_bytes - self._machine.room_bytes
        if operator.tileable:  # tiles need little workspace
            excess_bytes -= operator.workspace_bytes
        written_bytes = max(excess_bytes - sum(self._on_drive_bytes[i] for i in operator.reads), 0)
        if operator.tiled:  # each tile pushes out the results of those before it
            result_bytes = sum(self._trace.storages[i].size_bytes for i in operator.writes)
            written_bytes = max(written_bytes, result_bytes)
        self._written_bytes += written_bytes
        self._read_bytes += written_bytes
        machine = self._machine
        seconds_per_byte = 1 / machine.write_bytes_per_second + 1 / machine.read_bytes_per_second
        return self._occupy_drive(written_bytes * seconds_per_byte)

    def _occupy_drive(self, seconds: float) -> float:
        self._drive_free_at = max(self._drive_free_at, self._now) + seconds
        return self._drive_free_at

    def _await_room(self, ready_at: float, workspace_bytes: int) -> float:
        room_bytes = self._machine.room_bytes - workspace_bytes
        while self._leaving and (
            self._leaving[0][0] <= ready_at or self._resident_bytes > room_bytes
        ):
            done_at, size_bytes = self._leaving.popleft()
            self._resident_bytes -= size_bytes
            ready_at = max(ready_at, done_at)
        return ready_at


class _GpuState(_State):
    """Each direction has its own queue. Room is taken by the compute queue, which waits for it."""

    def __init__(self, trace: Trace, plan: Plan, machine: Machine) -> None:
        super().__init__(trace, plan, machine)
        assert machine.gpu
        self._copy_seconds_per_byte = 1 / machine.gpu.copy_bytes_per_second
        self._reads_free_at = 0.0
        self._gone_at = [0.0] * len(trace.storages)

    def _write(self, storage: int, size_bytes: int) -> None:
        whole_bytes = self._trace.storages[storage].size_bytes
        self._allocate(whole_bytes - size_bytes, whole_bytes - size_bytes)
        dirty_bytes = max(size_bytes - self._on_drive_bytes[storage], 0)
        self._on_drive_bytes[storage] += dirty_bytes
        self._absent_bytes[storage] = size_bytes
        self._written_bytes += dirty_bytes
        if dirty_bytes:
            done_at = self._occupy_drive(dirty_bytes / self._machine.write_bytes_per_second)
            self._leaving.append((done_at, whole_bytes))
            self._gone_at[storage] = done_at
            self._tell(storage, dirty_bytes, done_at, leaves=True)
        else:
            self._resident_bytes -= whole_bytes

    def _read(self, storage: int, size_bytes: int) -> None:
        size_bytes, self._absent_bytes[storage] = self._absent_bytes[storage], 0
        if not size_bytes:
            return
        whole_bytes = self._trace.storages[storage].size_bytes
        self._allocate(whole_bytes, whole_bytes - size_bytes)
        self._resident_bytes -= whole_bytes - size_bytes
        self._read_bytes += size_bytes
        start = max(self._reads_free_at, self._now, self._gone_at[storage])
        self._reads_free_at = start + size_bytes / self._machine.read_bytes_per_second
        self._back_at[storage] = self._reads_free_at
        self._tell(storage, size_bytes, self._reads_free_at, leaves=False)

    def _allocate(self, size_bytes: int, copied_bytes: int) -> None:
        if size_bytes:
            self._resident_bytes += size_bytes
            self._now = self._await_room(self._now, 0) + copied_bytes * self._copy_seconds_per_byte
            self._peak_bytes = max(self._peak_bytes, self._resident_bytes)

    def _spill(self, operator: Operator, load_bytes: int) -> float:
        """Nothing is tiled, so what the plan has left in the way goes out and comes back."""
        excess_bytes = load_bytes - self._machine.room_bytes
        return self._occupy_drive(2 * excess_bytes / self._machine.write_bytes_per_second)
