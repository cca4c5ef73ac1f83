"""Finds the steps of a loop that does not mark them.

A step begins when the program calls a model, and ends with the optimizer's step, so loading,
logging and saving fall between steps. With no optimizer step, as in accumulation and evaluation,
it ends when a model is called again. Neither ends it while a forward pass awaits its backward
pass, since only what one step both makes and uses can be recomputed.

A wrong guess costs time and writes, and nothing else: the budget holds outside steps too.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from snugfit.torch_internals import in_backward, in_transform

_Step = contextlib.AbstractContextManager[None]


class StepFinder:
    """Only `_thread` begins and ends steps. `_lock` keeps it from changing meanwhile."""

    def __init__(self, step: Callable[[], _Step]) -> None:
        self.optimizer_steps = 0
        self._new_step = step
        self._step: _Step | None = None
        self._is_finding = True
        self._process, self._thread = os.getpid(), threading.main_thread()
        self._lock = threading.RLock()

        # In this step.
        self._called: WeakSet[nn.Module] = WeakSet()
        self._updated: WeakSet[Optimizer] = WeakSet()
        self._unfinished: WeakSet[_Pass] = WeakSet()

        self._streak: list[int] = []  # the optimizers since a model was last called, by `id`
        self._followed: set[int] = set()  # those that another has directly followed
        self._calls_models = False

    @contextlib.contextmanager
    def finding(self) -> Iterator[None]:
        # torch says that the hooks run once more for a compiled module, which does no harm here.
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        with (
            nn.modules.module.register_module_forward_pre_hook(self._before_module),
            nn.modules.module.register_module_forward_hook(self._after_module),
            register_optimizer_step_post_hook(self._after_optimizer),
        ):
            try:
                yield
            finally:
                self.stop()

    def stop(self) -> None:
        """For good. A step that is still open is neither counted nor planned."""
        if os.getpid() == self._process:
            with self._lock:
                self._is_finding = False
                step, self._step = self._step, None
                if step:
                    step.__exit__(GeneratorExit, GeneratorExit(), None)

    def _before_module(self, module: nn.Module, _: object) -> None:
        if not _is_outermost() or not self._is_model(module):
            return
        with self._lock:
            if not self._may_act():
                return
            self._streak, self._calls_models = [], True
            if (module in self._called or self._updated) and not self._unfinished:
                self._end()
            self._begin()
            self._called.add(module)

    def _after_module(self, module: nn.Module, _: object, output: object) -> None:
        if _is_outermost() and module in self._called and self._may_act():
            forward = _Pass(self._unfinished)
            for tensor in _tensors_in(output):
                if node := tensor.grad_fn:
                    node.register_prehook(forward.finish)

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        if not _is_outermost() or os.getpid() != self._process:
            return
        with self._lock:
            is_unclaimed = not (self.optimizer_steps or self._step)
            if is_unclaimed or not self._thread.is_alive():
                self._thread = threading.current_thread()
            self.optimizer_steps += 1
            if not self._may_act():
                return
            self._note_order(id(optimizer))
            is_more_to_come = self._unfinished or id(optimizer) in self._followed
            if self._step and is_more_to_come and optimizer not in self._updated:
                self._updated.add(optimizer)
                return
            self._end()
            if not self._calls_models:  # nothing else will show where the next one begins
                self._begin()

    def _note_order(self, optimizer: int) -> None:
        if optimizer in self._streak:
            self._streak, self._calls_models = [], False
        self._followed.update(self._streak[-1:])
        self._streak.append(optimizer)

    def _is_model(self, module: nn.Module) -> bool:
        """Losses and transforms of the data are modules too."""
        return os.getpid() == self._process and next(module.parameters(), None) is not None

    def _may_act(self) -> bool:
        is_ours = self._is_finding and threading.current_thread() is self._thread
        return is_ours and not (in_backward() or in_transform())

    def _begin(self) -> None:
        if not self._step:
            step = self._new_step()
            step.__enter__()
            self._step = step

    def _end(self) -> None:
        step, self._step = self._step, None
        self._called, self._updated, self._unfinished = WeakSet(), WeakSet(), WeakSet()
        if step:
            step.__exit__(None, None, None)


class _Pass:
    """A forward pass. Its graph alone holds it, so it is also gone once the graph is."""

    def __init__(self, unfinished: "WeakSet[_Pass]") -> None:
        self._unfinished = unfinished
        unfinished.add(self)

    def finish(self, _: object) -> None:
        self._unfinished.discard(self)


def _is_outermost() -> bool:
    """For a hook: whether the function of torch's that runs it is on the stack only once.

    A count of entries and exits would go wrong at the first Ctrl-C that the program catches.
    """
    if torch.compiler.is_compiling():
        return False
    caller = sys._getframe(2)
    frame = caller.f_back
    while frame and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is None


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
