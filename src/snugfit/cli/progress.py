"""The progress of training: a bar on a terminal, and a line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from snugfit.cli.output import say
from snugfit.recipes.job import Observer, Progress
from snugfit.stats import Stats
from snugfit.system import torchrun
from snugfit.units import MIB

_LINE_SECONDS = 10


class Display(Observer):
    """It also adds up the energy of training steps, since evaluation makes steps too."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self.energy: dict[str, float | None] = {"joules_per_step": None, "joules_per_example": None}
        self.show: Callable[[Progress], None] = lambda _: None
        self.is_quiet = False
        self._stats = stats
        self._joules = self._joules_seen = 0.0
        self._steps = 0

    def stepped(self, progress: Progress) -> None:
        if progress.loss is None and progress.step and not self.is_quiet:
            say(f"Resuming after step {progress.step} of {progress.steps}.")
        self._steps += progress.loss is not None
        if (joules := self._take_joules()) and progress.examples:
            self._joules += joules
            self.energy["joules_per_step"] = self._joules / self._steps
            self.energy["joules_per_example"] = self._joules / progress.examples
        self.show(progress)

    def say(self, message: str) -> None:
        """Other work than training ends with a message."""
        self._take_joules()
        if not self.is_quiet:
            say(message)

    def describe(self, progress: Progress) -> str:
        now = self._stats()
        memory = f"memory {now.peak_bytes / MIB:.0f}/{now.budget_bytes / MIB:.0f} MiB"
        if progress.loss is None:
            return memory
        return f"loss {progress.loss:.3f}  {progress.examples_per_second:.1f} examples/s  {memory}"

    def _take_joules(self) -> float:
        before, self._joules_seen = self._joules_seen, self._stats().joules or 0
        return self._joules_seen - before


@contextlib.contextmanager
def progress_display(stats: Callable[[], Stats]) -> Iterator[Display]:
    """Of the ranks on one machine, only the first shows it."""
    display = Display(stats)
    if torchrun.local_rank():
        display.is_quiet = True
        yield display
        return
    with (_bar if sys.stderr.isatty() else _lines)(display.describe) as display.show:
        yield display


@contextlib.contextmanager
def _bar(describe: Callable[[Progress], str]) -> Iterator[Callable[[Progress], None]]:
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.BarColumn(bar_width=None),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
        rich.TextColumn("{task.description}", markup=False),
    )
    console = Console(stderr=True, markup=False, highlight=False)
    with rich.Progress(
        *columns,
        console=console,
        refresh_per_second=1,
        redirect_stdout=False,
        speed_estimate_period=300,
    ) as bar:
        task = bar.add_task("loading", total=None)

        def report(now: Progress) -> None:
            if now.loss is None:  # steps from before a resume say nothing of the speed
                bar.reset(task, completed=now.step)
            bar.update(task, total=now.steps, completed=now.step, description=describe(now))

        yield report


@contextlib.contextmanager
def _lines(describe: Callable[[Progress], str]) -> Iterator[Callable[[Progress], None]]:
    said_at = -float("inf")

    def report(progress: Progress) -> None:
        nonlocal said_at
        due = progress.step == progress.steps or time.monotonic() > said_at + _LINE_SECONDS
        if progress.loss is not None and due:
            said_at = time.monotonic()
            say(f"step {progress.step}/{progress.steps}  {describe(progress)}")

    yield report
