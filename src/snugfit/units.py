"""Sizes as people write and read them."""

import math
import numbers
import re
from fractions import Fraction

from snugfit.errors import SizeError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
FRAME_BYTES = 2 * MIB  # the most that one vTensor holds
SECONDS_PER_DAY, DAYS_PER_YEAR = 86_400, 365

# A bare letter is binary, as in `docker run --memory 2g`.
_UNITS = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _UNITS |= dict.fromkeys((_letter, f"{_letter}i", f"{_letter}ib"), 1024**_power)
    _UNITS[f"{_letter}b"] = 1000**_power

# In days.
_PERIODS: dict[str, float] = {"week": 7, "month": DAYS_PER_YEAR / 12, "year": DAYS_PER_YEAR}
for _names, _seconds in (("s second", 1), ("min minute", 60), ("h hour", 3600), ("d day", 86_400)):
    _PERIODS |= dict.fromkeys(_names.split(), _seconds / SECONDS_PER_DAY)

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-zA-Z]*|%)", re.ASCII)


def parse_size(size: object, total_bytes: int, *, may_be_zero: bool = False) -> int:
    """The bytes that `size` means. A percentage is a share of `total_bytes`."""

    def refuse(reason: str) -> SizeError:
        return SizeError(
            f"The size {size!r} {reason}. Write it like '900MiB', '1.5GB', '2g' or '60%'."
        )

    if isinstance(size, str):
        match = _SIZE.fullmatch(" ".join(size.split()))
        if not match:
            raise refuse("is ambiguous: use no commas" if "," in size else "cannot be read")
        amount, unit = Fraction(match[1]), match[2]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        if not 0 < float(size) < float("inf"):
            raise refuse("is not a positive number of bytes")
        amount, unit = Fraction(float(size)), ""
    else:
        raise refuse("is neither a number of bytes nor text")

    if amount == 0 and not may_be_zero:
        raise refuse("is zero")
    if unit == "%":
        if amount > 100:
            raise refuse("is more than all of the memory")
        return int(amount * total_bytes / 100)
    if unit.lower() not in _UNITS:
        raise refuse(f"has the unknown unit {unit!r}")
    if re.fullmatch("[KMGT]b", unit):
        raise refuse(f"is ambiguous: {unit} means bits, and {unit.upper()} bytes")
    if not unit and 0 < amount < MIB:
        raise refuse("is ambiguous: it has no unit, and is too small to mean bytes")
    return int(amount * _UNITS[unit.lower()])


def parse_write_limit(limit: object) -> float | None:
    """The bytes a day that `limit` means, or None for "auto"."""
    text = limit.strip().lower() if isinstance(limit, str) else None
    if text in ("auto", "unlimited"):
        return None if text == "auto" else math.inf
    if text == "0" or (limit is not False and isinstance(limit, numbers.Real) and not limit):
        return 0
    size, _, period = str(limit).partition("/")
    match = _SIZE.fullmatch(size.strip())
    unit = match[2] if match else ""
    days = _PERIODS.get(period.strip().lower())
    if not (match and days and unit and unit.lower() in _UNITS) or re.fullmatch("[KMGT]b", unit):
        raise SizeError(
            f"The write limit {limit!r} cannot be read. Write a size in bytes and a period, like "
            "'20GB/day' or '1GiB/hour', or else 0, 'unlimited' or 'auto'."
        )
    return float(match[1]) * _UNITS[unit.lower()] / days


def format_duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_days(days: float) -> str:
    if days >= 100 * DAYS_PER_YEAR:
        return "over 100 years"
    if days >= 2 * DAYS_PER_YEAR:
        return f"{days / DAYS_PER_YEAR:.0f} years"
    for count, unit in ((days, "days"), (days * 24, "hours"), (days * 24 * 60, "minutes")):
        if count >= 2:
            return f"{count:.0f} {unit}"
    return "under 2 minutes"


def format_size(size_bytes: float) -> str:
    """A size in binary units, in MiB across the range where budgets lie."""
    if size_bytes >= TIB:
        return f"{size_bytes / TIB:.1f} TiB"
    if size_bytes >= 10 * GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.0f} KiB" if size_bytes >= KIB else f"{size_bytes:.0f} B"


def round_up(size_bytes: int, unit_bytes: int) -> int:
    return -(-size_bytes // unit_bytes) * unit_bytes
