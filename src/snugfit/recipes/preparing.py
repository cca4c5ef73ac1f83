"""From a job to its data and its model, with every choice that it left open made."""

import math
from typing import Any

import torch

from snugfit.data.opening import open_dataset
from snugfit.data.records import Dataset
from snugfit.data.seen import Role, Seen
from snugfit.data.tasks import Task
from snugfit.errors import OptionError
from snugfit.optim import store_in_bfloat16
from snugfit.recipes import fitting
from snugfit.recipes.batching import count_steps
from snugfit.recipes.cards import read_seen
from snugfit.recipes.freezing import FrozenPart
from snugfit.recipes.host import Host
from snugfit.recipes.job import Augmentation, Job, Optimizer, passage_characters
from snugfit.recipes.models import hub
from snugfit.recipes.models.base import Model
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.origin import STEPS_NAME, Origin
from snugfit.recipes.passes import Passes, choose_pass_tokens
from snugfit.recipes.resuming import digest_weights
from snugfit.weights.precision import Precision

_DEFAULT_EPOCHS = 3
_HEAD_LEARNING_RATE = 3e-3
_LOW_PRECISIONS = Precision.BFLOAT16, Precision.INT8


def open_data(job: Job, host: Host, origin: Origin | None = None) -> Dataset:
    is_format_1 = origin and origin.format == 1
    dataset = open_dataset(
        job.data,
        job.task or (origin.task if origin else None),
        job.hints.for_format_1() if is_format_1 else job.hints,
        resources=host.resources,
        passage_characters=passage_characters(job.max_tokens),
    )
    _check_options(job, dataset.task)
    return dataset


class Setup:
    """A job that is ready for its first step."""

    def __init__(self, job: Job, dataset: Dataset, host: Host, origin: Origin) -> None:
        torch.manual_seed(job.seed)
        self.job, self.dataset, self.host = job, dataset, host
        self.model = model = _load_model(job, dataset, host, origin)
        self.seen = (read_seen(hub.locate(job.model.name)) or Seen()).after(dataset)
        adopting = model.adopt(dataset.train, dataset.validation)
        self.train, self.validation = model.index(dataset.train), model.index(dataset.validation)
        notes = adopting + self.train.notes + self.validation.notes + self._check_test()
        self.notes = tuple(dict.fromkeys(notes))
        self._weights_digest = digest_weights({} if host.is_dry else model.pretrained_weights())
        self.frozen: FrozenPart | None = None
        if job.trained_blocks is not None:
            model.thaw()
            sample = self.train.batch([int(self.train.tokens.argmin())])
            self.frozen = FrozenPart(model, sample, job.trained_blocks)
        fresh = (pair for pair in model.network.named_parameters() if pair[0] in model.fresh_keys)
        self._frozen_fresh_digest = digest_weights({n: p for n, p in fresh if not p.requires_grad})

        self.batch_size = job.batch_size or model.batch_size
        self.step_batches = job.accumulate * host.ranks.count
        is_open = job.optimizer is origin.optimizer is Optimizer.AUTO
        self.budgets = self._find_budgets() if is_open or host.is_dry else {}
        self.optimizer, self.optimizer_reason = self._choose_optimizer(origin)
        model.network.to(host.device)
        if self.optimizer is Optimizer.ADAFACTOR_BFLOAT16:
            store_in_bfloat16(model.trained_weights())
        model.thaw()
        self.steps_per_epoch = count_steps(len(self.train), self.batch_size, self.step_batches)
        epochs = job.epochs or (None if job.max_steps else _DEFAULT_EPOCHS)
        self.steps = min(n for n in (epochs and epochs * self.steps_per_epoch, job.max_steps) if n)
        is_head_alone = job.trained_blocks == 0 and dataset.task is not Task.LANGUAGE
        own_rate = fitting.default_rate(model, self.optimizer)
        default_rate = _HEAD_LEARNING_RATE if is_head_alone else own_rate
        self.learning_rate = job.learning_rate or default_rate
        pass_tokens = origin.pass_tokens
        if pass_tokens is None:
            pass_tokens = host.ranks.share(self._choose_pass_tokens())[0]
        self.passes = Passes(self.train.tokens, pass_tokens, bool(pass_tokens) and model.can_pack())
        self.origin = origin.settled(self.steps, pass_tokens, self.optimizer)

    @property
    def has_fixed_inputs(self) -> bool:
        return self.model.settings.get("--augment") in (None, Augmentation.NONE)

    def features_identity(self) -> dict[str, Any]:
        """All that the frozen part's outputs depend on."""
        return {
            "--task": self.dataset.task.value,
            "--batch-size": self.batch_size,
            **self.model.settings,
            "the first trained layer (--freeze, --train-blocks)": self.frozen and self.frozen.name,
            "the classes": ", ".join(self.dataset.classes),
            "the number of examples": len(self.dataset.train) + len(self.dataset.validation),
            "the examples (--data)": self.dataset.digest,
            "the model's settings (--model)": self.model.digest_settings(),
            "the model's first weights (--model)": self._weights_digest,
            "the new weights that are frozen (--seed)": self._frozen_fresh_digest,
        }

    def identity(self) -> dict[str, Any]:
        """All that the result depends on."""
        return {
            "--lr": self.learning_rate,
            **({} if self.optimizer is Optimizer.ADAMW else {"--optimizer": self.optimizer.value}),
            "--seed": self.job.seed,
            "--accumulate": self.job.accumulate,
            "the number of ranks": self.host.ranks.count,
            STEPS_NAME: self.origin.first_steps,
            **self.features_identity(),
        }

    def facts(self) -> dict[str, Any]:
        """For the model's card."""
        precision = self.model.precision
        return {
            "Examples": f"{len(self.dataset.train):,} from {self.job.data.absolute().name}",
            "Planned steps": f"{self.steps:,}, or {self.steps / self.steps_per_epoch:.3g} epochs",
            "--batch-size": self.batch_size,
            "--accumulate": self.job.accumulate,
            "--optimizer": self.optimizer.value,
            "--lr": f"{self.learning_rate:.3g}",
            "--seed": self.job.seed,
            **self.model.settings,
            "--precision": precision and precision.value,
        }

    def _find_budgets(self) -> fitting.Budgets:
        """An adapter's state is small as it is, and a card's tensors leave with no writes."""
        is_short = self.host.is_one_memory and self.host.budget_bytes < math.inf
        if self.model.has_adapter or not is_short:
            return {}
        sample = self.train.batch([int(self.train.tokens.argmax())])
        rows = min(self.batch_size, len(self.train))
        sizes = fitting.measure(self.model, sample, rows)
        on_gpu = self.host.device.type == "cuda"
        return fitting.budgets_for(sizes, keeps_gradients=self.step_batches > 1, on_gpu=on_gpu)

    def _choose_optimizer(self, origin: Origin) -> fitting.Choice:
        """Ranks take the most compact that any of them needs."""
        host, asked = self.host, self.job.optimizer
        if asked is Optimizer.ADAFACTOR_BFLOAT16 and self.model.has_adapter:
            raise OptionError(f"--optimizer {asked.value} is for --full. An adapter stays float32.")
        choice = fitting.Choice(origin.optimizer if asked is Optimizer.AUTO else asked)
        if choice.optimizer is Optimizer.AUTO:
            choice = fitting.choose(self.budgets, host.budget_bytes)
        order = [one.value for one in Optimizer]
        choices = host.ranks.share([order.index(choice.optimizer.value), choice.reason])
        place, reason = max(choices)
        return fitting.Choice(Optimizer(order[place]), reason)

    def _choose_pass_tokens(self) -> int:
        if self.job.accumulate == 1 or not self.model.precision or self.frozen:
            return 0
        batch_tokens = int(self.train.tokens.max()) * self.batch_size
        return choose_pass_tokens(self.model.network, batch_tokens, self.host.budget_bytes)

    def _check_test(self) -> tuple[str, ...]:
        """What would spoil the score must not wait for the end of the run to be found."""
        if not (test := self.dataset.test):
            return ()
        notes = self.model.index(test).notes
        roles = self.seen.roles(test, self.dataset.task)
        if (is_seen := (roles == Role.TRAINED) | (roles == Role.VALIDATION)).any():
            notes += (
                "Test examples left out of the score, since they are also for training or "
                f"validation: {int(is_seen.sum()):,} of {len(test):,}, such as "
                f"{test.place(int(is_seen.argmax()))}.",
            )
        if not self.seen.is_complete:
            notes += (
                f"{self.job.model.name} has no record of what it was trained on, so there will be "
                "no test score. For one, start from the model that it was made from.",
            )
        return notes


