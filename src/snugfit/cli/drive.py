"""`snugfit drive`."""

from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli.output import JsonFlag, reporting_problems, show
from snugfit.errors import OptionError, storage_errors
from snugfit.system.credit import Account
from snugfit.system.drive import choose_swap_directory
from snugfit.system.endurance import drive_of
from snugfit.units import format_days, format_size, parse_size


def drive(
    allow: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Set the credit, such as 200GB. Waiting jobs go on."),
    ] = None,
    swap_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Any folder on the drive. [default: ~/.cache/snugfit]"),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show how much may still be written to a drive, or allow more.

    Jobs with the default write limit share one account for each drive. It holds up to 1% of the
    drive's assumed endurance, and refills at the rate that lasts five years. When it is spent, a
    job that writes waits before its next step.

    \b
    Examples:
      snugfit drive
      snugfit drive --allow 200GB --swap-dir /mnt/ssd
    """
    with reporting_problems(as_json):
        if swap_dir and not swap_dir.expanduser().is_dir():  # its drive may not be mounted
            raise OptionError(f"{swap_dir} is not a folder.")
        directory = choose_swap_directory(swap_dir)
        account = Account(drive_of(directory))
        if allow is not None:
            _allow(account, parse_size(allow, int(account.capacity_bytes), may_be_zero=True))
    balance, endurance = account.balance(), account.drive.endurance
    fields = {
        "swap_dir": str(directory),
        "drive_kind": endurance.kind,
        "drive_endurance_bytes": endurance.total_bytes,
        "credit_bytes": int(balance.credit_bytes),
        "capacity_bytes": int(account.capacity_bytes),
        "refill_bytes_per_day": int(account.bytes_per_day),
        "written_bytes": int(balance.written_bytes),
        "account": str(account.path) if account.is_shared else None,
    }
    credit = format_size(balance.credit_bytes)
    if balance.credit_bytes < 0:
        wait = format_days(-balance.credit_bytes / account.bytes_per_day)
        credit = f"spent, and {format_size(-balance.credit_bytes)} more. Writing waits for {wait}"
    share = balance.written_bytes / endurance.total_bytes
    rows = {
        "folder": str(directory),
        "drive": str(endurance),
        "credit": credit,
        "refill": f"{format_size(account.bytes_per_day)} a day, "
        f"up to {format_size(account.capacity_bytes)}",
        "charged": f"{format_size(balance.written_bytes)} in all, {share:.2%} of that endurance",
        "account": str(account.path)
        if account.is_shared
        else f"none, since {account.path.parent} cannot be written. Each job starts with its own",
    }
    show(as_json, fields, rows)


def _allow(account: Account, credit_bytes: int) -> None:
    advice = "Set XDG_STATE_HOME to a folder that can be, or give the job a --write-limit."
    with storage_errors(f"The account {account.path} cannot be written", advice):
        account.allow(credit_bytes)
