"""Child processes are inside the budget, and `memory="auto"` makes way for other programs."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import snugfit
from snugfit.memory import neighbours
from snugfit.system import limits
from snugfit.system.children import descendants, measure_job
from snugfit.units import MIB
from support.budgets import pattern, runtime_with_room, warm_up
from support.processes import run_script


@contextlib.contextmanager
def program_holding(mib):
    """It is a grandchild, as the workers of a fork server are."""
    source = f"held = b'x' * {mib * MIB}; print(flush=True); input()"
    command = ["sh", "-c", '"$0" -S -c "$1"; :', sys.executable, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        yield
        shell.communicate(b"\n")


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def children_mib():
    return measure_job(descendants()).children_bytes / MIB


def test_a_page_that_is_shared_counts_once():
    """In a new interpreter, which shares no page with pytest."""
    result = run_script("""
        import os
        from snugfit.system.children import descendants, measure_job

        def show():
            print(measure_job(descendants()).children_bytes >> 20)

        (go, say_go), array = os.pipe(), bytearray(b"x" * 2**26)
        for _ in range(3):
            if os.fork() == 0:
                os._exit(len(os.read(go, 1)))
        show()
        array[::4096] = bytes(len(array) // 4096)  # the children keep the old pages
        show()
        os.write(say_go, b"!!!")
        [os.wait() for _ in range(3)]
        print(len(descendants()))
    """)
    shared_mib, copied_mib, left = map(int, result.stdout.split())
    assert shared_mib < 16
    assert copied_mib - shared_mib == pytest.approx(64, abs=4)
    assert left == 0


def test_a_mapped_data_set_and_shared_memory_add_nothing(drive_path):
    (path := drive_path / "data").write_bytes(b"x" * 64 * MIB)
    result = run_script(f"""
        import mmap, os
        from snugfit.system.children import descendants, measure_job

        data = mmap.mmap(os.open("{path}", os.O_RDWR), 0)
        (shared := mmap.mmap(-1, 2**26)).write(b"x" * 2**26)
        (go, say_go), (ready, say_ready) = os.pipe(), os.pipe()
        if os.fork() == 0:
            os.write(say_ready, data[::4096][:1] + shared[::4096][:1])
            os._exit(len(os.read(go, 1)))
        os.read(ready, 2)
        print(*(measure_job(descendants(), most).children_bytes >> 20 for most in (0, 2**24)))
        os.write(say_go, b"!")
    """)
    warm_mib, cold_mib = map(int, result.stdout.split())
    assert warm_mib < 16
    assert cold_mib - warm_mib == pytest.approx(16, abs=2)


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.ones(3 * MIB // 8)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_batches_that_wait_in_the_queue_are_counted(strategy):
    torch.multiprocessing.set_sharing_strategy(strategy)
    batches = iter(DataLoader(Images(), num_workers=2, prefetch_factor=16, persistent_workers=True))
    assert eventually(lambda: batches._data_queue.qsize() == 32)
    queued_mib = children_mib()
    assert sum(1 for _ in batches) == 32
    assert queued_mib - children_mib() == pytest.approx(32 * 1.5, abs=24)


def test_tensors_make_way_for_a_child():
    with runtime_with_room(400) as runtime:
        budget_bytes = runtime.stats().budget_bytes
        with program_holding(150):
            assert eventually(lambda: runtime.stats().worker_bytes > 150 * MIB)
            tensors = [pattern(seed=seed) for seed in range(45)]
            assert limits.peak_bytes() + 150 * MIB < budget_bytes
        assert torch.equal(tensors[0], pattern())
    stats = runtime.stats()
    assert stats.peak_bytes < stats.job_peak_bytes <= budget_bytes
    assert not stats.overrun_bytes


def test_tensors_that_a_fork_keeps_are_not_doubled():
    """In a new interpreter, which shares no page with pytest."""
    result = run_script("""
        import gc, os
        from snugfit.system.children import descendants, measure_job
        from support.budgets import kernel_peak_bytes, pattern, runtime_with_room

        gc.disable()  # its walks would copy the heap
        with runtime_with_room(300) as runtime:
            frozen, (go, say_go) = [pattern(seed=seed) for seed in range(15)], os.pipe()
            if os.fork() == 0:
                os._exit(len(os.read(go, 1)))
            for _ in range(3):
                with runtime.step():
                    sums = [weight.sum() for weight in frozen]
                    crowd = [pattern() for _ in range(30)]
                    del crowd
            print(measure_job(descendants()).children_bytes >> 20)
            pattern(240)  # which fits only without them
            print(kernel_peak_bytes() <= runtime.stats().budget_bytes)
            os.write(say_go, b"!")
    """)
    children_mib, is_within_budget = result.stdout.split()
    assert (int(children_mib) < 60, is_within_budget) == (True, "True"), result


def test_a_child_that_cannot_fit_is_reported_and_changes_no_bit(monkeypatch):
    def run():
        with runtime, program_holding(300):
            eventually(lambda: runtime.stats().worker_bytes > 300 * MIB)
            with runtime.step():
                return pattern(32).sum()

    monkeypatch.setattr("snugfit.runtime.has_idle_cuda", bool)
    runtime, expected = runtime_with_room(120), pattern(32).sum()
    with pytest.warns(snugfit.SnugfitWarning, match="With its child processes.*fewer workers"):
        total = run()
    stats = runtime.stats()
    assert (total, stats.exact, stats.tiled_ops) == (expected, True, 0)
    assert stats.overrun_bytes == stats.job_peak_bytes - stats.budget_bytes > 150 * MIB
    assert "use fewer loader workers" in stats.advice


def test_a_budget_that_an_error_names_has_room_for_the_children():
    def needed_bytes():
        with pytest.raises(snugfit.BudgetError) as refusal:
            torch.empty(100 * MIB)
        return refusal.value.minimum_bytes

    with runtime_with_room(300) as runtime:
        alone_bytes = needed_bytes()
        with program_holding(100):
            eventually(lambda: runtime.stats().worker_bytes > 100 * MIB)
            assert 100 * MIB < needed_bytes() - alone_bytes < 140 * MIB


def test_auto_shrinks_for_a_neighbour_and_grows_back(monkeypatch):
    """On a simulated machine with 400 MiB free, of which the neighbour takes half."""

    def anonymous_bytes():
        return limits.read_fields(Path("/proc/self/status"))["RssAnon"] * 1024

    def read_limits(root=None):
        free_bytes = machine_bytes - anonymous_bytes() - neighbour_bytes
        return limits.MemoryLimits(2**40, None, max(free_bytes, 0))

    def step(during=lambda: None):
        with runtime.step():
            loss = weight
            for _ in range(24):
                loss = loss.sin()
            loss = loss.sum()
            during()
            return torch.autograd.grad(loss, weight)[0].sum()

    def arrive():
        nonlocal neighbour_bytes
        neighbour_bytes = 200 * MIB
        assert eventually(lambda: runtime.stats().budget_bytes < whole_bytes - 150 * MIB)
        assert eventually(lambda: limits.resident_bytes() < runtime.stats().budget_bytes)

    warm_up()
    machine_bytes, neighbour_bytes = anonymous_bytes() + 400 * MIB, 0
    monkeypatch.setattr(limits, "read_limits", read_limits)
    monkeypatch.setattr(limits, "_MAX_STALL_SHARE", 2)  # the real machine's pressure
    monkeypatch.setattr(neighbours, "_PROGRAMS_HOLD_SECONDS", 0.1)
    with snugfit.Runtime() as runtime:
        whole_bytes, weight = runtime.stats().budget_bytes, pattern().requires_grad_()
        expected = step()
        assert limits.peak_bytes() > whole_bytes - 150 * MIB
        assert step(arrive) == step() == step() == expected
        before = runtime.stats()
        assert step() == expected
        squeezed = runtime.stats()
        assert squeezed.recomputed_ops > before.recomputed_ops
        assert squeezed.swap_written_bytes == before.swap_written_bytes
        assert "given up to other programs" in str(squeezed)

        neighbour_bytes = 0
        assert eventually(lambda: runtime.stats().budget_bytes == whole_bytes)
        step(), step()
        before = runtime.stats()
        assert step() == expected
        assert runtime.stats().recomputed_ops == before.recomputed_ops
