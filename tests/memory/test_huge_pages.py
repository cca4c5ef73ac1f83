"""With pages of 16 KiB or 64 KiB, a huge page is larger than all of the budget's margins."""

import mmap
from pathlib import Path

import pytest

from snugfit.system import huge_pages
from snugfit.units import GIB, MIB
from support.budgets import kernel_peak_bytes, runtime_with_room


def are_allowed():
    return Path("/proc/self/status").read_text().split("THP_enabled:")[1].split()[0] == "1"


@pytest.mark.parametrize(("size_mib", "stay_on"), [(2, True), (32, False), (512, False)])
def test_those_larger_than_a_frame_are_off_inside_the_block(monkeypatch, size_mib, stay_on):
    if not are_allowed():
        pytest.skip("this process has no huge pages")
    monkeypatch.setattr(huge_pages, "size_bytes", lambda: size_mib * MIB)
    with runtime_with_room(96):
        assert are_allowed() == stay_on
    assert are_allowed()


def test_they_stay_off_if_they_were():
    with huge_pages.no_larger_than(-1):
        with huge_pages.no_larger_than(-1):
            pass
        assert not are_allowed()


def test_a_few_touched_bytes_keep_the_budget():
    with runtime_with_room(64) as runtime, mmap.mmap(-1, 2 * GIB, mmap.MAP_PRIVATE) as heap:
        for offset in range(0, len(heap), 256 * MIB):
            heap[offset] = 1
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes
