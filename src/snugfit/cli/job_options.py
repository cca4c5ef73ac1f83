"""The options that `train` and `plan` share."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from snugfit.cli.options import (
    BatchSize,
    FileOptions,
    MaxLength,
    MeaningOptions,
    ModelOptions,
    Products,
    Seed,
    positive,
)
from snugfit.recipes.job import Augmentation, Job, Lora, Optimizer
from snugfit.weights.precision import Precision


def _count(help: str, least: int = 1) -> object:
    return Option(min=least, metavar="N", help=help)


def _number(help: str) -> object:
    return Option(callback=positive, metavar="X", help=help)


def _share(value: float) -> float:
    if not 0 <= value < 1:
        raise BadParameter("it must be at least 0, and under 1")
    return value


@dataclass(frozen=True)
class JobOptions:
    data: Annotated[
        Path, Option(metavar="PATH", help="Class folders, tables, chats or plain text.")
    ]
    epochs: Annotated[int | None, _count("[default: 3, or as --max-steps needs]")] = None
    max_steps: Annotated[int | None, _count("Stop after this many.")] = None
    max_minutes: Annotated[
        float | None, _number("Stop after this long. The same command goes on.")
    ] = None
    batch_size: BatchSize = None
    accumulate: Annotated[int, _count("Batches in a step.")] = 1
    lr: Annotated[float | None, _number("The peak learning rate. [default: by the model]")] = None
    optimizer: Annotated[
        Optimizer, Option(help="auto takes the first of these that needs no writes in the budget.")
    ] = Optimizer.AUTO
    seed: Seed = 0
    freeze: Annotated[bool, Option("--freeze", help="Keep the backbone fixed.")] = False
    train_blocks: Annotated[int | None, _count("Freeze all but the last N blocks.", 0)] = None
    no_cache: Annotated[
        bool, Option("--no-cache", help="Compute the frozen part's outputs in every epoch.")
    ] = False
    image_size: Annotated[int | None, _count("Pixels a side. [default: the model's]", 8)] = None
    augment: Annotated[
        Augmentation | None, Option(help="flip crops too. [default: crop, or none with --freeze]")
    ] = None
    max_length: MaxLength = None
    lora_rank: Annotated[int | None, _count("Of a language model's adapter. [default: 8]")] = None
    lora_alpha: Annotated[
        int | None, _count("It scales by this over the rank. [default: twice the rank]")
    ] = None
    lora_dropout: Annotated[
        float, Option(callback=_share, metavar="X", help="Of the adapter's inputs.")
    ] = 0.0
    lora_targets: Annotated[
        str | None, Option(metavar="NAMES", help="Such as q_proj,v_proj. [default: all linear]")
    ] = None
    full: Annotated[bool, Option("--full", help="Train a language model with no LoRA.")] = False
    precision: Products = Precision.AUTO
    patience: Annotated[
        int | None, _count("Stop early after so many evaluations with no gain.")
    ] = None
    eval_steps: Annotated[
        int | None, _count("Evaluate every so many. [default: each epoch, up to 10 times]")
    ] = None
    save_minutes: Annotated[
        float | None, _number("Save a snapshot this often. [default: 10, if the drive can bear it]")
    ] = None
    save_steps: Annotated[int | None, _count("Save one every so many too.")] = None
    restart: Annotated[bool, Option("--restart", help="Start over, despite snapshots.")] = False

    def job(
        self, model: ModelOptions, files: FileOptions, meaning: MeaningOptions, out: Path
    ) -> Job:
        return Job(
            model=model.source,
            data=self.data,
            out=out,
            task=meaning.task,
            hints=meaning.add_to(files.hints),
            epochs=self.epochs,
            max_steps=self.max_steps,
            max_seconds=60 * (self.max_minutes or math.inf),
            batch_size=self.batch_size,
            accumulate=self.accumulate,
            learning_rate=self.lr,
            optimizer=self.optimizer,
            seed=self.seed,
            eval_steps=self.eval_steps,
            image_pixels=self.image_size,
            augmentation=self.augment,
            max_tokens=self.max_length,
            patience=self.patience,
            lora=Lora(
                rank=self.lora_rank,
                alpha=self.lora_alpha,
                dropout=self.lora_dropout,
                targets=tuple((self.lora_targets or "").replace(",", " ").split()),
            ),
            precision=self.precision,
            full=self.full,
            trained_blocks=(self.train_blocks or 0) if self.freeze else self.train_blocks,
            cache=not self.no_cache,
            resumable=True,
            restart=self.restart,
            save_steps=self.save_steps,
            save_seconds=self.save_minutes and 60 * self.save_minutes,
        )
