"""Intercepting operators, and running them out of turn.

Operators are intercepted at a dispatch key of their own, not by a `TorchDispatchMode`. Under any
mode torch takes other paths through some composite operators and gradients (`prod`, `svdvals`),
which changes their last bits, and it stops accumulating gradients in place. It does not look at
this key. The key is per thread, costs nothing while it is off, and lets views through untouched.
"""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from snugfit.ops.table import Row, row_for

_C: Any = torch._C

# torch keeps this key for a mode that applies to every operator, and never sets it itself.
KEY_NAME = "TESTING_ONLY_GenericMode"

OWN_NAMESPACE = "snugfit"

# They look at their first argument's shape and type alone, or alias it without saying so.
_SHAPE_ONLY_SUFFIX, _SHAPE_ONLY_PREFIX = "_like", "new_"
_UNMARKED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}

# TorchScript is deprecated, so whichever of its tracers a torch still has are looked for.
_TORCHSCRIPT_TRACER = re.compile(r"_create_\w+_(from_trace(_with_dict)?|by_tracing)")

_NUMBER_TYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}

# These take a whole model's tensors at once, but need only one of each list at a time. On the CPU
# the first kind calls an ordinary operator for each. The second loops inside its kernel.
LOOPS_OVER_OPERATORS = "aten::_foreach_"
LOOPS_INSIDE = {
    *("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"),
    "_amp_foreach_non_finite_check_and_unscale_",
}


