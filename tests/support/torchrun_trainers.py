"""Run by `torchrun`: trains with one framework, plain and then attached, and compares them."""

import sys
from pathlib import Path

import torch
from torch import distributed

import snugfit
from snugfit.integrations.frameworks.pointers import read_pointer
from support.attached import budget_with, weights_of
from support.budgets import kernel_peak_bytes


def with_trainer(out, source, snapshots=None, resume=None):
    """Returns the weights. The first checkpoint is the best, and the third is resumed from."""
    from support.trainer_runs import load, make

    options = {"ddp_backend": "gloo", "save_total_limit": None, "load_best_model_at_end": True}
    trainer = make(Path(source), out, **options)
    if snapshots is not None:
        snugfit.attach(trainer, snapshots=snapshots)
    trainer.train(resume and str(resume / "checkpoint-3"))
    assert trainer.args.world_size == 2
    assert all((out / f"checkpoint-4/rng_state_{rank}.pth").exists() for rank in (0, 1))
    if not resume:
        assert bool(read_pointer(out / "checkpoint-3/model.safetensors")) == bool(snapshots)
    return weights_of(trainer.model), load(Path(source), out / "checkpoint-4")


def with_lightning(out, snapshots=None, resume=None):
    from lightning.pytorch.callbacks import ModelCheckpoint

    from support.lightning_runs import Module, load, loaders, make

    saver = ModelCheckpoint(out, "{epoch}", save_top_k=-1)
    trainer = make(out, saver, devices=2, strategy="ddp", max_epochs=3)
    module = Module()
    if snapshots is not None:
        snugfit.attach(trainer, snapshots=snapshots)
    trainer.fit(module, *loaders(), ckpt_path=resume and resume / "epoch=1.ckpt")
    assert trainer.world_size == 2
    if not resume:
        assert bool(read_pointer(out / "epoch=1.ckpt")) == bool(snapshots)
    return weights_of(module.layers[0]), load(out / "epoch=2.ckpt")


def main(framework, out, *arguments):
    torch.set_num_threads(1)
    train, out = {"trainer": with_trainer, "lightning": with_lightning}[framework], Path(out)
    if framework == "trainer":  # plain Trainer's ranks do not wait for the last checkpoint
        from transformers import Trainer

        original = Trainer.train
        Trainer.train = lambda *args: (original(*args), distributed.barrier())
    expected = train(out / "plain", *arguments)
    if framework == "trainer":
        Trainer.train = original
    with snugfit.Runtime(budget_with(400)) as runtime:
        for snapshots in (False, True):
            first = out / f"snapshots={snapshots}"
            assert train(first, *arguments, snapshots) == expected
            assert train(out / f"resumed={snapshots}", *arguments, snapshots, first) == expected
    stats = runtime.stats()
    assert stats.exact
    assert kernel_peak_bytes() <= stats.budget_bytes
    print(f"rank {distributed.get_rank()}: {stats.steps} steps", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
