"""Execute mode: follows a program through a running step.

Nothing is recorded, and an operator with no instruction is only compared by name. Whatever the
program says, the backend makes room for each allocation and the tape restores what is found
dropped. So a wrong program costs time and nothing else.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from snugfit.memory.backend import Backend, Taping
from snugfit.memory.operands import tensors_in
from snugfit.memory.recompute.calls import Call
from snugfit.memory.recompute.saved import SavedTensors
from snugfit.memory.recompute.tape import Tape
from snugfit.memory.recorder import count_elements
from snugfit.plan.program import (
    Action,
    CheckHolders,
    Drop,
    Instruction,
    Place,
    Program,
    Recompute,
    Transfer,
)
from snugfit.torch_internals import Handler, OperatorInfo, in_backward
from snugfit.trace.recording import Guard


class Executor:
    """`on_mismatch` runs an operator that fails its guard. `on_growth` hears of a result that is
    larger than planned, and `on_idle` that the program has no instructions left."""

    def __init__(
        self,
        backend: Backend,
        tape: Tape,
        saved: SavedTensors | None,
        on_mismatch: Handler,
        on_growth: Callable[[], None],
        on_idle: Callable[[], object],
    ) -> None:
        self.position = 0
        self.sizes: list[tuple[int, int]] = []  # as `Program.growth` takes them
        self.calls: dict[int, weakref.ref[Call]] = {}  # by position
        self._backend, self._tape, self._saved = backend, tape, saved
        self._on_mismatch, self._on_growth, self._on_idle = on_mismatch, on_growth, on_idle
        self._run_plain = backend.run_plain
        self._last_optional: Place = (0, 0)

    def follow(self, program: Program, blocks: dict[Place, Sequence[int]]) -> None:
        """Takes a program up at the present position, and does what it would have done by now.

        `blocks` names the storages. One that this step has not used yet is as in an earlier step.
        """
        self._program, self._table, self._blocks = program, program.table, blocks
        passed = program.table[: self.position]
        for position, instruction in enumerate(passed):
            if instruction.records and (call := self._call_at(position)):
                self._tape.keep_inputs(call)
        self._act(_outstanding(a for instruction in passed for a in instruction.before))

    def finish(self) -> None:
        """At the end of a step."""
        if self.position == len(self._table) - 1:
            self._act(a for a in self._table[-1].before if isinstance(a, Transfer))

    def run(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        instruction = self._table[self.position]
        if instruction.is_plain and instruction.name == info.name:
            self.position += 1
            return self._run_plain(info, args, kwargs, instruction.has_blocks)
        guard = info.name, torch.is_grad_enabled(), in_backward()
        if guard == instruction.guard:
            return self._run_instruction(instruction, info, args, kwargs)
        if Guard(*guard).is_optional:
            return self._run_optional(info, args, kwargs)
        return self._on_mismatch(info, args, kwargs)

    def _run_instruction(
        self,
        instruction: Instruction,
        info: OperatorInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        _, _, has_blocks, guard, before, launches, records, watches, checks_size, link = instruction
        position, saved = self.position, self._saved
        if position >= self._program.idle_from and not guard.in_backward:
            self._on_idle()
        self.position = position + 1
        if before:
            self._act(before)
        if launches:
            taping = Taping.PLANNED if records else Taping.NO
            if link:
                launch = self._backend.launch_in_chain(info, args, kwargs, taping, link)
            else:
                launch = self._backend.launch(info, args, kwargs, taping)
            result = launch.result
            if (position, 0) in self._program.anchors:
                self._blocks[position, 0] = launch.blocks
            if saved and launch.call:
                saved.note_results(info, args, launch, self._tape)
                self.calls[position] = weakref.ref(launch.call)
        else:
            result = self._run_plain(info, args, kwargs, has_blocks)
        if watches and saved:
            saved.note_node(result, None)
        if checks_size:
            self.sizes.append((position, count := count_elements(tensors_in(result))))
            if count > self._program.elements[position]:
                self._on_growth()
        return result

    def _run_optional(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        position, extra = self._last_optional
        place = self.position - 1, extra + 1 if position == self.position - 1 else 1
        self._last_optional = place
        is_anchor = place in self._program.anchors
        if not (is_anchor or self._table[self.position].before):  # which might restore an operand
            return self._run_plain(info, args, kwargs, True)
        launch = self._backend.launch(info, args, kwargs, Taping.NO)
        if is_anchor:
            self._blocks[place] = launch.blocks
        return launch.result

    def _act(self, actions: Iterable[Action]) -> None:
        backend, tape, saved = self._backend, self._tape, self._saved
        for action in actions:
            if isinstance(action, Transfer):
                evicts, place, slot, start, stop = action
                blocks = self._blocks.get(place, ())
                if slot < len(blocks) and blocks[slot]:
                    (backend.split if evicts else backend.merge)(blocks[slot], start, stop)
            elif isinstance(action, CheckHolders):
                if saved:
                    saved.look_at_all()
            elif not (saved and (call := self._call_at(action.position))):
                continue
            elif isinstance(action, Drop):
                tape.drop_output(call, action.output, saved.was_saved_only)
            else:
                tape.recompute(call, consumes=action.consumes)

    def _call_at(self, position: int) -> Call | None:
        reference = self.calls.get(position)
        return reference() if reference else None


def _outstanding(actions: Iterable[Action]) -> list[Action]:
    """Of actions that were not taken, those whose effect would still last."""
    lasting: dict[object, list[Action]] = {}
    for action in actions:
        if isinstance(action, Recompute):
            lasting.pop(action.position, None)
        elif isinstance(action, Drop):
            lasting.setdefault(action.position, []).append(action)
        elif isinstance(action, CheckHolders):
            continue
        elif action.evicts or not action.start:  # a prefetch can come in pieces
            lasting[action.place, action.slot] = [action]
        else:
            lasting.setdefault((action.place, action.slot), []).append(action)
    return [action for some in lasting.values() for action in some]
