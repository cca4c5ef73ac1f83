"""Hugging Face's Trainer: each batch is a step, with the update that follows it."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from snugfit.errors import OptionError
from snugfit.integrations.frameworks.marking import Marker, batch_step
from snugfit.integrations.frameworks.trainer_checkpoints import checkpoint_wrappers


def hook_trainer(trainer: Any, *, snapshots: bool) -> None:
    """Wraps methods of this one object, so a subclass's own stay in effect."""
    if trainer.args.world_size > 1 and (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):
        raise OptionError(
            "With several ranks, attach() supports DistributedDataParallel, and neither DeepSpeed "
            "nor FSDP."
        )
    wrappers = checkpoint_wrappers(trainer, snapshots=snapshots)
    marker = Marker()

    def train(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            marker.abandon(error)
            raise
        finally:
            marker.end()

    def training_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        marker.begin()
        try:
            return original(*args, **kwargs)
        except BaseException as error:  # `auto_find_batch_size` may go on from it
            marker.abandon(error)
            raise

    def prediction_step(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with batch_step():
            return original(*args, **kwargs)

    steps = {"train": train, "training_step": training_step, "prediction_step": prediction_step}
    for name, wrapper in (*wrappers.items(), *steps.items()):
        original = getattr(trainer, name)
        setattr(trainer, name, functools.wraps(original)(functools.partial(wrapper, original)))
    # It comes first, so that what other callbacks do now and then is outside the step.
    trainer.callback_handler.callbacks.insert(0, _StepEnds(marker))


class _StepEnds(TrainerCallback):
    def __init__(self, marker: Marker) -> None:
        self._marker = marker

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._marker.end()

    on_substep_end = on_step_end
