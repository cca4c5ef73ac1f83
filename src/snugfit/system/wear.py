"""Charges this process's writes to the accounts of the drives that they go to."""

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path

from snugfit.system.credit import Account
from snugfit.system.endurance import drive_of
from snugfit.system.forks import at_fork
from snugfit.system.limits import read_fields
from snugfit.system.mounts import memory_under


class Ledger:
    def __init__(self) -> None:
        self._is_charging = True
        self._accounts: dict[str, Account] = {}  # by the drive's key
        self._by_device: dict[int, Account | None] = {}
        self._totals: dict[Account, int] = {}
        self.folders: dict[Account, Path] = {}  # one that was written, on each drive

    def account_of(self, directory: Path) -> Account | None:
        """None for a folder that lives in memory, or is gone."""
        try:
            device = directory.stat().st_dev
            if device not in self._by_device:
                account = None
                if not memory_under(directory):
                    drive = drive_of(directory)
                    account = self._accounts.setdefault(drive.key, Account(drive))
                self._by_device[device] = account
        except OSError:
            return None
        return self._by_device[device]

    def charge(self, directory: Path, size_bytes: int) -> None:
        """On any thread. It never waits for credit, and never fails."""
        if size_bytes and self._is_charging and (account := self.account_of(directory)):
            self.folders[account] = directory
            self._totals[account] = self._totals.get(account, 0) + size_bytes
            account.charge(size_bytes)

    def totals(self) -> dict[Account, int]:
        """The bytes that this process has charged to each account."""
        return self._totals.copy()

    def save(self) -> None:
        for account in list(self._accounts.values()):
            account.save()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For a run whose write limit is the user's own."""
        self._is_charging = False
        try:
            yield
        finally:
            self._is_charging = True

    def forget(self) -> None:
        """In a forked child, which must not save its parent's charges a second time."""
        self._accounts, self._by_device, self._totals = {}, {}, {}


ledger = Ledger()
atexit.register(ledger.save)
at_fork(after_in_child=ledger.forget)


def mapped_written_bytes() -> int:
    """About how much this process has written through mappings of files, which no call counts."""
    try:
        counts = read_fields(Path("/proc/self/io"))
    except OSError:  # the kernel keeps no such accounts
        return 0
    return counts["write_bytes"] - counts["wchar"]
