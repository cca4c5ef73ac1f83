"""Which earlier save a new one is coded against.

Save i of a cycle has save `i & (i - 1)` as its parent, and save 0 has none. Deltas are then almost
as small as in a plain chain, yet a restore reads at most four, and few old files have to stay.
"""

from snugfit.snapshots.records import Manifest

CYCLE = 16


def after(previous: Manifest | None) -> tuple[int, tuple[int, ...]]:
    """The position of the next save, and its ancestors. The last of them is its parent."""
    if previous is None:
        return 0, ()
    position = (previous.position + 1) % CYCLE
    return position, (*previous.ancestors, previous.serial)[: position.bit_count()]
