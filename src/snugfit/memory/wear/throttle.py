"""Under `write_limit="auto"`: charges swapping to its drive, and waits for credit.

A job waits before a step. Work that has no steps is watched by a thread, which holds it before an
operator or an allocation. `_lock` guards what the two share, and is never held while waiting.
"""

import _thread
import contextlib
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from snugfit.errors import BudgetError
from snugfit.memory.budget import Budget
from snugfit.memory.cold.cooler import Cooler
from snugfit.memory.cpu.core import Core
from snugfit.memory.review import Reviewer
from snugfit.memory.wear.shortage import Shortage, describe_need, describe_spent, give_advice
from snugfit.memory.wear.write_limit import Pace
from snugfit.system.credit import Account
from snugfit.system.signals import noting_signals
from snugfit.system.terminal import printable
from snugfit.system.wear import ledger
from snugfit.units import MIB, SECONDS_PER_DAY

_NAP_SECONDS = 0.5
_REMINDER_SECONDS = 3600

# With no credit, so many steps may still write while they learn a plan that does not.
_MAX_EXCUSED_STEPS = 3

# A job that writes less than this share of the restore is not held up by the debts of others.
_LIGHT_SHARE, _LIGHT_HEAD_START_SECONDS = 0.1, 10

# Work that writes all its tensors this many times over is a loop, and not a load or a save.
_MAX_REWRITES, _MIN_RUNAWAY_BYTES = 8, 64 * MIB

# How often that is looked for: as a rule, and on a drive that is deep in debt.
_WATCH_SECONDS, _CLOSE_WATCH_SECONDS = 0.5, 0.02