def _load_model(job: Job, dataset: Dataset, host: Host, origin: Origin) -> Model:
    """Each task imports only its own libraries, since they come out of the budget."""
    if dataset.task is Task.IMAGES:
        from snugfit.recipes.models.images import ImageClassifier

        usual = Augmentation.CROP if job.trained_blocks is None else Augmentation.NONE
        settings = job.image_pixels, job.augmentation or usual
        return ImageClassifier(job.model, dataset, host.make_room, *settings)
    if dataset.task is Task.TEXT:
        from snugfit.recipes.models.texts import TextClassifier

        return TextClassifier(job.model, dataset, job.max_tokens)
    from snugfit.recipes.models import adapters
    from snugfit.recipes.models.language import LanguageModel

    # With --full, weights wait in their file until it is known in which type they are to be.
    with explaining(job.model, "a language model"):
        is_waiting = job.full and not adapters.base_of(job.model)
    wanted = Precision.FLOAT32 if is_waiting else None if job.full else origin.precision
    precision = host.precision(wanted)
    model = LanguageModel(job.model, job.max_tokens, precision, is_dry=host.is_dry)
    if job.full:
        model.merge()
    else:
        model.adapt(job.lora)
    return model


def _check_options(job: Job, task: Task) -> None:
    for_lora = job.lora.given + ["--precision"] * (job.precision in _LOW_PRECISIONS)
    only_for = {
        "--image-size": (job.image_pixels, {Task.IMAGES}),
        "--augment": (job.augmentation, {Task.IMAGES}),
        "--pixel-range": (job.hints.pixel_range, {Task.IMAGES}),
        "--pair-column": (job.hints.pair, {Task.TEXT, Task.LANGUAGE}),
        "--labels": (job.hints.labelling, {Task.IMAGES, Task.TEXT}),
        "--max-length": (job.max_tokens, {Task.TEXT, Task.LANGUAGE}),
        **dict.fromkeys(for_lora, (True, {Task.LANGUAGE})),
    }
    for name, (value, tasks) in only_for.items():
        if value and task not in tasks:
            raise OptionError(
                f"{name} does not apply to {task.description}, which this data is for."
            )
    if job.full and for_lora:
        raise OptionError(f"--full trains every weight with no LoRA, so leave out {for_lora[0]}.")
