"""The progress of training: a bar on a terminal, and a line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from snugfit.cli.output import say
from snugfit.cli.pulse import pulse
from snugfit.recipes.job import Observer, Progress
from snugfit.stats import Stats
from snugfit.system import torchrun
from snugfit.units import MIB, format_duration

_LINE_SECONDS = 5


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

    def begin(self, activity: str) -> None:
        pulse.begin(activity)

    def describe(self, progress: Progress) -> str:
        now = self._stats()
        memory = f"memory {now.peak_bytes / MIB:.0f}/{now.budget_bytes / MIB:.0f} MiB"
        speed = f"{progress.examples_per_second:.1f} examples/s"
        if progress.tokens_per_second:
            speed = (
                f"{progress.tokens_per_second:.{int(progress.tokens_per_second < 100)}f} tokens/s"
            )
        left = format_duration(progress.seconds_left)
        return f"loss {progress.loss:.3f}  {speed}  {left} left  {memory}"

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
    from rich.text import Text

    class Activity(rich.ProgressColumn):
        """Where no step is under way, or the first."""

        def render(self, task: rich.Task) -> Text:
            is_told = task.description and pulse.activity.startswith("in step")
            return Text(task.description if is_told else pulse.activity, overflow="ellipsis")

    columns = (
        rich.SpinnerColumn(speed=0.1),
        rich.BarColumn(bar_width=None),
        rich.MofNCompleteColumn(),
        Activity(),
    )
    console = Console(stderr=True, markup=False, highlight=False)
    with rich.Progress(
        *columns,
        console=console,
        refresh_per_second=1,
        redirect_stdout=False,
    ) as bar:
        task, pulse.is_muted = bar.add_task("", total=None), True

        def report(now: Progress) -> None:
            description = "" if now.loss is None else describe(now)
            bar.update(task, total=now.steps, completed=now.step, description=description)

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
