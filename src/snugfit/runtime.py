"""`Runtime`: the block inside which the memory budget holds."""

import atexit
import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Iterator

import torch

from snugfit.compute.choosing import parse_request
from snugfit.compute.engine import Compute
from snugfit.errors import SnugfitError, warn
from snugfit.memory.alerts import Alerts
from snugfit.memory.budget import Budget
from snugfit.memory.cpu.core import load_core
from snugfit.memory.cpu.saving import CoreAccess
from snugfit.memory.cuda.device import Gpu, has_idle_cuda, is_sharing_memory, when_cuda_starts
from snugfit.memory.cuda.manager import GpuManager
from snugfit.memory.manager import Manager, Tuning
from snugfit.memory.wear.write_limit import WriteLimit
from snugfit.report.advice import Options, advise
from snugfit.report.files import write_text
from snugfit.report.measuring import before_entry, measure, with_gpu
from snugfit.report.records import Training
from snugfit.report.run import Run
from snugfit.snapshots import access
from snugfit.stats import Stats
from snugfit.system import limits
from snugfit.system.drive import choose_swap_directory
from snugfit.system.endurance import endurance_of
from snugfit.system.forks import at_fork
from snugfit.system.kernel import require_kernel
from snugfit.torch_internals import interceptor
from snugfit.units import KIB, MIB, parse_size, parse_write_limit

# What writing a page or a trace takes: a base, and more for each operator of the step shown.
_REPORT_BYTES, _REPORT_BYTES_PER_OPERATOR = 8 * MIB, 2 * KIB


