"""Cold memory. A fork shares its heap with pytest, so each test starts a new interpreter."""

import gc
import json
import os
import subprocess
import sys
import textwrap
import types
import weakref

import pytest
import torch

from snugfit.memory.cold.freezing import freeze_libraries
from snugfit.memory.cpu.core import load_core
from snugfit.units import MIB
from support.processes import run_script

START = """
import ctypes, gc, json, os, signal, sys, threading, time
import torch, snugfit
from snugfit.system.limits import peak_bytes, resident_bytes
MIB = 2**20

def runtime_with_room(mib, **options):
    return snugfit.Runtime(resident_bytes() + mib * MIB, **options)

def fill(mib):
    return [torch.full((MIB,), float(index)) for index in range(mib // 4)]

def say(**facts):
    print(json.dumps(facts), flush=True)
"""


def facts_of(source, **environment):
    result = run_script(START + textwrap.dedent(source), **environment)
    assert result.returncode == 0, result.stderr
    return types.SimpleNamespace(**json.loads(result.stdout.splitlines()[0]))


def test_tensors_get_the_interpreters_memory_and_keep_it():
    facts = facts_of("""
        from snugfit.system.wear import ledger
        from pathlib import Path

        def read_bytes():
            return int(Path("/proc/self/io").read_text().split("read_bytes:")[1].split()[0])

        def train(step, steps):
            for _ in range(steps):
                with step():
                    model(torch.randn(8192, 256)).square().mean().backward()
                    with torch.no_grad():
                        for weight in model.parameters():
                            weight -= weight.grad
                    model.zero_grad()
            return [weight.sum().item() for weight in model.parameters()]

        def make_model():
            torch.manual_seed(0)
            layers = [(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(8)]
            return torch.nn.Sequential(*sum(layers, ()))

        with runtime_with_room(60) as runtime:
            model = make_model()
            train(runtime.step, 4)
            gc.collect()
            before = resident_bytes(), read_bytes(), runtime.stats().recomputed_ops
            sums = train(runtime.step, 8)
            gc.collect()
            after = resident_bytes(), read_bytes(), runtime.stats().recomputed_ops
        model = make_model()
        say(
            stats=vars(runtime.stats()),
            growth=[now - then for now, then in zip(after, before)],
            charged_bytes=sum(ledger.totals().values()),
            is_exact=sums == train(torch.enable_grad, 12),
        )
    """)
    stats = types.SimpleNamespace(**facts.stats)
    assert facts.is_exact
    assert stats.peak_bytes <= stats.budget_bytes < stats.plain_peak_bytes
    assert stats.swap_written_bytes == 0
    assert facts.charged_bytes == stats.parked_bytes > 80 * MIB
    grown_bytes, read_bytes, recomputed = facts.growth
    assert (grown_bytes < 8 * MIB, read_bytes < MIB, recomputed) == (True, True, 0)


def test_an_operator_that_fits_only_without_the_heap_is_not_tiled():
    facts = facts_of("""
        with runtime_with_room(30) as runtime:
            torch.rand(20 * MIB)
        say(**vars(runtime.stats()))
    """)
    assert (facts.tiled_ops, facts.swap_written_bytes, facts.overrun_bytes) == (0, 0, 0)


@pytest.mark.parametrize(
    ("before", "room_mib"),
    [
        ("", 400),
        ("ctypes.CDLL(None).mlock(ctypes.c_void_p(id(MIB)), ctypes.c_size_t(1))", 30),
        ("os.system(f'{sys.executable} -m snugfit drive --allow 0 > /dev/null')", 30),
    ],
    ids=["ample memory", "locked memory", "no credit"],
)
def test_the_heap_stays(before, room_mib):
    facts = facts_of(f"""
        {before}
        with runtime_with_room({room_mib}) as runtime:
            tensors = fill(48)
        say(**vars(runtime.stats()))
    """)
    assert (facts.parked_bytes, facts.overrun_bytes) == (0, 0)


