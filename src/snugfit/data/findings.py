"""What reading the data brought to light, kept in bounded memory."""

from collections import Counter
from collections.abc import Iterable

MAX_LISTED = 10_000
_SAMPLES = 3


class UnusableError(Exception):
    """An example is left out. The text completes "It ...", as in "has no label"."""


class MalformedError(Exception):
    """An example stops the run. The reader that knows its place turns this into a DataError."""


class Findings:
    def __init__(self) -> None:
        self.skipped_count = 0
        self._notes: list[str] = []
        self.advice: dict[str, None] = {}  # notes on why examples are left out
        self._listed: list[str] = []
        self._counts: Counter[str] = Counter()
        self._firsts: dict[str, str] = {}

    def note(self, sentence: str) -> None:
        if sentence not in self._notes:
            self._notes.append(sentence)

    def count(self, heading: str, sample: str) -> None:
        """One more of something that can occur once a file or row. Each heading gives one note."""
        self._counts[heading] += 1
        self._firsts.setdefault(heading, sample)

    def skip(self, heading: str, entry: str) -> None:
        self.count(heading, entry)
        self.skipped_count += 1
        if len(self._listed) < MAX_LISTED:
            self._listed.append(entry)
        else:
            self.note(f"Only the first {MAX_LISTED:,} of those left out are listed.")

    @property
    def notes(self) -> tuple[str, ...]:
        counted = (
            f"{heading}: {count:,}. The {'first' if count > 1 else 'one'}: {self._firsts[heading]}"
            for heading, count in self._counts.items()
        )
        return (*counted, *self.advice, *self._notes)

    @property
    def skipped(self) -> tuple[str, ...]:
        return tuple(self._listed)

    def explain(self, message: str) -> str:
        """Adds the likely reason to a message that says there are too few examples."""
        return " ".join((message, *self.notes[: len(self._counts)], *self.advice))


def quoted(value: str) -> str:
    """A user's value, short and free of control characters."""
    return repr(value if len(value) <= 60 else value[:57] + "...")


def listing(values: Iterable[str], most: int = _SAMPLES) -> str:
    names = list(values)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + more
