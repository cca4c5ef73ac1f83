"""Models that are loaded inside the block, from files that are larger than the budget."""

import hashlib
import os

import pytest
import torch
from transformers import BertConfig, BertModel, logging

from snugfit.units import MIB
from support.budgets import crowd_out, digest, is_swapped, pattern, swap_out, tight
from support.processes import in_child
from support.training import assert_same_as_plain


@pytest.mark.parametrize("stored_as", [torch.float32, torch.bfloat16])
def test_from_pretrained_train_and_save_pretrained(tmp_path, stored_as):
    def make():
        config = BertConfig(vocab_size=1000, hidden_size=768, num_hidden_layers=8)
        BertModel(config).to(stored_as).save_pretrained(tmp_path / "model")

    def work(step):
        torch.manual_seed(0)
        model = BertModel.from_pretrained(tmp_path / "model", dtype=torch.float32).train()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with step():
                model(torch.randint(1000, (2, 16))).pooler_output.mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        model.save_pretrained(tmp_path / "trained")
        hashed = hashlib.sha256()
        with open(tmp_path / "trained/model.safetensors", "rb") as file:
            while chunk := file.read(MIB):
                hashed.update(chunk)
        return hashed.hexdigest()

    logging.disable_progress_bar()
    in_child(make)
    assert_same_as_plain(work, 192)


@pytest.mark.parametrize("before_entry", [True, False])
def test_written_pages_of_a_mapped_file_are_kept_and_the_file_is_untouched(tmp_path, before_entry):
    path = tmp_path / "state"
    in_child(lambda: torch.save([pattern(16, seed) for seed in range(12)], path))
    tensors = torch.load(path, mmap=True) if before_entry else None
    with tight(128) as runtime:
        tensors = tensors or torch.load(path, mmap=True)
        tensors[0].numpy()[::100_000] = -1
        tensors[1].mul_(2)
        assert all(tensor.numpy().max() > 0.99 for tensor in tensors)
        swap_out(runtime, tensors[1])
        assert not is_swapped(tensors[5])  # it was dropped, not written
        changed = [digest(tensor) for tensor in tensors[:3]]
        del tensors
        crowd_out(runtime)
        first = pattern(16, 0)
        first[::100_000] = -1
        assert changed == [digest(first), digest(pattern(16, 1) * 2), digest(pattern(16, 2))]
        assert torch.equal(torch.load(path, mmap=True)[1], pattern(16, 1))


@pytest.mark.parametrize("mapped", [True, False])
def test_views_of_absent_tensors_keep_the_budget_while_the_watchdog_starves(tmp_path, mapped):
    path = tmp_path / "state"
    in_child(lambda: torch.save([pattern(8, seed) for seed in range(30)], path))
    with tight(128) as runtime:
        tensors = torch.load(path, mmap=mapped)
        crowd_out(runtime)
        resident = [pattern() for _ in range(16)]
        core = {min(os.sched_getaffinity(0))}
        for thread in map(int, os.listdir("/proc/self/task")):
            os.sched_setaffinity(thread, core)
            if thread != os.getpid():
                os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
        for tensor in tensors * 3:
            assert tensor.numpy()[::1024].max() > 0.9
        del resident
