"""The section on what was written, and how long the drive would bear that."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.report.markup import Html, duration, facts, isolated, join, remark, section, table, tag
from snugfit.report.records import Training
from snugfit.report.run import Run
from snugfit.system.endurance import Endurance, endurance_of
from snugfit.units import SECONDS_PER_DAY, format_days, format_size

# In a shorter run, files that are written once would pass for a pace.
_SHORT_SECONDS = 600


class Writes(NamedTuple):
    name: str
    size_bytes: int
    bytes_per_day: float | None = 0  # None if too little was measured


class Wear(NamedTuple):
    drive: Endurance
    writes: Sequence[Writes]

    @property
    def total_bytes(self) -> int:
        return sum(one.size_bytes for one in self.writes)

    @property
    def bytes_per_day(self) -> float:
        return sum(one.bytes_per_day or 0 for one in self.writes)

    @property
    def unmeasured(self) -> list[str]:
        return [one.name for one in self.writes if one.size_bytes and one.bytes_per_day is None]


def wear_of(run: Run, training: Training | None) -> list[Wear]:
    """One for each drive. A recipe's own files lie beside its metrics."""

    def files(name: str, size_bytes: int) -> Writes:
        is_short = run.seconds < _SHORT_SECONDS
        pace = None if is_short else size_bytes * SECONDS_PER_DAY / run.seconds
        return Writes(name, size_bytes, 0 if name == "cache" else pace)

    stats = run.stats
    steady_bytes = stats.swap_written_bytes - stats.learning_written_bytes
    swap = [
        Writes("swap, in steady steps", steady_bytes, run.steady_bytes_per_day),
        Writes("swap, once, while steps were learned", stats.learning_written_bytes),
    ]
    if not training or training.other_written_bytes is None:
        snapshots = [files("snapshots", run.snapshot_bytes)] if run.snapshot_bytes else []
        return [Wear(run.drive, swap + snapshots)]
    others = [files(name, size) for name, size in training.other_written_bytes.items()]
    with contextlib.suppress(OSError):
        if others and (drive := endurance_of(training.metrics.parent)) != run.drive:
            return [Wear(run.drive, swap), Wear(drive, others)]
    return [Wear(run.drive, swap + others)]


def flash_section(run: Run, wears: Sequence[Wear]) -> Html:
    captions = ["Swap drive", "Output drive"] if len(wears) > 1 else ["Written"]
    drives = (_drive(wear, caption) for wear, caption in zip(wears, captions, strict=True))
    basis = (
        "No drive reports its endurance, so that is assumed from its kind and size. The life is "
        "that of a new drive, written day and night at the pace that was measured: for swap in "
        f"steady steps, and for files over these {duration(run.seconds)}. Other programs' writes, "
        "and the drive's own, are not counted."
    )
    if any(wear.unmeasured for wear in wears):
        basis += " Swap has a pace after three steady steps, and files after ten minutes."
    limit = f" The write limit was {run.stats.write_limit}." if run.stats.write_limit else ""
    return section("Flash", *drives, remark(basis, limit))


def _drive(wear: Wear, caption: str) -> Html:
    rows = [(isolated(one.name), format_size(one.size_bytes)) for one in wear.writes]
    rows.append((tag("b", "in all"), tag("b", format_size(wear.total_bytes))))
    pace = wear.bytes_per_day
    no_pace = "too short a run to tell" if wear.unmeasured else "no steady writes"
    projection = {
        "Drive": str(wear.drive),
        "Pace": f"{format_size(pace)} a day" if pace else no_pace,
        "Projected life": f"{format_days(wear.drive.life_days(pace))} at that pace" if pace else "",
        "This run's wear": _share_of_life(wear),
    }
    both = join([table(caption, ("For", "Size"), rows), facts(projection)])
    return tag("div", both, class_="columns")


def _share_of_life(wear: Wear) -> str:
    if not wear.total_bytes or wear.total_bytes >= wear.drive.total_bytes:
        return "all of the drive's life" if wear.total_bytes else "none"
    runs = wear.drive.total_bytes / wear.total_bytes
    return f"1 part in {round(runs, 1 - int(math.log10(runs))):,.0f} of the drive's life"
