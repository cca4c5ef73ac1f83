"""Limits are read from trees laid out as the kernel's cgroup documentation describes."""

import subprocess
import sys

import pytest

from snugfit.system.limits import children_bytes, read_limits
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


def test_a_worker_of_a_child_is_counted():
    """As the workers of a fork server are."""
    program = "held = b'x' * 2**26; print(flush=True); input()"
    before_bytes, pipes = children_bytes(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["sh", "-c", '"$0" -c "$1"; :', sys.executable, program], **pipes) as sh:
        sh.stdout.readline()
        during_bytes = children_bytes()
        sh.communicate(b"\n")
    assert during_bytes - before_bytes > 2**25
