"""Charges this process's writes to the accounts of the drives that they go to."""

import atexit
import contextlib
from collections.abc import Iterator
from pathlib import Path

from snugfit.system.credit import Account
from snugfit.system.endurance import drive_of
from snugfit.system.forks import at_fork
from snugfit.system.mounts import memory_under


class Ledger:
    def __init__(self) -> None:
        self._is_charging = True
        self._accounts: dict[str, Account] = {}  # by the drive's key
        self._by_device: dict[int, Account | None] = {}
        self._charged: dict[Account, Path] = {}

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
            self._charged[account] = directory
            account.charge(size_bytes)

    def take_charged(self) -> dict[Account, Path]:
        """The accounts that were charged since the last call, each with a folder on its drive."""
        charged, self._charged = self._charged, {}
        return charged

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
        self._accounts, self._by_device, self._charged = {}, {}, {}


ledger = Ledger()
atexit.register(ledger.save)
at_fork(after_in_child=ledger.forget)


def mapped_written_bytes() -> int:
    """About how much this process has written through mappings of files, which no call counts."""
    try:
        lines = Path("/proc/self/io").read_text().splitlines()
    except OSError:  # the kernel keeps no such accounts
        return 0
    counts = {name: int(count) for name, count in (line.split(": ") for line in lines)}
    return counts["write_bytes"] - counts["wchar"]
