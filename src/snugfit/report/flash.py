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

# In a shorter run, what is written once outweighs what is written at a pace.
_SHORT_SECONDS = 600


class Writes(NamedTuple):
    name: str
    size_bytes: int
    recurs: bool = True


class Wear(NamedTuple):
    drive: Endurance
    writes: Sequence[Writes]

    @property
    def total_bytes(self) -> int:
        return sum(one.size_bytes for one in self.writes)

    def bytes_per_day(self, seconds: float) -> float:
        recurring_bytes = sum(one.size_bytes for one in self.writes if one.recurs)
        return recurring_bytes * SECONDS_PER_DAY / max(seconds, 1e-9)


def wear_of(run: Run, training: Training | None) -> list[Wear]:
    """One for each drive. A recipe's own files lie beside its metrics."""
    stats = run.stats
    swap = [
        Writes("swap, in steady steps", stats.swap_written_bytes - stats.learning_written_bytes),
        Writes("swap, once, while steps were learned", stats.learning_written_bytes, recurs=False),
    ]
    if not training or training.other_written_bytes is None:
        snapshots = [Writes("snapshots", run.snapshot_bytes)] if run.snapshot_bytes else []
        return [Wear(run.drive, swap + snapshots)]
    others = [Writes(name, size) for name, size in training.other_written_bytes.items()]
    with contextlib.suppress(OSError):
        if others and (drive := endurance_of(training.metrics.parent)) != run.drive:
            return [Wear(run.drive, swap), Wear(drive, others)]
    return [Wear(run.drive, swap + others)]


def flash_section(run: Run, wears: Sequence[Wear]) -> Html:
    captions = ["Swap drive", "Output drive"] if len(wears) > 1 else ["Written"]
    drives = (_drive(wear, text, run.seconds) for wear, text in zip(wears, captions, strict=True))
    basis = (
        "No drive reports its endurance, so that is assumed from its kind and size. The life is "
        f"that of a new drive, written day and night at the pace of these {duration(run.seconds)}, "
        "less the one-off swap. Other programs' writes, and the drive's own, are not counted."
    )
    if run.seconds < _SHORT_SECONDS:
        basis += " A run this short overstates the pace of files that it writes only once."
    limit = f" The write limit was {run.stats.write_limit}." if run.stats.write_limit else ""
    return section("Flash", *drives, remark(basis, limit))


def _drive(wear: Wear, caption: str, seconds: float) -> Html:
    rows = [(isolated(one.name), format_size(one.size_bytes)) for one in wear.writes]
    rows.append((tag("b", "in all"), tag("b", format_size(wear.total_bytes))))
    pace = wear.bytes_per_day(seconds)
    projection = {
        "Drive": str(wear.drive),
        "Pace": f"{format_size(pace)} a day" if pace else "no steady writes",
        "Projected life": _life(wear.drive.life_days(pace)) if pace else "",
        "This run's wear": _share_of_life(wear),
    }
    both = join([table(caption, ("For", "Size"), rows), facts(projection)])
    return tag("div", both, class_="columns")


def _life(days: float) -> str:
    return f"{format_days(days)} at that pace" if days * 24 >= 2 else "under 2 hours at that pace"


def _share_of_life(wear: Wear) -> str:
    if not wear.total_bytes or wear.total_bytes >= wear.drive.total_bytes:
        return "all of the drive's life" if wear.total_bytes else "none"
    runs = wear.drive.total_bytes / wear.total_bytes
    return f"1 part in {round(runs, 1 - int(math.log10(runs))):,.0f} of the drive's life"
