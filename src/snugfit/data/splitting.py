"""Choosing a tenth to hold out. It depends on the examples alone, and not on a seed or order."""

import numpy as np
from numpy.typing import NDArray

from snugfit.data.fingerprints import is_among

_SHARE = 0.1


def choose_test(hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Marks the tenth with the lowest hashes. It takes no labels, so it cannot depend on them.

    Equal hashes fall on the same side. One that alone is over a tenth of the data is not taken.
    """
    distinct, counts = np.unique(hashes, return_counts=True)
    candidates = distinct[counts <= max(len(hashes) * _SHARE, 1)]
    return is_among(hashes, candidates[: max(round(len(distinct) * _SHARE), 1)])


def choose_validation(hashes: NDArray[np.uint64], labels: NDArray[np.uint32]) -> NDArray[np.bool_]:
    """Marks the tenth of each class with the lowest hashes.

    Equal hashes fall on the same side, and every class keeps an example to train on.
    """
    order = np.lexsort((labels, hashes))
    is_first = np.ones(len(order), np.bool_)
    is_first[1:] = np.diff(hashes[order]) != 0
    group = np.empty(len(order), np.uint32)  # of duplicates, numbered by rising hash
    group[order] = np.cumsum(is_first, dtype=np.uint32) - 1
    owners = labels[order[is_first]]  # a group counts towards its lowest class
    del order

    is_held = np.zeros(len(owners), np.bool_)
    by_class, start = np.argsort(owners, kind="stable"), 0
    for count in np.bincount(owners).tolist():
        if count > 1:
            is_held[by_class[start : start + max(round(count * _SHARE), 1)]] = True
        start += count
    del by_class

    trained = np.bincount(labels[~is_held[group]], minlength=int(labels.max()) + 1)
    is_held[group[(trained == 0)[labels]]] = False
    return is_held[group]
