"""Limits are read from trees laid out as the kernel's cgroup documentation describes."""

import pytest

from snugfit.system.limits import AutomaticBudget, read_limits
from snugfit.units import GIB, MIB

MEMINFO = "MemTotal: 8388608 kB\nMemFree: 102400 kB\nMemAvailable: 4194304 kB\n"
V1_MOUNT = "31 1 0:27 /docker/abc /sys/fs/cgroup/my\\040memory ro - cgroup cgroup rw,memory\n"
V2_MOUNT = "30 1 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"


@pytest.fixture
def limits_of(tmp_path):
    def read(files):
        for name, text in {"proc/meminfo": MEMINFO, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        return read_limits(tmp_path)

    return read


def test_available_memory_is_not_free_memory(limits_of):
    limits = limits_of({})
    assert (limits.total_bytes, limits.container_bytes, limits.available_bytes) == (
        8 * GIB,
        None,
        4 * GIB,
    )


def test_the_limit_of_an_ancestor_in_version_2(limits_of):
    limits = limits_of(
        {
            "proc/self/cgroup": "0::/box/job\n",
            "proc/self/mountinfo": V2_MOUNT,
            "sys/fs/cgroup/box/job/memory.max": "max\n",
            "sys/fs/cgroup/box/memory.max": GIB,
            "sys/fs/cgroup/box/memory.current": 600 * MIB,
            "sys/fs/cgroup/box/memory.stat": f"active_file {MIB}\ninactive_file {299 * MIB}\n",
        }
    )
    assert (limits.total_bytes, limits.available_bytes) == (GIB, GIB - 300 * MIB)


@pytest.mark.parametrize(("limit_bytes", "expected"), [(2 * GIB, 2 * GIB), (2**63 - 4096, None)])
def test_a_container_that_sees_only_its_own_group_in_version_1(limits_of, limit_bytes, expected):
    limits = limits_of(
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
            "proc/self/mountinfo": V1_MOUNT,
            "sys/fs/cgroup/my memory/memory.limit_in_bytes": limit_bytes,
            "sys/fs/cgroup/my memory/memory.usage_in_bytes": GIB,
            "sys/fs/cgroup/my memory/memory.stat": "total_inactive_file 0\n",
        }
    )
    assert limits.container_bytes == expected
    assert limits.available_bytes == (GIB if expected else 4 * GIB)


def test_the_automatic_budget_yields_to_other_programs_and_to_pressure(tmp_path, monkeypatch):
    def machine(available_gib, stalled_seconds=0):
        (tmp_path / "proc/pressure").mkdir(parents=True, exist_ok=True)
        meminfo = MEMINFO.replace("4194304", str(int(available_gib * 2**20)))
        (tmp_path / "proc/meminfo").write_text(meminfo)
        line = f"avg10=0.00 avg60=0.00 avg300=0.00 total={stalled_seconds * 10**6}\n"
        (tmp_path / "proc/pressure/memory").write_text(f"some {line}full {line}")

    def yielded_gib(children_gib=0):
        return pytest.approx(budget.yielded_bytes(children_gib * GIB) / GIB, abs=0.01)

    machine(4)
    budget = AutomaticBudget(tmp_path)
    assert yielded_gib() == 0
    machine(2)
    assert yielded_gib() == 1.6
    assert yielded_gib(children_gib=2) == 0  # the job itself has taken that
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    machine(4)
    assert yielded_gib(children_gib=2) == 0  # and so has each of its two ranks
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    machine(4, stalled_seconds=100)
    assert yielded_gib() == 0  # half of the machine is free, so the stalls are not its doing
    machine(1, stalled_seconds=200)
    assert yielded_gib(children_gib=3) == 0  # these came as the job itself grew
    machine(1, stalled_seconds=300)
    assert yielded_gib(children_gib=3) == 0.8
    assert yielded_gib(children_gib=3) == 0
    machine(3.95, stalled_seconds=300)
    assert yielded_gib() == 0
