"""`metrics.csv` survives resuming, power cuts and a full drive."""

import csv
import errno
import math
import os

import pytest

from snugfit.errors import StorageError
from snugfit.report.metrics import Metrics, read_rows
from support.processes import run_script


@pytest.fixture
def path(tmp_path, row):
    path = tmp_path / "out" / "metrics.csv"
    with Metrics(path, 0) as metrics:
        for step in range(1, 6):
            metrics.append(row(step))
    return path


def steps(path):
    with path.open(newline="") as file:
        return [int(cells[0]) for cells in list(csv.reader(file))[1:]]


def test_a_row_reads_back_as_plain_csv(path, row):
    with Metrics(path, 0) as metrics:
        metrics.append(row(1, loss=math.nan, eval_accuracy=0.25))
    assert path.read_text().splitlines() == [
        "step,epoch,seconds,loss,learning_rate,examples_per_second,peak_bytes,written_bytes,"
        "eval_loss,eval_accuracy",
        "1,1.5,1.500,nan,0.0003,1.5,8589934593,0,,0.25",
    ]


def test_resuming_drops_later_rows(path, row):
    with Metrics(path, 3) as metrics:
        metrics.append(row(4))
    assert steps(path) == [1, 2, 3, 4]


@pytest.mark.parametrize("zeros", [0, 5000])
def test_a_file_cut_anywhere_keeps_its_whole_rows(path, row, zeros):
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length] + bytes(zeros))
        with Metrics(path, 5) as metrics:
            metrics.append(row(6))
        assert steps(path) == [*range(1, whole[:length].count(b"\n")), 6]


def test_a_file_that_a_spreadsheet_saved_is_resumed(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    Metrics(path, 4).close()
    assert [cells[0] for cells in read_rows(path)] == [1, 2, 3, 4]


def test_a_damaged_row_does_not_cost_those_after_it(path):
    path.write_bytes(path.read_bytes().replace(b"\n2,", b"\n2,x"))
    Metrics(path, 5).close()
    assert [cells[0] for cells in read_rows(path)] == [1, 3, 4, 5]


def test_a_file_with_other_columns_is_put_aside(path):
    path.write_text("step;loss\n1;2\n")
    Metrics(path, 5).close()
    assert steps(path) == []
    assert path.with_name("metrics.csv.old").read_text() == "step;loss\n1;2\n"


def test_rows_wait_in_a_bounded_buffer(path, row):
    with Metrics(path, 0) as metrics:
        metrics.append(row(1))
        assert steps(path) == []
        metrics.flush()
        assert steps(path) == [1]
        for step in range(2, 3000):
            metrics.append(row(step))
        assert len(steps(path)) > 2000


def test_a_full_drive_is_a_storage_error_and_tears_nothing(path, row, monkeypatch):
    write, room = os.write, [10]

    def short_write(fd, data):
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(fd, data[: room.pop()])

    with Metrics(path, 5) as metrics:
        metrics.append(row(6))
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", short_write)
            with pytest.raises(StorageError, match=r"metrics\.csv failed: No space"):
                metrics.flush()
    assert steps(path) == [1, 2, 3, 4, 5, 6]


def test_a_path_that_cannot_be_written_is_a_storage_error(path):
    with pytest.raises(StorageError):
        Metrics(path / "metrics.csv", 0)


def test_it_imports_no_torch():
    script = "import sys, snugfit.report.metrics; assert 'torch' not in sys.modules"
    assert run_script(script).returncode == 0


@pytest.mark.parametrize(("ending", "is_own"), [("old", False), ("previous", True)])
def test_a_new_run_puts_any_rows_aside(path, row, ending, is_own):
    with Metrics(path, 0) as metrics:
        metrics.append(row(1))
    path.write_bytes(content := path.read_bytes() if is_own else b"mine\n")
    Metrics(path, 0).close()
    assert steps(path) == []
    assert path.with_name(f"metrics.csv.{ending}").read_bytes() == content
