"""The page and the trace of real steps."""

import functools
import json
import os
from collections import defaultdict

import pytest
import torch

import snugfit
from snugfit.plan.timeline import play_through
from snugfit.report.files import write_text
from snugfit.units import MIB
from support.budgets import kernel_peak_bytes, pattern, runtime_with_room
from support.chains import ROOM_MIB, chain, train_chain
from support.processes import in_child


def forked(test):
    return functools.wraps(test)(lambda **fixtures: in_child(test, **fixtures))


def read_trace(path):
    """Checks the format. Returns the slices by their track's name, and the counters by theirs."""
    names, slices, counters = {}, defaultdict(list), defaultdict(list)
    for event in json.loads(path.read_text(), parse_constant=pytest.fail)["traceEvents"]:
        assert isinstance(event["pid"], int)
        if event["ph"] == "X":
            track = slices[names[event["pid"], event["tid"]].partition(" (")[0]]
            assert event["dur"] >= 0
            assert event["ts"] >= (track[-1]["ts"] + track[-1]["dur"] - 1e-6 if track else 0)
            track.append(event)
        elif event["ph"] == "C":
            assert min(event["ts"], event["args"]["MiB"]) >= 0
            counters[event["name"]].append(event["args"]["MiB"])
        else:
            assert event["ph"] == "M"
            names[event["pid"], event.get("tid")] = event["args"]["name"]
    return slices, counters


def assert_every_byte_is_somewhere(step):
    """Against the trace as it was recorded, which knows nothing of the plan."""
    trace = step.recording.to_trace()[0]
    for moment in play_through(step).moments:
        live_bytes = sum(
            storage.size_bytes
            for storage in trace.storages
            if (storage.first_index or 0) <= moment.operator_index
            and (storage.last_index is None or moment.operator_index <= storage.last_index)
        )
        placed_bytes = sum(moment.holdings) - moment.holdings.workspace_bytes
        assert moment.is_recomputed or live_bytes <= placed_bytes <= live_bytes + 9 * MIB


@forked
def test_a_swapping_step_is_shown_and_not_a_larger_evaluation(tmp_path, parse):
    with runtime_with_room(ROOM_MIB, recompute=False) as runtime:
        frozen, weight = pattern(4), pattern(4).requires_grad_()
        for _ in range(3):
            with runtime.step():
                torch.nn.functional.gelu(chain(weight + frozen)).sum().backward()
                weight.grad = None
        plans = runtime.stats().plans
        with runtime.step(), torch.no_grad():
            assert [chain(weight, links=4) for _ in range(30)]
        assert runtime.stats().plans > plans
        runtime.write_report(tmp_path / "new" / "report.html")
        runtime.write_trace(str(tmp_path / "trace.json"))
    assert kernel_peak_bytes() <= runtime.stats().budget_bytes

    page = parse((tmp_path / "new" / "report.html").read_text())
    assert "largest planned training step" in page.text
    assert all(page.paths(f"area {band}") for band in ("blue", "orange away", "green away"))
    assert not page.paths("area purple away")
    assert "Loss" not in page.text
    slices, counters = read_trace(tmp_path / "trace.json")
    step = runtime._run().step
    assert [one["name"] for one in slices["operators"]] == [e.name for e in step.recording.events]
    assert any("gelu_backward" in one["name"] for one in slices["operators"])
    written_bytes = sum(one["args"]["bytes"] for one in slices["swap out"])
    assert written_bytes == play_through(step).simulation.written_bytes > 0
    assert slices["swap in"]
    assert slices["read again"]
    assert max(counters["in memory"]) <= min(counters["budget"])
    assert_every_byte_is_somewhere(step)


@forked
def test_recomputations_are_shown_after_the_block(tmp_path, parse):
    with runtime_with_room(ROOM_MIB, write_limit="1MB/day") as runtime:
        train_chain(runtime.step, chain)
        before = runtime.stats().recomputed_ops
        train_chain(runtime.step, chain, steps=1)
    runtime.write_report(tmp_path / "report.html")
    runtime.write_trace(tmp_path / "trace.json")
    assert parse((tmp_path / "report.html").read_text()).paths("area purple away")
    slices, counters = read_trace(tmp_path / "trace.json")
    assert len(slices["replays"]) == pytest.approx(runtime.stats().recomputed_ops - before, abs=3)
    assert max(counters["to recompute"]) > 20
    assert_every_byte_is_somewhere(runtime._run().step)


@forked
def test_ample_memory_and_no_steps(tmp_path, parse):
    path, runtime = tmp_path / "report.html", runtime_with_room(900)
    with pytest.raises(snugfit.SnugfitError, match="before the Runtime's block"):
        runtime.write_report(path)
    with runtime:
        runtime.write_report(path)
        assert "No step has ended" in parse(path.read_text()).text
        with pytest.raises(snugfit.SnugfitError, match="No step has been traced"):
            runtime.write_trace(tmp_path / "trace.json")
        train_chain(runtime.step, functools.partial(chain, links=3))
        snugfit.Snapshots(tmp_path / "snapshots").save(1, {"weight": pattern(1)})
    runtime.write_report(path)
    text = parse(path.read_text()).text
    assert "Memory was ample: this training step" in text
    [file] = (tmp_path / "snapshots").glob("*.snapshot")
    assert "snapshots" in text
    assert runtime._run().snapshot_bytes == file.stat().st_size
    runtime.write_trace(tmp_path / "trace.json")
    assert list(read_trace(tmp_path / "trace.json")[0]) == ["operators"]


@forked
def test_a_gpu_has_its_own_section_and_process(stand_in_card, tmp_path, parse):
    with stand_in_card.tight(64) as runtime:
        weight = stand_in_card.pattern(4).requires_grad_()
        for _ in range(2):
            with runtime.step():
                chain(weight).sum().backward()
        runtime.write_report(tmp_path / "report.html")
        runtime.write_trace(tmp_path / "trace.json")
    text = parse((tmp_path / "report.html").read_text()).text.partition("GPU memory")[2]
    assert "largest planned training step" in text
    assert "budget, 64 MiB" in text
    assert "GPU: a planned step" in (tmp_path / "trace.json").read_text()


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    def pieces():
        yield "x" * 100_000
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.html"
    write_text(path, ["earlier"])
    with pytest.raises(snugfit.StorageError, match="No space"):
        write_text(path, pieces())
    assert (os.listdir(tmp_path), path.read_text()) == (["report.html"], "earlier")
    with pytest.raises(snugfit.StorageError, match="is a folder"):
        write_text(tmp_path, [])
