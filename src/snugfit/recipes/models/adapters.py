"""LoRA, through peft, which is imported only when there is an adapter."""

import dataclasses
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snugfit.errors import DataError, OptionError
from snugfit.recipes.job import Source
from snugfit.recipes.models import hub, weights

DEFAULT_RANK = 8


def base_of(source: Source) -> Source | None:
    """The model that an adapter belongs on, or None if `source` is no adapter."""
    if not (path := hub.locate(source.name) / hub.ADAPTER_CONFIG).exists():
        return None
    name = json.loads(path.read_bytes()).get("base_model_name_or_path") or ""
    if not name or (name.startswith((".", "/")) and not Path(name).is_dir()):
        raise DataError(
            f"{source.name} is an adapter for the model {name!r}, which does not exist. Correct "
            "base_model_name_or_path in its adapter_config.json."
        )
    return dataclasses.replace(source, name=name)


def load_adapter(network: Any, source: Source) -> Any:
    from peft import PeftModel

    stored, folder = weights.list_stored(source, weights.ADAPTER_FILES), hub.locate(source.name)
    with warnings.catch_warnings():
        # peft would go on without those weights.
        warnings.filterwarnings("error", ".*(missing|unexpected) adapter keys")
        adapted = PeftModel.from_pretrained(
            network, str(folder), is_trainable=True, torch_device="cpu"
        )
    weights.require_floats(source.name, stored, adapted)
    return adapted


def add_adapter(network: Any, source: Source, rank: int, targets: Sequence[str]) -> Any:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=2 * rank,
        target_modules=list(targets) or "all-linear",
    )
    names = {name.rpartition(".")[2] for name, m in network.named_modules() if _is_matrix(m)}
    if unknown := [target for target in targets if target.rpartition(".")[2] not in names]:
        raise OptionError(
            f"--lora-targets names {unknown[0]!r}, but the model has {', '.join(sorted(names))}."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft corrects by itself
        adapted = get_peft_model(network, config)
    if Path(source.name).is_dir():  # so that the adapter loads from any folder
        config.base_model_name_or_path = str(Path(source.name).resolve())
    return adapted


def _is_matrix(module: Any) -> bool:
    return getattr(module._parameters.get("weight"), "ndim", 0) == 2
