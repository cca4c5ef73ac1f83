"""Loads a trained model, and evaluates or exports it."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from snugfit.data.opening import open_for_evaluation
from snugfit.data.seen import Seen
from snugfit.data.tasks import Columns, Task
from snugfit.errors import DataError, OptionError, StorageError, warn
from snugfit.recipes.cards import Card, read_card, read_seen
from snugfit.recipes.evaluating import score_apart
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from snugfit.recipes.models import adapters, hub
from snugfit.recipes.models.base import Classifier, Model
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.loading import read_config
from snugfit.recipes.preparing import passage_characters
from snugfit.recipes.saving import save_model
from snugfit.recipes.scores import Scores

_TASKS = {
    "ForImageClassification": Task.IMAGES,
    "ForSequenceClassification": Task.TEXT,
    "ForCausalLM": Task.LANGUAGE,
    "LMHeadModel": Task.LANGUAGE,
}
_MAX_LISTED = 5


def load_trained(source: Source, host: Host, *tasks: Task, max_tokens: int | None = None) -> Model:
    """`source` may also be the `--out` of a run. If `tasks` are given, it must be for one."""
    source = _model_in(source)
    task, card = _task_of(source), read_card(hub.locate(source.name))
    if tasks and task not in tasks:
        command = "generate" if task is Task.LANGUAGE else "predict"
        raise OptionError(f"{source.name} is for {task.description}. Use `snugfit {command}`.")
    model = _load(source, task, host, max_tokens or card.max_tokens, card)
    model.network.to(host.device).eval()
    return model


def score_on(
    model: Model, source: Source, data: Path, columns: Columns, batch_size: int | None, host: Host
) -> Scores:
    """`source` is where the model came from."""
    dataset = open_for_evaluation(
        data,
        model.task,
        columns,
        model.classes if isinstance(model, Classifier) else (),
        make_room=host.make_room,
        passage_characters=passage_characters(model.usage.get("max_tokens")),
    )
    items = model.index(dataset.test)
    unnamed = (
        line for line in dataset.skipped[:_MAX_LISTED] if line not in " ".join(dataset.notes)
    )
    for note in (*dataset.notes, *unnamed, *items.notes):
        warn(note)
    seen = _seen_by(source) or Seen(is_complete=False)
    batch_size = batch_size or model.forward_batch_size
    return score_apart(model, seen, dataset.test, items, batch_size, host)


def export(source: Source, out: Path, dtype: str, host: Host) -> dict[str, Any]:
    """Writes a model that needs no adapter, and no other folder."""
    try:
        if out.exists() and any(out.iterdir()):
            raise OptionError(f"{out} is not empty. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"The folder {out} cannot be written: {error.strerror}.") from error
    model = load_trained(source, host)
    had_adapter = model.merge()
    for weight in model.network.parameters():  # buffers, such as rotary frequencies, stay precise
        weight.data = weight.data.to(getattr(torch, dtype))
    size_bytes = save_model(model, Card(**model.usage), _seen_by(source), out.resolve())
    return {"model_dir": str(out), "merged": had_adapter, "dtype": dtype, "size_bytes": size_bytes}


def _model_in(source: Source) -> Source:
    folder = Path(source.name)
    is_run = (folder / "model").is_dir() and not (folder / hub.CONFIG).exists()
    return dataclasses.replace(source, name=str(folder / "model")) if is_run else source


def _seen_by(source: Source) -> Seen | None:
    return read_seen(hub.locate(_model_in(source).name))


def _task_of(source: Source) -> Task:
    with explaining(source, "a model"):
        if adapters.base_of(source):
            return Task.LANGUAGE
        architectures = [str(name) for name in read_config(source).get("architectures") or ()]
    for architecture in architectures:
        for ending, task in _TASKS.items():
            if ending in architecture:
                return task
    raise DataError(
        f"{source.name} is neither a classifier nor a causal language model. Train it first."
    )


def _load(source: Source, task: Task, host: Host, max_tokens: int | None, card: Card) -> Model:
    if task is Task.IMAGES:
        from snugfit.recipes.models.images import ImageClassifier

        return ImageClassifier(source, None, host.make_room)
    if task is Task.TEXT:
        from snugfit.recipes.models.texts import TextClassifier

        return TextClassifier(source, None, max_tokens)
    from snugfit.recipes.models.language import LanguageModel

    model = LanguageModel(source, max_tokens)
    model.is_chat = model.is_chat if card.is_chat is None else card.is_chat
    return model