class Runtime:
    """Keeps the process, with its children, within `memory` while the block runs.

        with snugfit.Runtime(memory="1GiB") as runtime:
            for batch in batches:
                with runtime.step():
                    ...

    `memory` is bytes, or text such as "900MiB", "1.5 GB", "2g" or "60%". "auto" takes most of what
    is available at entry, and gives some up while other programs need it. `swap_dir` is a folder on
    a drive, by default the user's cache folder.
    `write_limit` caps what steady steps and snapshots write: a rate such as "20GB/day", 0 for no
    swap writes, or "unlimited". "auto" aims at five years of life for the drive: a step waits while
    the drive's credit is spent, which `snugfit drive` shows.

    `compute` is "cpu", "auto" for a GPU that helps, or "opencl" for the best OpenCL device, as in
    "opencl:NAME" or, with a fixed share, "opencl@40%". A device changes the last bits of results.
    `optimize` tunes its share for "speed" or for "energy".

    `gpu_memory` is a second budget, for what torch reserves on the current CUDA device. It is
    written like `memory`. Where the GPU shares the host's memory, `memory` alone covers both.
    """

    _entered = threading.Lock()  # one process has one allocator, and so one runtime at a time
    _current: "Runtime | None" = None

    def __init__(
        self,
        memory: int | str = "auto",
        *,
        swap_dir: str | os.PathLike[str] | None = None,
        write_limit: int | str = "auto",
        compute: str = "cpu",
        optimize: str = "speed",
        gpu_memory: int | str | None = None,
    ) -> None:
        load_core()
        self._machine_bytes = limits.read_limits().total_bytes
        self._memory = _size_or_auto(memory, self._machine_bytes)
        self._gpu_memory = gpu_memory
        if gpu_memory is not None:
            _size_or_auto(gpu_memory, 0)  # a bad one is refused before CUDA is started
        self._swap_dir = swap_dir
        self._bytes_per_day = parse_write_limit(write_limit)
        self._request = parse_request(compute, optimize)
        self._tuning = Tuning()
        self._manager: Manager | None = None
        self._exit_stack = contextlib.ExitStack()
        self._in_step = False
        self._reset()

    def _reset(self) -> None:
        self._access: CoreAccess | None = None
        self._gpu: GpuManager | None = None
        # For a GPU that shares the host's memory, until the program begins to use a GPU.
        self._gpu_stacks: tuple[contextlib.ExitStack, contextlib.ExitStack] | None = None
        self._steps, self._step_seconds = 0, 0.0
        self._alerts: Alerts | None = None
        self._compute = Compute(self._request)
        self._final_run: Run | None = None
        self._entered_at, self._process = time.monotonic(), os.getpid()

    def __enter__(self) -> "Runtime":
        with contextlib.ExitStack() as stack:
            if not Runtime._entered.acquire(blocking=False):
                raise SnugfitError("Another Runtime is active. A process can have one at a time.")
            stack.callback(Runtime._entered.release)
            require_kernel()
            self._reset()
            GpuManager.dismiss_lingering()
            gpu = None if self._gpu_memory is None else Gpu()
            usable_bytes = limits.resident_bytes() + limits.read_limits().available_bytes
            automatic = limits.AutomaticBudget()
            total_bytes = self._memory or automatic.total_bytes
            entry_peak_bytes = min(limits.peak_bytes(), total_bytes)
            budget = Budget(total_bytes, choose_swap_directory(self._swap_dir), entry_peak_bytes)
            write_limit = WriteLimit.of(self._bytes_per_day, endurance_of(budget.swap_directory))
            manager = Manager(
                budget, None if self._memory else automatic, write_limit, self._tuning
            )
            around_host = stack.enter_context(contextlib.ExitStack())
            if gpu:
                gpu_bytes = _size_or_auto(self._gpu_memory, gpu.total_bytes)
                self._gpu = GpuManager(gpu, gpu_bytes, manager, self._tuning)
                around_host.enter_context(self._gpu.guarding())
            stack.enter_context(manager.running())
            within_host = stack.enter_context(contextlib.ExitStack())
            if self._gpu:
                within_host.enter_context(self._gpu.running())
            self._access = CoreAccess(budget, manager.meter, gpu)
            stack.enter_context(access.using(self._access))
            self._manager, self._alerts = manager, Alerts(manager, has_gpu_budget=bool(gpu))
            if not gpu:
                self._gpu_stacks, self._thread = (around_host, within_host), threading.get_ident()
                stack.enter_context(when_cuda_starts(self._on_cuda))
                self._cover_shared_gpu()
            stack.callback(self._finish)
            self._alerts.at_entry(usable_bytes)
            stack.enter_context(self._compute.running(manager.device_host))
            stack.callback(manager.restore_dropped)  # while a device can still take its share
            Runtime._current = self
            stack.callback(setattr, Runtime, "_current", None)
            self._exit_stack = stack.pop_all()
        atexit.register(self._exit_stack.close)  # the core's threads must not outlive Python
        return self

    def __exit__(self, *exception: object) -> None:
        atexit.unregister(self._exit_stack.close)
        self._exit_stack.close()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """One repeating unit of work, such as a forward pass, a backward pass and an update."""
        manager, alerts = self._manager, self._alerts
        if manager is None or alerts is None:
            raise SnugfitError("step() works only inside `with snugfit.Runtime(...) as runtime:`.")
        if self._in_step:
            raise SnugfitError("A step is already running. Steps cannot be nested or overlap.")
        self._in_step = True
        try:
            self._cover_shared_gpu()
            manager.await_credit()
            started = time.monotonic()
            gpu_step = self._gpu.step() if self._gpu else contextlib.nullcontext()
            with self._compute.step(), manager.step(), gpu_step:
                yield
        finally:
            self._in_step = False
        self._steps += 1
        self._step_seconds += time.monotonic() - started
        alerts.after_step()

    def stats(self) -> Stats:
        """The figures so far. After the block they stay as they were at its end."""
        if self._final_run:
            return self._final_run.stats
        manager = self._manager
        if not (manager and self._alerts):
            return before_entry(self._memory or limits.AutomaticBudget().total_bytes)
        compute, sharing = self._compute, self._compute.sharing
        device_ops, joules = sharing.device_ops if sharing else 0, compute.joules or None
        causes = {
            "operators ran in tiles": not manager.tiler.exact,
            "a device shared operators": device_ops,
            "compiled code ran eagerly": not manager.uncompiled.exact,
            "rounded moments were restored": self._access and not self._access.exact,
        }
        stats = dataclasses.replace(
            measure(manager),
            steps=self._steps,
            step_seconds=self._step_seconds,
            device=compute.device,
            device_ops=device_ops,
            device_copied_bytes=sharing.moved_bytes if sharing else 0,
            joules=joules,
            joules_per_step=joules / self._steps if joules and self._steps else None,
            exact=not any(causes.values()),
            inexact_cause=", ".join(cause for cause, holds in causes.items() if holds),
        )
        if self._gpu:  # the advice is about the host's memory alone
            return with_gpu(stats, self._gpu)
        options = Options(
            ample_bytes=manager.budget.total_for(manager.reviewer.whole_bytes, 0),
            no_write_bytes=self._alerts.no_write_bytes,
            no_write_change=self._alerts.no_write_change,
            machine_bytes=self._machine_bytes,
            is_tiled_inexactly=not manager.tiler.exact,
            has_idle_cuda=has_idle_cuda(),
        )
        return dataclasses.replace(stats, advice=advise(stats, options))

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page: memory over a step, shared compute and flash wear.

        It works inside the block and after it. An earlier file is replaced whole, or not at all.
        """
        self._write_page(path, None)

    def write_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the step that the report shows in Chrome's JSON trace format, for Perfetto.

        Operators have their measured durations. Recomputing, transfers and memory are the plan's.
        """
        from snugfit.report.perfetto import render_trace

        run = self._run_to_report()
        if not (run.step or run.gpu_step):
            raise SnugfitError(
                "No step has been traced, so there is no trace to write. Run one that uses "
                "tensors inside `with runtime.step():` first."
            )
        write_text(path, render_trace(run))

    def _on_cuda(self) -> None:
        """Another thread could not turn this one's interception on. The next step will."""
        if threading.get_ident() == self._thread:
            self._cover_shared_gpu()

    def _cover_shared_gpu(self) -> None:
        """It waits for the program, since CUDA takes hundreds of MB, and survives no fork."""
        stacks, manager, alerts = self._gpu_stacks, self._manager, self._alerts
        if not (stacks and manager and alerts and torch.cuda.is_initialized()):
            return
        self._gpu_stacks = None
        try:
            gpu = Gpu() if is_sharing_memory() and os.getpid() == self._process else None
        except SnugfitError as error:
            warn(f"The GPU's tensors are outside the budget, in the host's memory. {error}")
            return
        if gpu:
            with interceptor().paused():
                self._gpu, alerts.has_gpu_budget = (
                    GpuManager(gpu, None, manager, self._tuning),
                    True,
                )
            stacks[0].enter_context(self._gpu.guarding())
            stacks[1].enter_context(self._gpu.running())

    def _write_page(self, path: str | os.PathLike[str], training: Training | None) -> None:
        from snugfit.report.page import render_page

        write_text(path, render_page(self._run_to_report(), training))

    def _run_to_report(self) -> Run:
        """Makes room for the writing too, which is not tensors and so is not gated."""
        run = self._run()
        if self._manager and os.getpid() == self._process:
            count = sum(len(step.recording.events) for step in (run.step, run.gpu_step) if step)
            size_bytes = _REPORT_BYTES + _REPORT_BYTES_PER_OPERATOR * count
            self._manager.make_room(size_bytes, "Writing the report")
        return run

    def _run(self) -> Run:
        if self._final_run:
            return self._final_run
        manager, sharing = self._manager, self._compute.sharing
        if manager is None:
            raise SnugfitError("There is nothing to report before the Runtime's block has begun.")
        return Run(
            stats=self.stats(),
            seconds=time.monotonic() - self._entered_at,
            drive=manager.meter.limit.drive,
            snapshot_bytes=manager.meter.snapshot_bytes,
            steady_bytes_per_day=manager.meter.pace.bytes_per_day,
            step=manager.plan_cache.reported.step,
            gpu_step=self._gpu.plan_cache.reported.step if self._gpu else None,
            shareable_flops=sharing.flops if sharing else 0,
            device_flops=sharing.device_flops if sharing else 0,
        )

    def _finish(self) -> None:
        try:
            if self._alerts:
                self._alerts.at_exit()
        finally:
            self._final_run = self._run()
            self._manager = None


def entered_runtime() -> Runtime | None:
    """The one whose block this process is in."""
    return Runtime._current


def _size_or_auto(size: object, total_bytes: int) -> int | None:
    is_automatic = isinstance(size, str) and size.strip().lower() == "auto"
    return None if is_automatic else parse_size(size, total_bytes)


def _forget_parents_runtime() -> None:
    Runtime._entered, Runtime._current = threading.Lock(), None


at_fork(after_in_child=_forget_parents_runtime)
