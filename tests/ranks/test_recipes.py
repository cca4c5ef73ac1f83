"""`snugfit train` on several ranks. Each has a folder of its own, as on separate boards."""

import signal

import pytest
import torch
from torch import distributed

from snugfit.errors import OptionError
from snugfit.optim import compact
from snugfit.ranks import LostRankError, Ranks
from snugfit.recipes.host import Host
from snugfit.recipes.job import Optimizer, Stopped
from support.budgets import kernel_peak_bytes, runtime_with_room
from support.jobs import Stopper, assert_same_weights, run
from support.processes import in_child
from support.ranks import KILLED, on_ranks
from support.tiny_models import write_table


def run_rank(rank, model, data, out, observer=None, runtime=None, **settings):
    host = Host(runtime, ranks=Ranks(distributed.group.WORLD))
    return run(model, data, out / str(rank), observer, host, **settings)


@pytest.mark.parametrize(
    "options", [{}, {"trained_blocks": 1}, {"optimizer": Optimizer.ADAFACTOR_BFLOAT16}], ids=str
)
def test_two_ranks_equal_accumulating_two_batches(tiny, colours, tmp_path, options, monkeypatch):
    """An epoch has an odd number of batches, so its last step has none for the second rank."""
    job = {"model": tiny / "vit", "data": colours, "epochs": 2, "batch_size": 7, "image_pixels": 32}
    job |= options
    monkeypatch.setattr(compact, "_MIN_VALUES", 1000)

    def alone():
        torch.set_num_threads(1)
        return run(out=tmp_path / "alone", accumulate=2, **job)

    expected = in_child(alone)
    first, second = on_ranks(run_rank, out=tmp_path, **job)
    in_child(assert_same_weights, tmp_path / "alone", tmp_path / "0")
    assert first.steps == expected.steps == 8
    assert first.train_loss == second.train_loss == expected.train_loss
    assert first.validation == second.validation == expected.validation
    assert (first.test, second.test) == (expected.test, None)
    assert first.test.examples == 6
    assert {path.name for path in (tmp_path / "1").iterdir()} <= {"cache-1"}


def test_a_kill_and_a_signal_change_no_bit(tiny, tmp_path):
    job = {"model": tiny / "bert", "data": write_table(tmp_path / "a.csv"), "max_steps": 8}
    job |= {"batch_size": 4, "save_steps": 2, "out": tmp_path / "broken"}
    on_ranks(run_rank, **job | {"out": tmp_path / "unbroken"})

    def killed(rank):
        with pytest.raises(LostRankError, match="Rank 0 has lost touch"):
            run_rank(rank, observer=Stopper(3, signal.SIGKILL) if rank else None, **job)

    def stopped(rank):
        with pytest.raises(Stopped) as stop:
            run_rank(rank, observer=Stopper(5, signal.SIGTERM) if rank else None, **job)
        return stop.value.step

    def finish(rank):
        with runtime_with_room(100 + 50 * rank) as runtime:
            result = run_rank(rank, runtime=runtime, **job)
        assert kernel_peak_bytes() <= runtime.stats().budget_bytes
        return result.resumed_step

    assert on_ranks(killed) == [None, KILLED]
    assert on_ranks(stopped) == on_ranks(finish) == [5, 5]
    in_child(assert_same_weights, tmp_path / "unbroken/0", tmp_path / "broken/0")


def test_ranks_with_other_data_or_options_are_named(tiny, tmp_path):
    tables = [write_table(tmp_path / f"{rank}.csv") for rank in range(2)]
    tables[1].write_text(tables[1].read_text().replace("e", "a", 30).replace("taxt", "text"))

    def refused(rank):
        with pytest.raises(OptionError, match=r"Rank 1 differs from rank 0 in --seed; .*\(--data"):
            run_rank(rank, tiny / "bert", tables[rank], tmp_path, seed=rank)

    on_ranks(refused)
