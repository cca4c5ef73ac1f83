"""Loads a trained model, and evaluates it."""

import dataclasses
from pathlib import Path

from snugfit.data.opening import open_for_evaluation
from snugfit.data.seen import Seen
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError, OptionError, warn
from snugfit.recipes.cards import Card, read_card, read_seen
from snugfit.recipes.evaluating import score_apart
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source, passage_characters
from snugfit.recipes.models import adapters, hub
from snugfit.recipes.models.base import Model
from snugfit.recipes.models.classifier import Classifier
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.loading import read_config
from snugfit.recipes.scores import Scores
from snugfit.weights import kernels
from snugfit.weights.precision import Precision

_TASKS = {
    "ForImageClassification": Task.IMAGES,
    "ForSequenceClassification": Task.TEXT,
    "ForCausalLM": Task.LANGUAGE,
    "LMHeadModel": Task.LANGUAGE,
    "Gemma3ForConditionalGeneration": Task.LANGUAGE,
}
_MAX_LISTED = 5


def load_trained(
    source: Source,
    host: Host,
    *tasks: Task,
    max_tokens: int | None = None,
    precision: Precision = Precision.AUTO,
) -> Model:
    """`source` may also be the `--out` of a run. If `tasks` are given, it must be for one."""
    source = _model_in(source)
    task, card = _task_of(source), read_card(hub.locate(source.name))
    if tasks and task not in tasks:
        command = "generate" if task is Task.LANGUAGE else "predict"
        raise OptionError(f"{source.name} is for {task.description}. Use `snugfit {command}`.")
    if task is not Task.LANGUAGE and precision not in (Precision.AUTO, Precision.FLOAT32):
        raise OptionError(f"--precision does not apply to {task.description}.")
    if precision is Precision.AUTO and card.step:  # so that scores are those of its training
        trained_in = next(
            (one for one in kernels.PRECISIONS if one == card.precision), Precision.FLOAT32
        )
        precision = trained_in if kernels.available()[0].has(trained_in) else precision
    model = _load(source, task, host, max_tokens or card.max_tokens, card, precision)
    model.network.to(host.device).eval()
    return model


def score_on(
    model: Model, source: Source, data: Path, hints: Hints, batch_size: int | None, host: Host
) -> Scores:
    """`source` is where the model came from."""
    dataset = open_for_evaluation(
        data,
        model.task,
        expecting(model, hints),
        model.classes if isinstance(model, Classifier) else (),
        resources=host.resources,
        passage_characters=passage_characters(model.usage.get("max_tokens")),
    )
    items = model.index(dataset.test)
    unnamed = (
        line for line in dataset.skipped[:_MAX_LISTED] if line not in " ".join(dataset.notes)
    )
    for note in (*dataset.notes, *unnamed, *items.notes):
        warn(note)
    seen = seen_by(source) or Seen(is_complete=False)
    batch_size = batch_size or model.forward_batch_size
    return score_apart(model, seen, dataset.test, items, batch_size, host)


def expecting(model: Model, hints: Hints) -> Hints:
    """Data for a model is read as that of its training was."""
    if not isinstance(model, Classifier):
        return hints
    has_pairs = model.usage.get("has_pairs")
    return dataclasses.replace(hints, labelling=model.objective.labelling, has_pairs=has_pairs)


def seen_by(source: Source) -> Seen | None:
    return read_seen(hub.locate(hub.model_in(source.name)))


def _model_in(source: Source) -> Source:
    return dataclasses.replace(source, name=hub.model_in(source.name))


def _task_of(source: Source) -> Task:
    with explaining(source, "a model"):
        if hub.gguf_file(source.name) or adapters.base_of(source):
            return Task.LANGUAGE
        config = read_config(source, takes_four_bits=True)
        architectures = [str(name) for name in config.get("architectures") or ()]
    for architecture in architectures:
        for ending, task in _TASKS.items():
            if ending in architecture:
                return task
    raise DataError(
        f"{source.name} is neither a classifier nor a causal language model. Train it first."
    )


def _load(
    source: Source, task: Task, host: Host, max_tokens: int | None, card: Card, precision: Precision
) -> Model:
    if task is Task.IMAGES:
        from snugfit.recipes.models.images import ImageClassifier

        images = ImageClassifier(source, None, host.make_room)
        images.pixel_range = card.pixel_range
        return images
    if task is Task.TEXT:
        from snugfit.recipes.models.texts import TextClassifier

        texts = TextClassifier(source, None, max_tokens)
        texts.has_pairs = bool(card.has_pairs) if card.step else None
        return texts
    from snugfit.recipes.models.language import LanguageModel

    model = LanguageModel(source, max_tokens, host.precision(precision))
    model.is_chat = model.is_chat if card.is_chat is None else card.is_chat
    return model
