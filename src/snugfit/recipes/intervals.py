"""95% confidence intervals. Copies of an example count as one draw, and so do its tokens."""

import math
import statistics

import numpy as np
from numpy.typing import NDArray

from snugfit.recipes.scores import Interval

_Z = statistics.NormalDist().inv_cdf(0.975)
_FIRST_T = (12.706, 4.303, 3.182)  # by degrees of freedom, where the series is too coarse


def accuracy_interval(accuracy: float, sizes: NDArray[np.float64]) -> Interval:
    """Wilson's, for Kish's effective number of examples. `sizes` has each one's copies."""
    spread = _Z**2 * float((sizes**2).sum() / sizes.sum() ** 2)
    middle = (accuracy + spread / 2) / (1 + spread)
    half = math.sqrt(spread * accuracy * (1 - accuracy) + spread**2 / 4) / (1 + spread)
    return min(max(middle - half, 0.0), accuracy), max(min(middle + half, 1.0), accuracy)


def loss_interval(losses: NDArray[np.float64], targets: NDArray[np.float64]) -> Interval | None:
    """Student's, for the ratio of the two sums, which have a term for each distinct example.

    It is taken on a logarithmic scale, since losses are positive and have a long upper tail.
    """
    if (count := int(np.count_nonzero(targets))) < 2:
        return None
    total = float(losses.sum())
    mean = total / float(targets.sum())
    error = math.sqrt(float(((losses - mean * targets) ** 2).sum()) * count / (count - 1))
    factor = math.exp(_student(count - 1) * error / total) if total else 1
    return mean / factor, mean * factor


def _student(freedom: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher series. SciPy would come out of the budget."""
    if freedom <= len(_FIRST_T):
        return _FIRST_T[freedom - 1]
    terms = (
        (_Z**3 + _Z) / 4,
        (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96,
        (3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384,
    )
    return _Z + sum(term / float(freedom**power) for power, term in enumerate(terms, start=1))
