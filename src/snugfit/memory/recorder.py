"""Record mode: runs a step that no program covers, and notes what it does."""

import weakref
from collections.abc import Callable, Iterable
from operator import mul
from time import perf_counter
from typing import Any

import torch

from snugfit.memory.backend import Backend, Launch, Taping
from snugfit.memory.operands import tensors_in
from snugfit.memory.recompute import shortcuts
from snugfit.memory.recompute.calls import Call
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.tiling.rows import describe_cut
from snugfit.torch_internals import OperatorInfo, in_backward
from snugfit.trace.recording import Event, Guard
from snugfit.trace.records import Layout, Phase, RowCut


class Recorder:
    """`on_segment` is called at a segment's first write to a block, which shows the step's size."""

    def __init__(
        self,
        backend: Backend,
        tape: Tape,
        saved: SavedTensors | None,
        on_segment: Callable[[], None],
        *,
        phase: Phase,
        max_operators: int,
        max_tape_bytes: int,
        tapes_from_bytes: int,
    ) -> None:
        """With no `saved`, nothing is recomputed. With no `max_operators`, nothing is noted."""
        self.phase = phase
        self.events: list[Event] | None = None
        self.calls: dict[int, weakref.ref[Call]] = {}  # by event
        self.max_tape_bytes = max_tape_bytes  # that speculative calls may take
        self._backend, self._tape, self._saved = backend, tape, saved
        self._on_segment, self._max_operators = on_segment, max_operators
        self._tapes_from_bytes = tapes_from_bytes  # of live blocks
        self._interned: dict[Any, Any] = {}
        self.left_at = 0.0  # when the last operator returned to the program
        self._awaits_size = False
        if max_operators:
            self._begin_trace()

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entered_at = perf_counter()
        with_grad, is_backward = torch.is_grad_enabled(), in_backward()
        if is_backward:
            self.phase = Phase.BACKWARD
        elif with_grad and self.phase is not Phase.FORWARD and _starts_graph(args):
            self._begin_forward()
        elif self.phase is Phase.BACKWARD:
            self.phase = Phase.UPDATE

        saved, events, taping = self._saved, self.events, Taping.NO
        if events is None and not (with_grad or is_backward):
            return self._backend.run_plain(info, args, kwargs, True)
        if saved and events is not None:
            saved.look(len(events))
            if with_grad or self.phase <= Phase.FORWARD:  # or else no node can depend on it
                taping = Taping.ASK
        if saved and with_grad and self._tape.own_bytes < self.max_tape_bytes:
            if self._tapes_from_bytes and self._backend.live_bytes() >= self._tapes_from_bytes:
                self._tapes_from_bytes = 0
            taping = taping if self._tapes_from_bytes else Taping.SPECULATIVE
        guard = self._intern(Guard(info.name, with_grad, is_backward))
        try:
            launch = self._backend.launch(info, args, kwargs, taping)
        except Exception:
            # It has a position all the same: `torch.utils.checkpoint` ends its second run so.
            if events is not None:
                events.append(Event(guard, self.phase, (), (), 0, 0.0, 0.0))
            raise

        results: tuple[int, ...] = ()
        saves: tuple[int, ...] = ()
        if saved and taping:
            results = saved.note_results(info, args, launch, self._tape)
            saves = saved.note_node(launch.result, None if events is None else len(events))
        if events is not None:
            cut = (
                describe_cut(info, args, kwargs, launch, self._backend.device_type)
                if saved and not guard.is_optional
                else None
            )
            self._note(events, info, args, guard, launch, results, saves, cut, entered_at)
        return launch.result

    def _begin_forward(self) -> None:
        if self.phase is Phase.EVALUATION and self._max_operators:
            if self.events is None:  # a long evaluation came first
                self._begin_trace()
            self._awaits_size = True
        self.phase = Phase.FORWARD

    def _begin_trace(self) -> None:
        self._backend.begin_trace()
        self.events, self.calls, self._awaits_size = [], {}, True
        self.left_at = perf_counter()

    def _note(
        self,
        events: list[Event],
        info: OperatorInfo,
        args: tuple[Any, ...],
        guard: Guard,
        launch: Launch,
        results: tuple[int, ...],
        saves: tuple[int, ...],
        cut: RowCut | None,
        entered_at: float,
    ) -> None:
        returned = tensors_in(launch.result)
        seconds = launch.seconds
        if launch.call:
            self.calls[len(events)] = weakref.ref(launch.call)
        events.append(
            Event(
                guard,
                self.phase,
                tuple(launch.blocks),
                self._intern(tuple(launch.written)),
                launch.workspace_bytes,
                max(entered_at - self.left_at, 0) + seconds,
                shortcuts.seconds_again(info, args, launch.result, seconds) if results else seconds,
                results,
                saves,
                launch.is_tiled,
                info.row.tiling is not None,
                count_elements(returned) if launch.created else 0,
                self._layouts(launch.operands),
                self._layouts(returned),
                cut and self._intern(cut),
            )
        )
        if self._awaits_size and (launch.created or any(map(mul, launch.blocks, launch.written))):
            self._awaits_size = False
            self._on_segment()
        if len(events) >= self._max_operators:
            self.events = None
            self._backend.end_trace([], {})
        self.left_at = perf_counter()

    def _layouts(self, tensors: Iterable[Any]) -> tuple[Layout, ...]:
        try:
            key = tuple([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors])
        except (AttributeError, RuntimeError):  # one is sparse, nested or a bare storage
            return ()
        layouts: tuple[Layout, ...] | None = self._interned.get(key)
        if layouts is None:
            layouts = self._interned[key] = tuple(
                Layout(tuple(shape), strides, str(dtype)) for shape, strides, dtype in key
            )
        return layouts

    def _intern(self, value: Any) -> Any:
        return self._interned.setdefault(value, value)


def count_elements(tensors: list[torch.Tensor]) -> int:
    return sum([tensor.numel() for tensor in tensors])


def _starts_graph(args: tuple[Any, ...]) -> bool:
    return any(tensor.requires_grad for argument in args for tensor in tensors_in(argument))
