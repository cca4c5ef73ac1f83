"""What is said when a drive's write credit is too little."""

import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from snugfit.memory.budget import Budget
from snugfit.memory.wear.write_limit import Pace
from snugfit.system.credit import Account
from snugfit.units import MIB, format_days, format_size

# The credit that is suggested leaves room for evaluations and snapshots.
_ALLOWANCE_MARGIN = 1.5


class Shortage(NamedTuple):
    account: Account
    directory: Path  # on its drive
    credit_bytes: float
    is_by_swap: bool  # or else by files alone


def describe_spent(shortage: Shortage) -> str:
    account = shortage.account
    return (
        f"The write credit of the drive under {shortage.directory} is spent. That is "
        f"{account.drive.endurance}, so the credit refills at "
        f"{format_size(account.bytes_per_day)} a day, and the next step could start in "
        f"{format_days(-shortage.credit_bytes / account.bytes_per_day)}."
    )


def describe_need(shortage: Shortage, steps: int, pace: Pace) -> str:
    return (
        f"This job would run out of write credit. Its {steps:,} other steps would write "
        f"{format_size(steps * pace.bytes_per_step)}, at {format_size(pace.bytes_per_step)} each, "
        f"and {format_size(max(shortage.credit_bytes, 0))} is left for "
        f"{shortage.account.drive.endurance}."
    )


def give_advice(
    shortage: Shortage,
    budget: Budget,
    find_no_write_bytes: Callable[[], int],
    needed_bytes: float = 0,
) -> str:
    account = shortage.account
    remedy = "This job's writes there are its checkpoints and other files. Save less often."
    if shortage.is_by_swap:
        remedy = (
            f"A budget of {find_no_write_bytes() // MIB} MiB needs no writes, and this one is "
            f"{budget}."
        )
    if not account.is_shared:
        return (
            f"{remedy} To accept the wear, set a write limit, since {account.path.parent} cannot "
            "be written."
        )
    gigabytes = math.ceil((needed_bytes * _ALLOWANCE_MARGIN or account.capacity_bytes) / 1e9)
    folder = shlex.quote(str(shortage.directory.absolute()))
    command = f"snugfit drive --allow {gigabytes}GB --swap-dir {folder}"
    return f"{remedy} To accept the wear, run `{command}`."