def test_a_librarys_static_data_leaves_and_keeps_its_values(tmp_path):
    """cuBLAS fills 80 MiB of it when torch is imported."""
    (source := tmp_path / "table.c").write_text("char table[64 << 20];")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", tmp_path / "table.so"], check=True)
    facts = facts_of(f"""
        table = (ctypes.c_char * (64 * MIB)).in_dll(ctypes.CDLL("{tmp_path}/table.so"), "table")
        ctypes.memset(table, 7, 64 * MIB)
        with runtime_with_room(30) as runtime:
            tensors = fill(80)
            del tensors
            before = resident_bytes()
            total = sum(memoryview(table).cast("B")[::4096])
            say(total=total, returned_bytes=resident_bytes() - before)
    """)
    assert facts.total == 7 * 64 * 256
    assert facts.returned_bytes > 56 * MIB


def test_what_only_the_set_up_or_an_evaluation_reads_leaves_again():
    facts = facts_of("""
        def count():
            return sum(block.count(b"x") for block in blocks)

        def step():
            with runtime.step():
                fill(320)
            return runtime._manager.counters().fixed_bytes >> 20

        blocks = [bytearray(b"x" * 100_000) for _ in range(700)]
        with runtime_with_room(30, write_limit="unlimited") as runtime:
            fill(80)
            blocks[0][-1] = 0
            parked_bytes, counts, before = runtime.stats().parked_bytes, [count()], resident_bytes()
            with runtime.step():
                dropped_bytes = before - resident_bytes()
            steady_mib = step()
            counts.append(count())
            growth_mib = step() - steady_mib
        say(
            counts=[*counts, count()],
            dropped_bytes=dropped_bytes,
            growth_mib=growth_mib,
            written_bytes=runtime.stats().parked_bytes - parked_bytes,
        )
    """)
    assert (facts.counts, facts.written_bytes) == ([70_000_000 - 1] * 3, 0)
    assert facts.dropped_bytes > 50 * MIB
    assert facts.growth_mib < 30


def test_plans_leave_room_for_the_pages_that_each_step_reads_again():
    facts = facts_of("""
        from snugfit.memory.step_loop import StepLoop

        def learn(loop, machine, learn=StepLoop.learn, **options):
            rooms.append(machine.room_bytes >> 20)
            return learn(loop, machine, **options)

        def read(blocks):
            return sum(block.count(b"x") for block in blocks)

        StepLoop.learn, rooms = learn, []
        each_step, evaluation = ([bytearray(b"x" * 100_000) for _ in range(600)] for _ in "ab")
        with runtime_with_room(30, write_limit="unlimited") as runtime:
            fill(80)
            for step in range(7):
                with runtime.step():
                    read(each_step)
                    read(evaluation if step == 4 else [])
                    fill(400)
        say(rooms=rooms[1:])
    """)
    assert max(facts.rooms) - facts.rooms[-1] < 15, facts.rooms


def test_other_threads_signals_and_system_calls_lose_nothing():
    """Each round parks a heap that threads are writing, also by system calls and with no GIL."""
    facts = facts_of("""
        import faulthandler, numpy, random
        from snugfit.memory.cpu.core import load_core

        faulthandler.enable()  # its signal stack is on the heap
        heap = [bytearray(random.Random(seed).randbytes(60_000)) for seed in range(400)]
        reader, writer = os.pipe()
        is_done, errors, ticks, turns = False, [], [], [0] * 200

        def checking(work):
            def run():
                signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                try:
                    work()
                except BaseException as error:
                    errors.append(repr(error))
            thread = threading.Thread(target=run)
            thread.start()
            return thread

        def add():
            views = [numpy.frombuffer(buffer, "u1") for buffer in heap[:200]]
            while not is_done:
                for index, view in enumerate(views):
                    view += 1
                    turns[index] += 1

        def read():
            while not is_done:
                for buffer in heap[200:399]:
                    buffer[:] = b"x" * len(buffer)
                    assert not any(buffer[: os.readv(zeros, [buffer]) : 4096])

        def come_and_go():
            while not is_done:
                checking(int).join()

        zeros = os.open("/dev/zero", os.O_RDONLY)
        waiter = checking(lambda: os.readv(reader, [heap[399]]))
        threads = [checking(work) for work in (add, read, come_and_go)]
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        with runtime_with_room(500) as runtime:
            folder, written = runtime._manager.budget.swap_directory, []
            for _ in range(4):
                turn = turns[-1] + 2
                while turns[-1] < turn:
                    time.sleep(0.01)
                written.append(load_core().park_heap(folder, 2**30).written_bytes)
                for _ in range(10):
                    time.sleep(0.005)
                    load_core().drop_parked_pages()
            os.setuid(os.getuid())  # glibc's own use of the signal
        signal.setitimer(signal.ITIMER_REAL, 0)
        is_done = True
        os.write(writer, b"late")
        [thread.join() for thread in (waiter, *threads)]

        def expected(seed):
            table = bytes((value + turns[seed]) % 256 for value in range(256))
            return random.Random(seed).randbytes(60_000).translate(table)

        say(
            errors=errors,
            written=written,
            ticks=len(ticks),
            wrong=[seed for seed in range(200) if heap[seed] != expected(seed)],
            late=heap[399][:4].decode(),
        )
    """)
    assert (facts.errors, facts.wrong, facts.late) == ([], [], "late")
    assert min(facts.written) > 8 * MIB
    assert facts.ticks > 100


