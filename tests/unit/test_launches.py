"""A GPU's work is cut into short launches, on a simulated device."""

from hypothesis import given
from hypothesis import strategies as st

from snugfit.compute.opencl.launches import SUM_BLOCK, Pace, Work
from snugfit.compute.opencl.variants import VARIANTS
from snugfit.compute.products import Layout, matrix_product

BUSY_GROUPS = 16


@given(st.integers(1, 300), st.integers(0, 5000), st.floats(3, 12))
def test_each_term_of_each_group_is_in_one_launch_and_in_order(groups, terms, exponent):
    pace, reached = Pace(BUSY_GROUPS), [0] * groups
    pace.max_flops = 10**exponent
    spans = list(pace.cut(Work(groups, terms, 8192)))
    for span in spans:
        assert span.first_term % SUM_BLOCK == 0
        for group in range(span.first_group, span.first_group + span.groups):
            assert reached[group] == span.first_term
            reached[group] = span.stop_term
    assert reached == [terms] * groups
    assert sum(span.groups for span in spans if not span.first_term) == groups


@given(st.floats(8.7, 12))
def test_no_launch_nears_the_watchdog_and_a_quick_device_gets_few(exponent):
    """Even on a shape that is five times as slow as those before it."""
    pace, wide, deep = Pace(BUSY_GROUPS), Work(3072, 768, 8192), Work(9, 100_000, 8192)
    for work, slowdown in [*[(wide, 1)] * 6, (deep, 5), (wide, 5), (deep, 1)]:
        seconds = [
            max(s.groups, BUSY_GROUPS)
            * (s.stop_term - s.first_term)
            * 8192
            * slowdown
            / 10**exponent
            for s in pace.cut(work)
        ]
        assert max(seconds) < 0.4
        pace.learn(pace.flops_of(work), sum(seconds))
    assert len(list(pace.cut(wide))) <= 2 + pace.flops_of(wide) / 10**exponent / 0.01


@given(st.integers(1, 16))
def test_short_sums_do_not_make_long_launches(depth):
    """On a device where a tile's start and end take as long as 100 terms."""
    variant, pace = VARIANTS["gpu-64x64-16x16"], Pace(BUSY_GROUPS)
    shapes = (4096, depth), (depth, 4096), (4096, 4096)
    work = variant.work(matrix_product(*(Layout(0, shape, (shape[1], 1)) for shape in shapes)))
    most_flops = max(span.groups for span in pace.cut(work)) * (depth + 100) * work.term_flops
    assert most_flops < 3 * pace.max_flops
