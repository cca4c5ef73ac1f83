"""Runs of Hugging Face's Trainer, with snugfit and without. Each is for a fork of its own."""

import contextlib
import errno
import os
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import snugfit
from snugfit.integrations.frameworks import trainer as _  # noqa: F401  (imported before the forks)
from support.attached import budget_with, die, example, outcome, unpack, weights_of  # noqa: F401
from support.processes import start_child

_KINDS = {
    "bert": transformers.BertForSequenceClassification,
    "gpt2": transformers.GPT2LMHeadModel,  # its embeddings are tied
    "vit": transformers.ViTForImageClassification,  # saving renames its keys
}


def rows(count, is_text, *, wrong=False):
    """Wrong labels make each evaluation worse than the last."""
    tokens = torch.randint(2, 300, (count, 96), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row if is_text else int(wrong)} for row in tokens]


class Backup(TrainerCallback):
    def __init__(self, folder):
        self._folder = folder

    def on_save(self, args, state, control, **kwargs):
        name = f"checkpoint-{state.global_step}"
        shutil.copytree(f"{args.output_dir}/{name}", self._folder / name)


def refuse_link(*args):
    raise OSError(errno.EPERM, "Operation not permitted")  # as exFAT does


def images(count):
    pixels = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(count))
    return [{"pixel_values": image, "labels": count % 2} for image in pixels]


def make(source, out, *, lora=False, batch=2, kind=Trainer, seed=0, **arguments):
    transformers.set_seed(seed)
    model, is_text = _KINDS[source.name].from_pretrained(source), source.name == "gpt2"
    if lora:
        config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"], lora_dropout=0.1)
        model = peft.get_peft_model(model, config)
    arguments = {
        "max_steps": 4,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-3,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_steps": 1,
        "save_total_limit": 2,
        "use_cpu": True,
        "disable_tqdm": True,
    } | arguments
    data = rows(6 * batch, is_text), rows(batch, is_text, wrong=True)
    data = (images(12), images(1)) if source.name == "vit" else data
    return kind(model, TrainingArguments(out, **arguments), None, *data)


def train(source, out, *, room_mib=None, resume=None, die_in_save=None, **settings):
    options = {"snapshots": True} if settings.pop("snapshots", False) else {}
    backups, has_links = settings.pop("backups", None), settings.pop("has_links", True)
    trainer = make(source, out, **settings)
    runtime = room_mib and snugfit.attach(trainer, budget_with(room_mib), **options)
    if backups:
        trainer.add_callback(Backup(backups))
    if not has_links:
        os.link = refuse_link
    save = TrainerState.save_to_json
    TrainerState.save_to_json = lambda state, path: (
        die() if state.global_step == die_in_save else save(state, path)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.train(resume)
    return outcome(
        trainer.model,
        runtime,
        losses=[entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry],
        random=torch.rand(1).item(),
        warnings=[str(w.message) for w in caught if w.category is snugfit.SnugfitWarning],
    )


def train_at_once(source, out, seeds, **settings):
    runs = [start_child(train, source, out, seed=seed, **settings) for seed in seeds]
    return [wait() for wait in runs]


def go_on_from_pointers_of_version_1(run):
    """With plain files. Returns the weights after the fixture's step and two more."""

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": self.weight.sum()}

    model = Model(1, 1, bias=False)
    model.weight = torch.nn.Parameter(torch.zeros(6))
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    torch.save(schedule.state_dict(), run / "checkpoint-1/scheduler.pt")
    TrainerState(
        global_step=1, train_batch_size=8, stateful_callbacks=[TrainerControl()]
    ).save_to_json(run / "checkpoint-1/trainer_state.json")
    options = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1, "max_grad_norm": 0}
    arguments = TrainingArguments(run, use_cpu=True, disable_tqdm=True, **options)
    trainer = Trainer(model, arguments, None, [{"x": 0.0}] * 32, optimizers=(optimizer, schedule))
    snugfit.attach(trainer)
    trainer.train(True)
    return model.weight.tolist(), optimizer.param_groups[0]["momentum"]


def save_again_and_die(source, out, snapshots):
    """The optimizer's files are half written when the kill comes."""
    trainer, save = make(source, out, max_steps=2, seed=1), torch.save
    snugfit.attach(trainer, snapshots=snapshots)

    def dying_save(value, file, **options):
        if str(file).endswith(("optimizer.pt", "scheduler.pt")):
            open(file, "wb").close()
            die()
        save(value, file, **options)

    torch.save = dying_save
    trainer.train()


