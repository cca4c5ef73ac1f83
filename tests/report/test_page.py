"""The page, from made-up runs."""

import dataclasses
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.report import flash
from snugfit.report.curves import curves_section
from snugfit.report.metrics import Metrics
from snugfit.report.page import render_page
from snugfit.report.records import Training
from snugfit.report.run import Run
from snugfit.report.series import Series
from snugfit.stats import Stats
from snugfit.system.endurance import Endurance
from snugfit.units import GIB, MIB, SECONDS_PER_DAY

CARD = Endurance("SD card", 32 * GIB)  # bears 3200 GiB
STATS = Stats(
    steps=10,
    budget_bytes=700 * MIB,
    peak_bytes=650 * MIB,
    overrun_bytes=0,
    worker_bytes=0,
    swap_written_bytes=0,
    swap_read_bytes=0,
    stall_seconds=0,
    plans=0,
)


def run_with(flops=(0, 0), **stats):
    return Run(
        stats=dataclasses.replace(STATS, **stats),
        seconds=SECONDS_PER_DAY,
        drive=CARD,
        steady_bytes_per_day=stats.get("swap_written_bytes", 0)
        - stats.get("learning_written_bytes", 0),
        shareable_flops=flops[0],
        device_flops=flops[1],
    )


@pytest.fixture
def page(tmp_path, parse, monkeypatch):
    monkeypatch.setattr(flash, "endurance_of", lambda directory: CARD)

    def render(rows=(), run=None, **training):
        path = tmp_path / "metrics.csv"
        with Metrics(path, 0) as metrics:
            for one in rows:
                metrics.append(one)
        training = Training(**{"title": "A run", "facts": {}, "metrics": path} | training)
        return parse("".join(render_page(run or run_with(), training)))

    return render


@pytest.mark.parametrize("count", [2, 77, 1000])
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<script>f()</script>", "<script>f()</script>"),
        ('"><img src=x onerror=f()>', '"><img src=x onerror=f()>'),
        ("a\u202eb\x00\x1b\n\udce9", r"a\u202eb\x00\x1b\n\udce9"),
        ("<b_c>", "c>"),
        ("&amp; café 猫", "&amp; café 猫"),
    ],
)
def test_text_stays_text(page, count, name, shown):
    result = page(
        run=run_with(device=name, gpu=name, write_limit=name),
        title=name,
        facts={name: name},
        notes=[name],
        classes=[name] * count,
        confusion={(0, 0): 3, (0, 1): 2},
        other_written_bytes={name: 1},
    )
    assert result.text.count(shown) >= 12
    result.source.encode()


def test_no_rows_one_row_and_no_file(page, row, tmp_path):
    assert "has no rows yet" in page().text
    assert page([row(1)]).paths("line dots blue")
    assert "cannot be read: No such file" in page(metrics=tmp_path / "absent.csv").text


def test_a_loss_that_is_not_finite_is_pointed_out(page, row):
    text = page([row(1), row(2, loss=math.inf), row(3, loss=math.nan)]).text
    assert "NaN or infinite in 2 rows, first at step 2" in text
    assert "first at step 1" in page([row(1, loss=math.nan)]).text


def test_any_numbers_can_be_drawn(tmp_path, row, parse):
    @settings(max_examples=40)
    @given(st.lists(st.floats(), max_size=4))
    def check(values):
        with Metrics(tmp_path / "metrics.csv", 0) as metrics:
            for step, value in enumerate(values):
                metrics.append(row(step, loss=value, learning_rate=value, eval_accuracy=value))
        assert len(parse(curves_section(tmp_path / "metrics.csv")).source) < 20_000

    check()


def test_thinning_is_even_and_keeps_a_spike():
    series = Series()
    for step in range(50_001):
        series.add(step, 9.0 if step == 31_337 else 1.0)
    assert 200 <= len(series.buckets) <= 400
    assert {bucket.count for bucket in series.buckets[:-1]} == {series.width}
    assert sum(bucket.count for bucket in series.buckets) == 50_001
    assert (series.low, series.high) == (1, 9)


def test_a_long_run_makes_a_small_page(page, row):
    result = page(row(step, loss=1 + step % 7) for step in range(5000))
    assert len(result.source) < 70_000
    assert "mean of up to 16 rows" in result.text


def test_recall_precision_and_the_worst_pair(page):
    counts = {(0, 0): 6, (0, 1): 2, (1, 1): 1, (1, 0): 3, (2, 0): 1}
    text = page(classes=["cat", "dog"], confusion=counts).text
    assert "7 of 13 test examples are right: 53.8%" in text
    assert "Examples\ndog\ncat\n3 of 4\n" in text
    assert "class 2\n1\n0%\nn/a\ndog\n4\n25%\n33.3%\ncat\n8\n75%\n60%\n" in text


def test_a_thousand_classes_make_a_small_page(page):
    rng = random.Random(0)
    counts = {(rng.randrange(1000), rng.randrange(1000)): 1 for _ in range(20_000)} | {(7, 9): 50}
    result = page(classes=[f"n{index}" for index in range(1000)], confusion=counts)
    assert "Examples\nn7\nn9\n50 of" in result.text
    assert len(result.source) < 500_000


def test_a_full_matrix_makes_a_small_page(page):
    counts = {(true, predicted): 1 for true in range(100) for predicted in range(100)}
    assert len(page(confusion=counts).source) < 300_000


def test_drive_life_leaves_out_what_is_written_once(page):
    run = run_with(swap_written_bytes=54 * GIB, learning_written_bytes=32 * GIB)
    text = page(run=run, other_written_bytes={"snapshots": 10 * GIB}).text
    assert "32.0 GiB a day" in text
    assert "100 days at that pace" in text
    assert "1 part in 50 " in text
    assert "SD card, assumed to bear 3.44 TB" in text
    assert "Projected life" not in page().text


def test_no_life_is_projected_from_a_few_seconds(page):
    run = run_with(swap_written_bytes=GIB)
    run = dataclasses.replace(run, seconds=20, steady_bytes_per_day=None)
    text = page(run=run, other_written_bytes={"model": GIB}).text
    assert "too short a run to tell" in text
    assert "Projected life" not in text


def test_each_drive_bears_its_own_writes(page, monkeypatch):
    monkeypatch.setattr(flash, "endurance_of", lambda directory: Endurance("SSD", 10 * GIB))
    run = run_with(swap_written_bytes=32 * GIB)
    text = page(run=run, other_written_bytes={"snapshots": 10 * GIB}).text
    assert "100 days" in text
    assert "300 days" in text


def test_shares_are_shown_only_where_they_were_counted(page):
    assert "No OpenCL device" in page().text
    assert "No operator was heavy enough" in page(run=run_with(device="Mali")).text
    text = page(run=run_with((8 * 10**9, 2 * 10**9), device="Mali", exact=False)).text
    assert "CPU, 75%\nOpenCL device, 25%" in text
    assert "not bit-identical" in text


def test_an_overrun_is_pointed_out(page):
    assert "5 MiB over the budget" in page(run=run_with(overrun_bytes=5 * MIB)).text
