"""Runs of Hugging Face's Trainer, with snugfit and without. Each is for a fork of its own."""

import contextlib
import warnings

import peft
import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

import snugfit
from snugfit.integrations.frameworks import trainer as _  # noqa: F401  (imported before the forks)
from support.attached import budget_with, die, example, outcome, unpack, weights_of  # noqa: F401

_KINDS = {
    "bert": transformers.BertForSequenceClassification,
    "gpt2": transformers.GPT2LMHeadModel,  # its embeddings are tied
}


def rows(count, is_text, *, wrong=False):
    """Wrong labels make each evaluation worse than the last."""
    tokens = torch.randint(2, 300, (count, 96), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row if is_text else int(wrong)} for row in tokens]


def make(source, out, *, lora=False, batch=2, kind=Trainer, **arguments):
    transformers.set_seed(0)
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
    return kind(model, TrainingArguments(out, **arguments), None, *data)


def train(source, out, *, room_mib=None, resume=None, die_in_save=None, snapshots=True, **settings):
    trainer = make(source, out, **settings)
    runtime = room_mib and snugfit.attach(trainer, budget_with(room_mib), snapshots=snapshots)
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
    trainer.train()  # the budget has ended, and the snapshots go on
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
            snugfit.attach(trainer)
        snugfit.attach(make(source, out), snapshots=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_save_checkpoint", lambda self, model, trial: None)
        snugfit.attach(trainer)
        with refused("in another way"):
            trainer.train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingArguments, "world_size", 2)
        with refused("one process"):
            snugfit.attach(make(source, out))
    with refused("attached already"):
        snugfit.attach(trainer, snapshots=False)


def train_unusually(source, out, oddity):
    class OwnSave(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            self.model.save_pretrained(output_dir)

        def train(self):
            return super().train()

    class OwnWeights(Trainer):
        def _save_checkpoint(self, model, trial):
            folder = f"{out}/checkpoint-1"
            self._save(folder, state_dict=model.state_dict())
            self._save_optimizer_and_scheduler(folder)
            self.state.save_to_json(f"{folder}/trainer_state.json")

    kind = {"own save": OwnSave, "own weights": OwnWeights}.get(oddity, Trainer)
    trainer = make(source, out, max_steps=1, eval_strategy="no", kind=kind)
    trainer.create_optimizer().param_groups[0]["note"] = slice(1) if kind is Trainer else None
    snugfit.attach(trainer)
    with pytest.warns(match="plain files.*slice") if kind is Trainer else contextlib.nullcontext():
        trainer.train()
    assert load(source, out / "checkpoint-1") == weights_of(trainer.model)