def load(source, checkpoint, *, lora=False):
    """Without snugfit. Returns the weights."""
    transformers.set_seed(0)
    kind = _KINDS[source.name]
    if lora:
        return weights_of(peft.PeftModel.from_pretrained(kind.from_pretrained(source), checkpoint))
    model, found = kind.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(found.values())
    return weights_of(model)


def use_an_entered_runtime(source, out):
    class Failure(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            raise KeyboardInterrupt

    with snugfit.Runtime(budget_with(400)) as runtime:
        trainer = make(source, out, max_steps=2)
        with pytest.raises(snugfit.SnugfitError, match="Leave `memory` out"):
            snugfit.attach(trainer, "4GiB")
        assert snugfit.attach(trainer) is snugfit.attach(trainer) is runtime
        trainer.add_callback(Failure)
        with pytest.raises(KeyboardInterrupt):
            trainer.train()
        assert runtime.stats().steps == 1
        with runtime.step():
            trainer.evaluate()
        assert runtime.stats().steps == 2
    trainer.remove_callback(Failure)
    trainer.train()  # the budget has ended, and training goes on
    assert runtime.stats().steps == 2

    first = snugfit.attach(trainer, "5GiB")
    assert snugfit.attach(make(source, out), "5GiB") is first
    assert snugfit.attach(trainer, "6GiB").stats().budget_bytes == 6 * 2**30


def refuse(source, out):
    def refused(message):
        return pytest.raises(snugfit.SnugfitError, match=message)

    trainer = make(source, out, max_steps=2)
    with refused("not a BertForSequenceClassification"):
        snugfit.attach(trainer.model)
    with refused("900"):
        snugfit.attach(trainer, "900")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", lambda self, model, trial, metrics: None)
        with refused(r"transformers \d.*_save_checkpoint.*snapshots=False"):
            snugfit.attach(trainer, snapshots=True)
        snugfit.attach(make(source, out))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", lambda self, model, trial: None)
        snugfit.attach(trainer, snapshots=True)
        with refused("in another way"):
            trainer.train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingArguments, "world_size", 2)
        sharded = make(source, out)
        sharded.is_fsdp_enabled = True
        with refused("nor FSDP"):
            snugfit.attach(sharded)
    with refused("attached already"):
        snugfit.attach(trainer)


def train_unusually(source, out, oddity):
    class OwnSave(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)

        def train(self):
            return super().train()

    class OwnWeights(Trainer):
        def _save_checkpoint(self, model, trial):
            folder = f"{out}/checkpoint-{self.state.global_step}"
            self._save(folder, state_dict=model.state_dict())
            self._save_optimizer_and_scheduler(folder)
            self.state.save_to_json(f"{folder}/trainer_state.json")

    kind = {"own save": OwnSave, "own weights": OwnWeights}.get(oddity, Trainer)
    trainer = make(source, out, max_steps=2, eval_strategy="no", kind=kind)
    trainer.create_optimizer().param_groups[0]["note"] = slice(1) if kind is Trainer else None
    snugfit.attach(trainer, snapshots=True)
    with pytest.warns(match="plain files.*slice") if kind is Trainer else contextlib.nullcontext():
        trainer.train()
    assert load(source, out / "checkpoint-2") == weights_of(trainer.model)


def train_with(name, source, out, *, room_mib=None, resume=None, is_compact=False, **arguments):
    """`name` is that of an optimizer, in torch or in snugfit. Also returns the logged norms."""
    trainer = make(source, out, gradient_accumulation_steps=1, logging_steps=1, **arguments)
    if is_compact:
        snugfit.optim.compact._MIN_VALUES = 1000
        snugfit.optim.store_in_bfloat16(trainer.model.parameters())
    package, kind = name.split(".optim.")
    optimizers = snugfit.optim if package == "snugfit" else torch.optim
    trainer.optimizer = getattr(optimizers, kind)(trainer.model.parameters(), 1e-3)
    if room_mib:
        snugfit.attach(trainer, budget_with(room_mib), snapshots=True)
    trainer.train(resume)
    return weights_of(trainer.model), [
        entry.get("grad_norm") for entry in trainer.state.log_history
    ]
