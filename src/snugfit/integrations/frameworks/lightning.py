"""Lightning, through its public hooks: a callback for the steps, and a `CheckpointIO`.

`lightning.pytorch` and `pytorch_lightning` are separate copies of the same classes. So the two
here get their bases when a trainer is attached, from its own package.
"""

import importlib
from pathlib import Path
from typing import Any

from snugfit.errors import OptionError
from snugfit.integrations.frameworks import lightning_files
from snugfit.integrations.frameworks.marking import Marker
from snugfit.integrations.frameworks.packing import free_unwanted, save_plain
from snugfit.integrations.frameworks.pointers import read_pointer
from snugfit.integrations.frameworks.turns import turn_in
from snugfit.integrations.frameworks.unpacking import unpack_at_end
from snugfit.system import durable


def hook_lightning(trainer: Any, package: str, *, snapshots: bool) -> None:
    lightning, strategy = importlib.import_module(package), trainer.strategy
    _require_own_process(strategy, lightning.strategies)
    plain, files = strategy.checkpoint_io, None
    if type(plain) is lightning.plugins.TorchCheckpointIO:
        kind = type("SnugfitCheckpointIO", (_Files, lightning.plugins.CheckpointIO), {})
        files = strategy.checkpoint_io = kind(trainer, plain, snapshots=snapshots)
    elif snapshots:
        raise OptionError(
            f"This trainer writes its checkpoints with {type(plain).__name__}. Remove that plugin, "
            "or pass snapshots=False."
        )
    # It comes first, so that what other callbacks do after a batch is outside the step.
    trainer.callbacks.insert(0, type("SnugfitCallback", (_Hooks, lightning.Callback), {})(files))


def _require_own_process(strategy: Any, strategies: Any) -> None:
    """Each rank needs a process that has run the script, and knows how many share the machine."""
    if isinstance(strategy, strategies.SingleDeviceStrategy):
        return
    is_ddp = isinstance(strategy, strategies.DDPStrategy)
    if not is_ddp or isinstance(strategy, strategies.DeepSpeedStrategy):
        raise OptionError(
            f"attach() supports a single device and DDP, not a {type(strategy).__name__}."
        )
    forks = isinstance(strategy.launcher, strategies.launchers._MultiProcessingLauncher)
    if forks or not strategy.cluster_environment.creates_processes_externally:
        raise OptionError(
            "attach() cannot give a budget to ranks that Lightning starts. Start them with "
            'torchrun and strategy="ddp", or pass devices=1 and no strategy for one process.'
        )


class _Files:
    """Writes local files durably, and with `snapshots` packs those that `ModelCheckpoint` rotates.

    Only the first rank saves and removes.
    """

    def __init__(self, trainer: Any, plain: Any, *, snapshots: bool) -> None:
        self._trainer, self._plain, self._snapshots = trainer, plain, snapshots
        # A run's own pickles are trusted. Once it has loaded one, it goes by that load's choice.
        self._weights_only: bool | None = False
        self._last_packed: Path | None = None

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None or not (file := _local(path)):
            self._plain.save_checkpoint(checkpoint, path, storage_options)
            return
        durable.make_directory(file.parent)
        with turn_in(file.parent):
            replaces = file.exists()
            if self._snapshots and self._is_rotated(path):
                lightning_files.save_packed(checkpoint, file)
                self._last_packed = file
            else:
                save_plain(checkpoint, file)
            if replaces:
                free_unwanted(file.parent)

    def load_checkpoint(self, path: str | Path, *args: Any, **kwargs: Any) -> Any:
        self._weights_only = kwargs.get("weights_only")
        if (file := _local(path)) and (pointer := read_pointer(file)):
            return lightning_files.load_packed(file, pointer, self._weights_only)
        return self._plain.load_checkpoint(path, *args, **kwargs)

    def remove_checkpoint(self, path: str | Path) -> None:
        self._plain.remove_checkpoint(path)
        if file := _local(path):
            free_unwanted(file.parent)

    def unpack_best_and_last(self) -> None:
        """`load_from_checkpoint` and loggers that upload read these files by themselves."""
        callbacks = self._trainer.checkpoint_callbacks
        monitors = [each for each in callbacks if getattr(each, "monitor", None)]
        paths = [
            *(getattr(each, "best_model_path", None) for each in monitors or callbacks),
            *(getattr(each, "last_model_path", None) for each in callbacks),
            self._last_packed,
        ]
        for file in filter(None, map(_local, filter(None, paths))):
            unpack_at_end(file, self._weights_only)
            free_unwanted(file.parent)

    def _is_rotated(self, path: str | Path) -> bool:
        """`ModelCheckpoint` notes a path before it saves there, since that is part of its state."""
        return any(
            str(path) in getattr(each, "best_k_models", ())
            or str(path) in (getattr(each, f"{kind}_model_path", None) for kind in ("best", "last"))
            for each in self._trainer.checkpoint_callbacks
        )


class _Hooks:
    def __init__(self, files: _Files | None) -> None:
        self._marker, self._files = Marker(), files

    def _begin(self, *args: Any, **kwargs: Any) -> None:
        self._marker.begin()

    def _end(self, *args: Any, **kwargs: Any) -> None:
        self._marker.end()

    on_train_batch_start = on_validation_batch_start = _begin
    on_test_batch_start = on_predict_batch_start = _begin
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end
    on_train_epoch_end = teardown = _end  # after a batch that the module has skipped

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._marker.abandon(exception)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._files:
            if trainer.is_global_zero:
                self._files.unpack_best_and_last()
            trainer.strategy.barrier()  # any rank may now read them


def _local(path: str | Path) -> Path | None:
    text = str(path).removeprefix("file://")
    return None if "://" in text else Path(text).expanduser().absolute()
