"""Runs of Lightning, with snugfit and without. Each is for a fork of its own."""

import importlib
import time
import warnings
from pathlib import Path

import lightning
import pytest
import sklearn.datasets  # noqa: F401  (for the example, before the forks)
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import snugfit
from snugfit.cli import app
from snugfit.integrations.frameworks.pointers import read_pointer
from support.attached import budget_with, die, example, outcome, unpack, weights_of  # noqa: F401
from support.budgets import digest
from support.processes import start_child

_QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recipe:
    """Lightning saves no random state, so only a `seeded` run resumes as it would go on."""

    def __init__(self, seeded=True, note=None):
        super().__init__()
        self.seeded = seeded
        self.hparams.update(seeded=seeded, note=note)
        squashes = (nn.Softsign() for _ in range(8))
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), *squashes)
        self.batches = 0

    def forward(self, batch):
        self.batches += 1
        return self.layers(batch).square().mean()

    def training_step(self, batch, index):
        if self.seeded:
            torch.manual_seed(10 * self.current_epoch + index)
        return self(batch)

    def validation_step(self, batch):
        self(batch)
        self.log("score", float([3, 1, 2, 4][self.current_epoch % 4]), batch_size=1)

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Module(Recipe, lightning.LightningModule):
    pass


def loaders(rows=16):
    batches = list(torch.randn(4, rows, 32, generator=torch.Generator().manual_seed(0)))
    return DataLoader(batches, None), DataLoader(batches[:1], None)


def make(out, *callbacks, package=lightning.pytorch, **options):
    torch.manual_seed(0)
    options = _QUIET | {"max_epochs": 4, "accumulate_grad_batches": 2} | options
    return package.Trainer(
        accelerator="cpu", callbacks=[*callbacks], default_root_dir=out, **options
    )


def fit(out, *, room_mib=None, rows=16, resume=None, die_in_epoch=None, seeded=True, **options):
    def maybe_die(trainer, *_):
        if trainer.current_epoch == die_in_epoch:
            die()

    top, last = options.pop("top", 2), options.pop("last", True)
    best = ModelCheckpoint(out, monitor="score", save_top_k=top, save_last=last)
    attaching = {"snapshots": True} if options.pop("snapshots", False) else {}
    trainer = make(out, LambdaCallback(on_train_batch_end=maybe_die), best, **options)
    module, data = Module(seeded), loaders(rows)
    runtime = room_mib and snugfit.attach(trainer, budget_with(room_mib), **attaching)
    trainer.fit(module, *data, ckpt_path=resume)
    result = outcome(module, runtime, batches=module.batches)
    trainer.save_checkpoint(out / "final.ckpt")
    trainer.test(module, data[1], ckpt_path="best", verbose=False)
    result.best = weights_of(module)
    return result


def sweep(out, names, snapshots):
    """Runs that fit at once. Each rotates its own checkpoints, and all write `last.ckpt`.

    Returns the weights that each file should have.
    """

    def run(name):
        def note(trainer, module, checkpoint):
            weights[f"{name}-step={trainer.global_step}.ckpt"] = weights_of(module)

        def slow_save(*args, **kwargs):
            time.sleep(0.02)  # after the snapshot's number has been chosen
            save(*args, **kwargs)

        weights, save, snugfit.Snapshots.save = {}, snugfit.Snapshots.save, slow_save
        options = {"monitor": "step", "mode": "max", "save_top_k": 5, "every_n_train_steps": 1}
        options |= {"save_last": True, "enable_version_counter": False}
        saver = ModelCheckpoint(out, name + "-{step}", **options)
        trainer = make(out, LambdaCallback(on_save_checkpoint=note), saver)
        snugfit.attach(trainer, snapshots=snapshots)
        torch.manual_seed(ord(name))
        with warnings.catch_warnings():
            warnings.simplefilter("error", snugfit.SnugfitWarning)
            trainer.fit(Module(), loaders()[0])
        return weights

    results = [wait() for wait in [start_child(run, name) for name in names]]
    return {file: weights for result in results for file, weights in result.items()}


def unpack_and_load(out):
    return {path.name: load(snugfit.unpack(path)) for path in out.glob("*.ckpt")}


def load(path):
    return weights_of(Module.load_from_checkpoint(path))


def keep_all_that_a_checkpoint_holds(out):
    """An average that a callback keeps, and a hyperparameter that only pickle can hold."""

    def described(value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.shape, digest(value)
        if isinstance(value, dict):
            items = [(key, described(item)) for key, item in value.items()]
            return type(value), getattr(value, "_metadata", None), items
        return list(map(described, value)) if isinstance(value, list) else value

    trainer = make(out, WeightAveraging(), kept := ModelCheckpoint(out), max_epochs=1)
    snugfit.attach(trainer, snapshots=True)
    trainer.fit(Module(note=slice(3)), *loaders())
    trainer.save_checkpoint(plain := out / "plain.ckpt")
    packed = Path(kept.best_model_path)
    assert not read_pointer(packed)
    trainer.save_checkpoint(packed)
    assert read_pointer(packed)
    with pytest.raises(Exception, match="slice"):
        snugfit.unpack(packed)
    refused = CliRunner().invoke(app, ["unpack", str(packed)])
    assert (refused.exit_code, "pass --allow-pickle" in refused.output) == (6, True)
    assert CliRunner().invoke(app, ["unpack", str(packed), "--allow-pickle"]).exit_code == 0
    ours, theirs = (torch.load(path, weights_only=False) for path in (packed, plain))
    assert described(ours) == described(theirs)


def leave_no_step_open(out):
    class Skipping(Module):
        def on_train_batch_start(self, batch, index):
            if self.current_epoch == 1:
                raise ZeroDivisionError
            return -1 if index == 2 else None

    with snugfit.Runtime(budget_with(400)) as runtime:
        trainer = make(out, limit_val_batches=0)
        assert snugfit.attach(trainer) is runtime
        with pytest.raises(ZeroDivisionError):
            trainer.fit(Skipping(), *loaders())
        assert runtime.stats().steps == 3
        with runtime.step():
            pass


def use_other_plugins_and_places(out):
    with pytest.raises(snugfit.SnugfitError, match="AsyncCheckpointIO"):
        snugfit.attach(make(out, plugins=AsyncCheckpointIO()), snapshots=True)
    for options in ({"devices": 2}, {"devices": 1, "strategy": "ddp_spawn"}):
        with pytest.raises(snugfit.SnugfitError, match="torchrun"):
            snugfit.attach(make(out, **options))
    for folder, snapshots in (("memory://run", True), (out, False)):
        trainer = make(out, kept := ModelCheckpoint(folder), max_epochs=2)
        snugfit.attach(trainer, snapshots=snapshots)
        trainer.fit(module := Module(), *loaders())
        assert load(kept.best_model_path) == weights_of(module)


def use_the_older_package(out):
    package = importlib.import_module("pytorch_lightning")
    kept = package.callbacks.ModelCheckpoint(out, save_last=True)
    trainer = make(out, kept, package=package, max_epochs=1)
    runtime = snugfit.attach(trainer, snapshots=True)
    trainer.fit(type("Module", (Recipe, package.LightningModule), {})(), *loaders())
    trainer.save_checkpoint(kept.last_model_path)
    return runtime.stats().steps, Path(kept.last_model_path)


def fit_with_adamw(of_snugfit, **options):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

        def training_step(self, batch):
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            optimizer = (snugfit.optim if of_snugfit else torch.optim).AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    torch.manual_seed(0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **options)
    trainer.fit(module := Module(), DataLoader(torch.randn(12, 4), 4))
    return digest(*module.parameters())