class Throttle:
    def __init__(self, core: Core, budget: Budget, reviewer: Reviewer, cooler: Cooler) -> None:
        self.is_holding = False  # operators are to call `hold`
        self.spilled_bytes: Callable[[], int] = int  # what a GPU's backend has written
        self._core, self._budget, self._reviewer, self._cooler = core, budget, reviewer, cooler
        self._swap_account = ledger.account_of(budget.swap_directory)
        self._lock = threading.RLock()
        self._ended, self._watch_ended = threading.Event(), threading.Event()
        self._is_polled = self._is_deep_in_debt = False
        self._started_at = self._woke_at = time.monotonic()
        self._reminded_at = -math.inf
        self._swapped_bytes = self._parked_bytes = self._excused_steps = 0
        # This process's charges: at the start, and the last time that the job could go on.
        self._opening = self._cleared = ledger.totals()
        self._uncleared_swap_bytes = 0

    @property
    def pace(self) -> Pace:
        return self._reviewer.meter.pace

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Inside the core's run."""
        account, process = self._swap_account, os.getpid()
        if account:  # short jobs, one after another, must not each get their first steps free
            self._is_deep_in_debt = account.balance().credit_bytes < -account.capacity_bytes
        _thread.start_new_thread(self._watch, ())  # unseen by the program's `threading`
        try:
            yield
        finally:
            if os.getpid() == process:
                self._ended.set()
                self._watch_ended.wait()

    @contextlib.contextmanager
    def polled(self) -> Iterator[None]:
        """For a recipe, which calls `nap` where it can also save and stop."""
        self._is_polled = True
        try:
            yield
        finally:
            self._find_shortage(swap_only=True)  # its last files hold up nothing that follows
            self._is_polled = False

    def charge(self) -> None:
        with self._lock:
            total_bytes = self._reviewer.swapped_bytes(self._core.counters()) + self.spilled_bytes()
            size_bytes, self._swapped_bytes = total_bytes - self._swapped_bytes, total_bytes
            self._uncleared_swap_bytes += size_bytes
            before_bytes, self._parked_bytes = self._parked_bytes, self._cooler.parked_bytes
            size_bytes += self._parked_bytes - before_bytes
            ledger.charge(self._budget.swap_directory, size_bytes)

    def before_step(self) -> None:
        """A signal that the program handles lets one step go, after which its loop can stop."""
        if not self._is_polled and self._find_shortage():
            with noting_signals() as signals:
                while not signals and self.nap():
                    pass
            self._clear()

    def hold(self) -> None:
        """Before an operator, while `is_holding`."""
        if not _is_saving(sys._getframe()):
            with noting_signals() as signals:
                while self.is_holding and not signals:
                    time.sleep(_CLOSE_WATCH_SECONDS)
            if signals:
                self._clear()

    def nap(self, *, swap_only: bool = False, refuses: bool = False) -> bool:
        """Waits a moment if the job may not go on yet, and returns whether that was so.

        With `refuses`, a job that more memory would spare the wait gets a `BudgetError` instead.
        """
        if not (shortage := self._find_shortage(swap_only=swap_only)):
            return False
        if refuses and shortage.is_by_swap and not self._reviewer.verdict.may_settle:
            raise self._refusal(describe_spent(shortage), shortage)
        started = time.monotonic()
        if started > self._reminded_at + _REMINDER_SECONDS:
            self._reminded_at = started
            advice = give_advice(shortage, self._budget, self._no_write_bytes)
            _say(f"snugfit is waiting. {describe_spent(shortage)} {advice}")
        time.sleep(_NAP_SECONDS)
        with self._lock:  # both threads may have been waiting
            started, self._woke_at = max(started, self._woke_at), time.monotonic()
            self._reviewer.leave_out(self._woke_at - started)
        return True

    def require_credit(self, steps: int, pace: Pace) -> None:
        """Refuses a job that would have to wait within so many more steps."""
        account = self._swap_account
        if not (account and pace.is_measured and self._uncleared_swap_bytes):
            return
        credit_bytes = account.balance().credit_bytes
        needed_bytes = steps * pace.bytes_per_step
        earned_bytes = steps * pace.seconds_per_step * account.bytes_per_day / SECONDS_PER_DAY
        if needed_bytes > max(credit_bytes, 0) + earned_bytes:
            shortage = Shortage(account, self._budget.swap_directory, credit_bytes, True)
            raise self._refusal(describe_need(shortage, steps, pace), shortage, needed_bytes)

    def _watch(self) -> None:
        ended = self._ended
        try:
            while not ended.wait(_CLOSE_WATCH_SECONDS if self._is_deep_in_debt else _WATCH_SECONDS):
                self.charge()
                while not ended.is_set() and self._is_runaway() and self._find_shortage():
                    self._set_holding(True)
                    self.nap()
                self._set_holding(False)
        finally:
            self._set_holding(False)
            self._watch_ended.set()

    def _set_holding(self, is_held: bool) -> None:
        self.is_holding = is_held
        is_saving = is_held and any(map(_is_saving, sys._current_frames().values()))
        self._core.hold_allocations(is_held and not is_saving)

    def _is_runaway(self) -> bool:
        if self._is_polled:
            return False
        if self._is_deep_in_debt and self._uncleared_swap_bytes:
            return True
        uncleared_bytes = sum(ledger.totals().values()) - sum(self._cleared.values())
        live_bytes = self._core.counters().peak_live_bytes
        if is_runaway := uncleared_bytes > max(_MAX_REWRITES * live_bytes, _MIN_RUNAWAY_BYTES):
            self._excused_steps = _MAX_EXCUSED_STEPS
        return bool(is_runaway)

    def _find_shortage(self, *, swap_only: bool = False) -> Shortage | None:
        """On a drive that the job has written to since it could last go on. None lets it go on."""
        with self._lock:
            self.charge()
            for account, total_bytes in ledger.totals().items():
                if total_bytes == self._cleared.get(account):
                    continue
                is_by_swap = account is self._swap_account and self._uncleared_swap_bytes > 0
                if (credit_bytes := account.balance().credit_bytes) > 0:
                    if account is self._swap_account:
                        self._excused_steps, self._is_deep_in_debt = 0, False
                elif (is_by_swap or not swap_only) and not self._excuse(account, is_by_swap):
                    account.save()  # before `snugfit drive --allow` sets the credit
                    return Shortage(account, ledger.folders[account], credit_bytes, is_by_swap)
            self._clear()
            return None

    def _excuse(self, account: Account, is_by_swap: bool) -> bool:
        own_bytes = ledger.totals()[account] - self._opening.get(account, 0)
        days = (time.monotonic() - self._started_at + _LIGHT_HEAD_START_SECONDS) / SECONDS_PER_DAY
        if own_bytes <= _LIGHT_SHARE * account.bytes_per_day * days:
            return True
        may_settle = is_by_swap and self._reviewer.verdict.may_settle and not self._is_deep_in_debt
        if is_excused := may_settle and self._excused_steps < _MAX_EXCUSED_STEPS:
            self._excused_steps += 1
        return is_excused

    def _clear(self) -> None:
        with self._lock:
            self._cleared, self._uncleared_swap_bytes = ledger.totals(), 0
            self.is_holding = False

    def _no_write_bytes(self) -> int:
        return self._reviewer.no_write_budget_bytes(self._core.counters())

    def _refusal(self, problem: str, shortage: Shortage, needed_bytes: float = 0) -> BudgetError:
        advice = give_advice(shortage, self._budget, self._no_write_bytes, needed_bytes)
        return BudgetError(f"{problem} {advice}", self._no_write_bytes())


def _is_saving(frame: FrameType) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(frame))
    return any(module.startswith("snugfit.snapshots.") for module in modules)


def _say(message: str) -> None:
    """Not as a warning, which a filter could hide: the job would seem to hang."""
    with contextlib.suppress(OSError, ValueError):
        print(printable(message), file=sys.stderr, flush=True)
