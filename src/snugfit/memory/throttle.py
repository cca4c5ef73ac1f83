"""Under `write_limit="auto"`: charges swapping to its drive, and waits for credit."""

import contextlib
import math
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from snugfit.errors import BudgetError
from snugfit.memory.budget import Budget
from snugfit.memory.core import Counters
from snugfit.memory.review import Reviewer
from snugfit.memory.write_limit import Pace
from snugfit.system.credit import Account
from snugfit.system.terminal import printable
from snugfit.system.wear import ledger, mapped_written_bytes
from snugfit.units import MIB, SECONDS_PER_DAY, format_days, format_size

_NAP_SECONDS = 0.5
_REMINDER_SECONDS = 3600

# With no credit, so many steps may still write while they learn a plan that does not.
_MOST_EXCUSED_STEPS = 3

# Work that writes all its tensors this many times over is a loop, and not a load or a save.
_MOST_REWRITES = 8

# The credit that is suggested leaves room for evaluations and snapshots.
_ALLOWANCE_MARGIN = 1.5

# Transfers that are under way look like writes through a mapping.
_IN_FLIGHT_BYTES = 8 * MIB


class Shortage(NamedTuple):
    account: Account
    directory: Path  # on its drive
    debt_bytes: float


class Throttle:
    """Serves the thread that runs the steps."""

    def __init__(
        self,
        budget: Budget,
        reviewer: Reviewer,
        counters: Callable[[], Counters],
        spilled_bytes: Callable[[], int],
    ) -> None:
        self.due_at = 0.0  # of `time.perf_counter`, for the next `tick`
        self._is_polled = False
        self._budget, self._reviewer = budget, reviewer
        self._counters, self._spilled_bytes = counters, spilled_bytes
        self._swap_account = ledger.account_of(budget.swap_directory)
        self._charged_bytes = self._excused_steps = 0
        self._mapped_bytes = mapped_written_bytes()
        self._unchecked_bytes = 0  # of swap, since the last time that the job could go on
        self._written: dict[Account, Path] = {}  # likewise
        self._reminded_at = -math.inf
        ledger.take_charged()

    def charge(self) -> Counters:
        counters = self._counters()
        total_bytes = counters.written_bytes + self._spilled_bytes()
        size_bytes, self._charged_bytes = total_bytes - self._charged_bytes, total_bytes
        if total_bytes:  # other threads and NumPy write swapped tensors in place
            growth_bytes = mapped_written_bytes() - self._mapped_bytes
            if not 0 <= growth_bytes < _IN_FLIGHT_BYTES:
                self._mapped_bytes += growth_bytes
                size_bytes += max(growth_bytes, 0)
        self._unchecked_bytes += size_bytes
        ledger.charge(self._budget.swap_directory, size_bytes)
        return counters

    @property
    def pace(self) -> Pace:
        return self._reviewer.meter.pace

    @contextlib.contextmanager
    def polled(self) -> Iterator[None]:
        """For a recipe, which calls `nap` where it can also save and stop."""
        self._is_polled = True
        try:
            yield
        finally:
            self._is_polled = False
            self._find_shortage(swap_only=True)  # its last files hold up nothing that follows

    def before_step(self) -> None:
        while not self._is_polled and self.nap():
            pass

    def tick(self) -> None:
        """Between two operators, for work that has no steps or one without end."""
        self.due_at = time.perf_counter() + 1
        live_bytes = self.charge().peak_live_bytes
        if not self._charged_bytes:  # with no swap file, those were the program's own files
            self._mapped_bytes = mapped_written_bytes()
        if self._unchecked_bytes > _MOST_REWRITES * live_bytes and not _is_saving():
            self._excused_steps = _MOST_EXCUSED_STEPS
            self.before_step()

    def nap(self, *, swap_only: bool = False, refuses: bool = False) -> bool:
        """Waits a moment if the job may not go on yet, and returns whether that was so.

        With `refuses`, a job that more memory would spare the wait gets a `BudgetError` instead.
        """
        if not (shortage := self._find_shortage(swap_only=swap_only)):
            return False
        if refuses and self._is_by_swap(shortage) and not self._reviewer.verdict.may_settle:
            raise self._refusal(self._explain(shortage), shortage)
        started = time.monotonic()
        if started > self._reminded_at + _REMINDER_SECONDS:
            self._reminded_at = started
            _say(f"snugfit is waiting. {self._explain(shortage)} {self._advise(shortage)}")
        time.sleep(_NAP_SECONDS)
        self._reviewer.leave_out(time.monotonic() - started)
        return True

    def require_credit(self, steps: int, pace: Pace) -> None:
        """Refuses a job that would have to wait within so many more steps."""
        if not (account := self._swap_account) or not (pace.is_measured and self._unchecked_bytes):
            return
        credit_bytes = max(account.balance().credit_bytes, 0)
        needed_bytes = steps * pace.bytes_per_step
        earned_bytes = steps * pace.seconds_per_step * account.bytes_per_day / SECONDS_PER_DAY
        if needed_bytes > credit_bytes + earned_bytes:
            problem = (
                f"This job would run out of write credit. Its {steps:,} other steps would write "
                f"{format_size(needed_bytes)}, at {format_size(pace.bytes_per_step)} each, and "
                f"{format_size(credit_bytes)} is left for {account.drive.endurance}."
            )
            shortage = Shortage(account, self._budget.swap_directory, 0)
            raise self._refusal(problem, shortage, needed_bytes * _ALLOWANCE_MARGIN)

    def _find_shortage(self, *, swap_only: bool) -> Shortage | None:
        """A job that is not writing goes on, whatever the credit."""
        self.charge()
        self._written |= ledger.take_charged()
        shortages = []
        for account, directory in self._written.items():
            if (credit_bytes := account.balance().credit_bytes) <= 0:
                account.save()  # before `snugfit drive --allow` sets the credit
                shortages.append(Shortage(account, directory, -credit_bytes))
        if self._written and not shortages:
            self._excused_steps = 0
        may_settle = self._reviewer.verdict.may_settle
        for shortage in shortages:
            if not self._is_by_swap(shortage):
                if not swap_only:
                    return shortage
            elif may_settle and self._excused_steps < _MOST_EXCUSED_STEPS:
                self._excused_steps += 1
            else:
                return shortage
        self._written, self._unchecked_bytes = {}, 0
        return None

    def _is_by_swap(self, shortage: Shortage) -> bool:
        return shortage.account is self._swap_account and self._unchecked_bytes > 0

    def _refusal(self, problem: str, shortage: Shortage, needed_bytes: float = 0) -> BudgetError:
        enough_bytes = self._reviewer.no_write_budget_bytes(self._counters())
        return BudgetError(f"{problem} {self._advise(shortage, needed_bytes)}", enough_bytes)

    def _explain(self, shortage: Shortage) -> str:
        account = shortage.account
        return (
            f"The write credit of the drive under {shortage.directory} is spent. That is "
            f"{account.drive.endurance}, so the credit refills at "
            f"{format_size(account.bytes_per_day)} a day, and the next step could start in "
            f"{format_days(shortage.debt_bytes / account.bytes_per_day)}."
        )

    def _advise(self, shortage: Shortage, needed_bytes: float = 0) -> str:
        account = shortage.account
        remedy = "This job's writes there are its snapshots and other files. Save less often."
        if self._is_by_swap(shortage):
            enough = self._reviewer.no_write_budget_bytes(self._counters())
            remedy = (
                f"A budget of {enough // MIB} MiB needs no writes, and this one is "
                f"{format_size(self._budget.total_bytes)}."
            )
        if not account.is_shared:
            return (
                f"{remedy} To accept the wear, set a write limit, since {account.path.parent} "
                "cannot be written."
            )
        size = f"{math.ceil((needed_bytes or account.capacity_bytes) / 1e9)}GB"
        folder = shlex.quote(str(shortage.directory.absolute()))
        command = f"snugfit drive --allow {size} --swap-dir {folder}"
        return f"{remedy} To accept the wear, run `{command}`."


def _is_saving() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(f.f_globals.get("__name__", "").startswith("snugfit.snapshots.") for f, _ in frames)


def _say(message: str) -> None:
    """Not as a warning, which a filter could hide: the job would seem to hang."""
    with contextlib.suppress(OSError, ValueError):
        print(printable(message), file=sys.stderr, flush=True)
