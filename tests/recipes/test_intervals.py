"""The intervals against SciPy's, and how often they hold the truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from snugfit.recipes.intervals import accuracy_interval, loss_interval


@given(st.integers(1, 5000), st.floats(0, 1), st.integers(1, 4))
def test_an_accuracy_has_wilsons_interval_however_often_it_is_copied(count, share, copies):
    right = round(count * share)
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    found = accuracy_interval(right / count, np.full(count, float(copies)))
    assert found == pytest.approx(tuple(expected), abs=1e-9)


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 30, 1000])
def test_a_loss_has_students_interval_on_a_logarithmic_scale(count):
    losses = np.random.default_rng(count).exponential(size=count)
    low, high = loss_interval(losses, np.ones(count))
    half = stats.t.ppf(0.975, count - 1) * stats.sem(losses) / losses.mean()
    assert np.log([losses.mean() / low, high / losses.mean()]) == pytest.approx(half, rel=3e-3)


def test_the_tokens_of_one_example_are_one_draw():
    rng, held = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens = rng.integers(1, 200, 60).astype(float)
        low, high = loss_interval(tokens * rng.gamma(2, 1.5, 60), tokens)
        held += low <= 3 <= high
    assert 925 < held < 975


def test_one_example_and_no_loss():
    assert loss_interval(np.ones(1), np.ones(1)) is None
    assert loss_interval(np.zeros(3), np.ones(3)) == (0, 0)
