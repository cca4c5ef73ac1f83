"""One scale for all of a data set's images that have more than 8 bits."""

import numpy as np

from snugfit.data.findings import Findings
from snugfit.data.index import PictureIndex, Positions
from snugfit.data.tasks import PixelRange

# With less of the range than this, an image keeps about five bits.
_FAINT_SHARE = 1 / 8


def find_pixel_range(
    index: PictureIndex, train: Positions, findings: Findings
) -> PixelRange | None:
    """From the darkest training pixel to the brightest, so that no test image has a say."""
    deep = np.asarray(index.deep).reshape(-1, 3)
    positions, lows, highs = deep[np.isin(deep[:, 0], train)].T
    if not len(positions) or lows.min() == highs.max():
        return None
    low, high = float(lows.min()), float(highs.max())
    if 0 < np.median(highs - lows) < _FAINT_SHARE * (high - low):
        outliers = np.maximum(np.median(lows) - lows, highs - np.median(highs))
        findings.note(
            f"Pixels range from {low:g} to {high:g}, as in "
            f"{index.place(int(positions[outliers.argmax()]))}, so most images are faint. They lie "
            f"between {np.median(lows):g} and {np.median(highs):g}. --pixel-range sets the scale."
        )
    return low, high