def test_the_heap_leaves_before_a_fork_and_still_works_as_a_heap():
    facts = facts_of("""
        import numpy as np

        libc = ctypes.CDLL(None)
        libc.calloc.restype = ctypes.c_void_p
        blocks = [bytearray(b"x" * 50_000) for _ in range(800)]
        array = np.full(25_000, 7, np.float32)
        with runtime_with_room(100) as runtime:
            go, say_go = os.pipe()
            if (child := os.fork()) == 0:
                os.read(go, 1)
                is_whole = all(block == b"x" * 50_000 for block in blocks)
                blocks[1][0] = 0
                os._exit(not is_whole)
            parked_bytes = runtime.stats().parked_bytes
            blocks[0][:] = b"y" * 50_000
            del blocks[2:]
            libc.malloc_trim(0)
            fresh = [ctypes.string_at(libc.calloc(1, 50_000), 50_000) for _ in range(900)]
            is_zero = not any(map(any, fresh[::7]))
            del fresh
            tensor = torch.from_numpy(array).add_(1)
            crowd = fill(400)
            tensor.sum()
            assert os.readv(os.open("/dev/zero", os.O_RDONLY), [array[5000:]]) == 80_000
            os.write(say_go, b"!")
            status = os.wait()[1]
        say(
            parked_bytes=parked_bytes,
            results=[status, is_zero, blocks[1][0], tensor.sum().item(), float(array.sum())],
        )
    """)
    assert facts.parked_bytes > 100 * MIB
    assert facts.results == [0, True, ord("x"), 40_000, 40_000]


def test_a_file_that_only_a_library_holds_is_still_flushed_at_exit(tmp_path):
    facts = facts_of(f"""
        with runtime_with_room(30) as runtime:
            tensors = fill(48)
        json.JSONEncoder.log = open("{tmp_path}/log", "w")  # a class is a cycle
        json.JSONEncoder.log.write("the last line")
        say(**vars(runtime.stats()))
    """)
    assert facts.parked_bytes
    assert (tmp_path / "log").read_text() == "the last line"


def test_imports_and_the_exit_keep_to_a_budget_below_their_size(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch, transformers.modeling_utils, peft\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    source = """
        import resource, subprocess, sys
        subprocess.run([sys.executable, *{}], check=True)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    plain_mib = int(run_script(source.format([os.fspath(script)])).stdout.split()[0]) // 1024
    budget_mib = plain_mib - 80
    result = run_script(
        source.format(["-m", "snugfit", "run", f"--memory={budget_mib}MiB", os.fspath(script)])
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split()[1]) // 1024 <= budget_mib


class Holder:
    def __init__(self, held):
        self.held, self.itself = held, self


def test_nothing_that_leads_to_a_tensor_or_a_finalizer_is_frozen():
    library = sys.modules["a_library"] = types.ModuleType("a_library")
    library.table = Holder([{"name": Holder(())}])
    library.trainer = Holder({"parts": [Holder(torch.ones(1))]})
    library.hooks = [Holder(library.trainer)]
    library.Registry = type("Registry", (), {"model": Holder(torch.nn.Identity())})
    library.recorder = Holder(type("Recorder", (), {"__del__": lambda _: None})())
    local = Holder(weakref.proxy(Holder))
    local.dead = weakref.proxy(set())
    references = [
        weakref.ref(item)
        for item in (
            library.trainer,
            *library.hooks,
            library.recorder,
            library.Registry.model,
            local,
        )
    ]
    freeze_libraries(load_core())
    assert not any(item is library.table.held for item in gc.get_objects())
    del library.trainer, library.hooks, library.recorder, library.Registry.model, local
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