@dataclass(frozen=True, eq=False)
class OperatorInfo:
    """An operator: what its schema says, and its row of the operator table."""

    name: str
    run: Callable[..., Any]
    positional: tuple[tuple[int, bool], ...]  # each argument that holds tensors: is it written?
    keywords: tuple[tuple[str, bool], ...]
    resizes: bool  # it may give a written argument new memory
    shape_only: bool = False  # it takes only the layout of its first argument
    row: Row = Row()  # noqa: RUF009
    autocasts: tuple[str, ...] = ()  # the devices on which autocast converts its operands
    defaults: tuple[Any, ...] = ()  # of every positional argument; a call leaves out the last ones
    generator: int | str | None = None  # its place among the arguments
    random: bool = False
    writes: bool = False  # any of its arguments

    def complete(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return args + self.defaults[len(args) :]

    def given_generator(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dict([*enumerate(args), *kwargs.items()]).get(self.generator)

    def is_recomputable(self, device_type: str) -> bool:
        """On a GPU the device's generator is set back. The CPU's call needs one of its own."""
        lacks_generator = self.row.draws and self.generator is None and device_type == "cpu"
        return device_type in self.row.recomputable_on and not (self.resizes or lacks_generator)

    def is_autocast(self, device_type: str) -> bool:
        return device_type in self.autocasts and torch.is_autocast_enabled(device_type)


Handler = Callable[[OperatorInfo, tuple[Any, ...], dict[str, Any]], Any]


class _ThreadState(threading.local):
    guard: Any = None  # that has turned `__torch_function__` off for the running operator


class Interceptor:
    """Sends each operator of the threads where it is on to `handler`.

    A `gate` keeps it on, except where `is_dozing` says so, and gets every operator first.
    """

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self.gate: Handler | None = None
        self.is_dozing: Callable[[], bool] = bool
        self._handled_threads: set[int] = set()
        self._thread = _ThreadState()
        self._key = _key()
        self._keys, self.key_number = _C.DispatchKeySet(self._key), int(self._key)
        self._everything_else: Any = None
        self.send_others_to(torch.library.fallthrough_kernel)
        self._aten = torch.library.Library("aten", "IMPL")
        registry: Any = self._aten.m  # `Library.impl` would resolve every operator now
        for name in _C._dispatch_get_all_op_names():
            if name.startswith("aten::") and touches_memory(name):
                registry.impl(name, KEY_NAME, self.entry(name), False)
        self._let_higher_order_operators_through()
        self._wrap_backward()
        self._let_torchscript_traces_through()
        os.register_at_fork(after_in_child=self._stop_in_child)

    def turn(self, on: bool) -> None:
        """Turns interception on or off for the calling thread."""
        (self._handled_threads.add if on else self._handled_threads.discard)(threading.get_ident())
        self.follow_gate()

    def follow_gate(self) -> None:
        is_gated = bool(self.gate) and not self.is_dozing()
        is_on = is_gated or threading.get_ident() in self._handled_threads
        _C._dispatch_tls_set_dispatch_key_included(self._key, is_on)

    def stop(self) -> None:
        self._handled_threads.clear()
        self.follow_gate()
        self.handler = None

    def send_others_to(self, fallback: Callable[..., Any]) -> None:
        """For the operators that have no entry."""
        if self._everything_else:
            self._everything_else._destroy()
        self._everything_else = torch.library.Library("_", "IMPL")
        self._everything_else.fallback(fallback, KEY_NAME, with_keyset=True)

    def entry(self, name: str) -> Callable[..., Any]:
        info: OperatorInfo | None = None
        thread, key, no_overrides = self._thread, self._key, _C.DisableTorchFunction
        exclude = _C._dispatch_tls_set_dispatch_key_excluded  # quicker than torch's guard

        def entry(*args: Any, **kwargs: Any) -> Any:
            nonlocal info
            # `__torch_function__` has had its turn, on the way here.
            guard, outer = no_overrides(), thread.guard
            try:
                exclude(key, True)
                with guard:
                    thread.guard, info = guard, info or operator_named(name)
                    return (self.gate or self.pass_on)(info, args, kwargs)
            finally:
                thread.guard = outer
                exclude(key, False)

        hide_from_compiler(entry)
        return entry

    def pass_on(self, info: OperatorInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        handler = self.handler
        if handler is None or threading.get_ident() not in self._handled_threads:
            return info.run(*args, **kwargs)
        if info.name in LOOPS_INSIDE and all(tensor.is_cpu for tensor in args[0]):
            for index in range(len(args[0])):
                one = (arg[index : index + 1] if type(arg) is list else arg for arg in args)
                handler(info, tuple(one), kwargs)
            return None
        return handler(info, args, kwargs)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(self._keys)
        return guard

    def restoring_overrides_for_hooks(self) -> contextlib.AbstractContextManager[object]:
        """A saved-tensor pack hook runs inside an operator, but is the program's own code."""
        push, thread = _C._autograd._push_saved_tensors_default_hooks, self._thread

        def push_restoring(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> None:
            def restoring(tensor: Any) -> Any:
                if (guard := thread.guard) is None:
                    return pack(tensor)
                try:
                    thread.guard = None
                    guard.__exit__(None, None, None)
                    return pack(tensor)
                finally:
                    guard.__enter__()
                    thread.guard = guard

            push(restoring, unpack)

        stack = contextlib.ExitStack()
        stack.callback(setattr, _C._autograd, "_push_saved_tensors_default_hooks", push)
        _C._autograd._push_saved_tensors_default_hooks = push_restoring
        return stack

    def _stop_in_child(self) -> None:
        self.gate = None
        self.stop()

    def _let_higher_order_operators_through(self) -> None:
        """`torch.cond` and its kin dispatch in Python, and fail on a key that they do not know."""
        ops: Any = torch._ops
        ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(self._key)
        for operator in ops._higher_order_ops.values():
            operator.fallthrough(self._key)

    def _wrap_backward(self) -> None:
        """Under `torch.func`, backward passes wrapped scalars that torch cannot hand to Python.

        And a gate that was dozing may have woken on one of autograd's threads.
        """
        autograd: Any = torch.autograd
        run_backward = autograd._engine_run_backward

        @functools.wraps(run_backward)
        def run(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_wrapped = _C._functorch.is_functorch_wrapped_tensor
            is_func = any(isinstance(root, torch.Tensor) and is_wrapped(root) for root in outputs)
            was_dozing = self.is_dozing()
            try:
                with self.paused() if is_func else contextlib.nullcontext():
                    return run_backward(outputs, *args, **kwargs)
            finally:
                if was_dozing:
                    self.follow_gate()

        autograd._engine_run_backward = run

    def _let_torchscript_traces_through(self) -> None:
        """They name each value from the calling frame, and fail if two runs give other names."""

        def let_through(trace: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(trace)
            def run(*args: Any, **kwargs: Any) -> Any:
                with contextlib.nullcontext() if self.gate else self.paused():
                    return trace(*args, **kwargs)

            return run

        for owner in (_C, getattr(_C, "ScriptModule", None)):
            for name in filter(_TORCHSCRIPT_TRACER.fullmatch, dir(owner)):
                setattr(owner, name, let_through(getattr(owner, name)))


@functools.cache
def interceptor() -> Interceptor:
    return Interceptor()


@contextlib.contextmanager
def bare_kernels() -> Iterator[None]:
    """Runs operators with no handler, autograd, autocast, mode or transform in their way."""
    with _C._ForceDispatchKeyGuard(*_bare_keys()), _C.DisableTorchFunction():
        yield


@functools.cache
def _bare_keys() -> tuple[Any, Any]:
    """Those to include, and those to skip."""
    return _C.DispatchKeySet(_C.DispatchKey.BackendSelect), (
        _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality)
        .add(_C.DispatchKey.AutogradOther)
        .add(_C.DispatchKey.ADInplaceOrView)
        .add(_C.DispatchKey.AutocastCPU)
        .add(_C.DispatchKey.AutocastCUDA)
        .add(_key())  # the core may turn interception on at any moment
    )


def resumed() -> contextlib.AbstractContextManager[None]:
    """Inside a handler or a `__torch_dispatch__`, for operators that are to be intercepted too."""
    guard: contextlib.AbstractContextManager[None] = _C._SetExcludeDispatchKeyGuard(_key(), False)
    return guard


@functools.cache
def _key() -> Any:
    return _C._parse_dispatch_key(KEY_NAME)


def is_view(operator: Any) -> bool:
    return bool(operator.is_view) or operator.name().partition(".")[0] in _UNMARKED_VIEWS


def has_dispatch_modes() -> bool:
    return bool(_C._len_torch_dispatch_stack())


class BelowAutograd(TorchDispatchMode):
    """Hands the kernels of one operator to `handler`, once autograd and autocast have seen it."""

    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import the compiler

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types or not touches_memory(operator.name()):
            return operator(*args, **kwargs or {})
        return self._handler(operator_named(operator.name()), args, kwargs or {})


def _schema(name: str) -> Any:
    base, _, overload = name.partition(".")
    return _C._dispatch_find_schema_or_throw(base, overload).schema()


def touches_memory(name: str, backend: str = "CPU") -> bool:
    """Whether it is a kernel of torch or snugfit, and not a view or a wrapper around others."""
    if name.startswith(f"{OWN_NAMESPACE}::"):
        return True
    if not name.startswith("aten::") or name.partition(".")[0] in _UNMARKED_VIEWS:
        return False
    if name.startswith(LOOPS_OVER_OPERATORS):
        return False
    has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if has_kernel("CompositeImplicitAutograd") and not has_kernel(backend):
        return False
    try:
        returns = _schema(name).returns
    except RuntimeError:  # it has kernels, but was never defined
        return False
    return not any(value.alias_info and not value.alias_info.is_write for value in returns)


@functools.cache
def operator_named(name: str) -> OperatorInfo:
    """Such as "aten::add.Tensor"."""
    namespace, _, own_name = name.partition("::")
    base, _, overload = own_name.partition(".")
    operator = getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")
    shape_only = base.endswith(_SHAPE_ONLY_SUFFIX) or base.startswith(_SHAPE_ONLY_PREFIX)
    random = torch.Tag.nondeterministic_seeded in operator.tags
    row = row_for(base, pointwise=_is_pointwise(base, overload) and not random)
    positional, keywords = [], []
    arguments, generator = operator._schema.arguments, None
    for index, argument in enumerate(arguments):
        if "Generator" in str(argument.type):
            generator = argument.name if argument.kwarg_only else index
        if "Tensor" not in str(argument.type) or (shape_only and index == 0):
            continue
        written = bool(argument.alias_info and argument.alias_info.is_write)
        written |= argument.name == row.scratch
        if argument.kwarg_only:
            keywords.append((argument.name, written))
        else:
            positional.append((index, written))
    resizes = "resize" in base or base == "set_" or any(written for _, written in keywords)
    run = operator._op
    if not _C._should_allow_numbers_as_tensors(base):
        run = functools.partial(_run_with_tensors, run, [index for index, _ in positional])
    return OperatorInfo(
        base,
        run,
        tuple(positional),
        tuple(keywords),
        resizes,
        shape_only=shape_only,
        row=row,
        autocasts=tuple(
            device
            for device in ("cpu", "cuda")
            if _C._dispatch_has_kernel_for_dispatch_key(name, f"Autocast{device.upper()}")
        ),
        defaults=tuple(argument.default_value for argument in arguments if not argument.kwarg_only),
        generator=generator,
        random=random,
        writes=any(written for _, written in (*positional, *keywords)),
    )


def _is_pointwise(base: str, overload: str) -> bool:
    """torch tags few of the operators that work in place, so their plain forms are asked."""
    packet = getattr(torch.ops.aten, base.removesuffix("_"), None)
    operator = getattr(packet, overload or "default", None)
    is_tagged = operator is not None and torch.Tag.pointwise in operator.tags
    return is_tagged and base not in ("equal", "frexp")  # these do not give one tensor


def _run_with_tensors(
    run: Callable[..., Any], places: list[int], /, *args: Any, **kwargs: Any
) -> Any:
    """A tensor that wraps a Python number arrives as that number, which few operators take back."""
    for index in places:
        if index < len(args) and (dtype := _NUMBER_TYPES.get(type(args[index]))):
            args = (*args[:index], torch.tensor(args[index], dtype=dtype), *args[index + 1 :])
    return run(*args, **kwargs)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """`torch.compile` would otherwise try to compile this function and those that it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
