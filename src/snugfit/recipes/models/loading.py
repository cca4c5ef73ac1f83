"""`from_pretrained`, for weights that are whole, and with no code or pickle unless asked for."""

import json
import os
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.errors import DataError
from snugfit.recipes.job import Source
from snugfit.recipes.models import hub, weights

LOADING_OPTIONS = {
    "dtype": torch.float32,
    "output_loading_info": True,
    "ignore_mismatched_sizes": True,  # `require_whole` judges them
    "use_kernels": False,  # on a GPU it would fetch code from the hub
}


def load_network(
    auto_class: Any, source: Source, head: dict[str, Any] | None = None
) -> tuple[Any, frozenset[str]]:
    """With `head_settings`, it gets such a head. Also returns the keys of it that are new."""
    # Otherwise transformers asks the hub to convert a pickle, and waits for that.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    stored = list_weights(source, read_config(source))
    network, loading = auto_class.from_pretrained(
        source.name,
        trust_remote_code=source.trust_remote_code,
        use_safetensors=None if source.allow_pickle else True,
        **LOADING_OPTIONS,
        **head or {},
    )
    weights.require_floats(source.name, stored, network)
    return network, require_whole(source, network, loading, head["num_labels"] if head else 0)


def list_weights(source: Source, config: dict[str, Any]) -> list[weights.Stored]:
    own_file = config.get("transformers_weights")
    names = weights.FileNames((own_file,), ()) if own_file else weights.MODEL_FILES
    return weights.list_stored(source, names)


def require_whole(
    source: Source, network: Any, loading: dict[str, Any], new_outputs: int = 0
) -> frozenset[str]:
    """Judges what transformers says of a loading. Returns the keys of a head that are new."""
    output = output_keys(network, new_outputs) if new_outputs else set()
    for key, found, wanted in sorted(loading["mismatched_keys"]):
        if key not in output or found[1:] != wanted[1:]:
            raise DataError(
                f"The weights of {source.name} do not fit its config.json: {key} has the shape "
                f"{list(found)}, not {list(wanted)}. Take both from the same model."
            )
    may_be_new = output | _head_keys(network) if new_outputs else set()
    _require_present(source.name, network, set(loading["missing_keys"]) - may_be_new)
    mismatched = (key for key, *_ in loading["mismatched_keys"])
    return frozenset({*loading["missing_keys"], *mismatched})


def head_settings(classes: Sequence[str], problem_type: str) -> dict[str, Any]:
    return {
        "num_labels": len(classes),  # or timm's models keep their own, and drop the names
        "id2label": dict(enumerate(classes)),
        "label2id": {label: index for index, label in enumerate(classes)},
        "problem_type": problem_type,
    }


def read_config(source: Source, *, takes_four_bits: bool = False) -> dict[str, Any]:
    """Of a model that can be loaded. It comes before any weights are fetched."""
    if (folder := hub.locate(source.name)).is_file():
        raise DataError(f"{source.name} is a GGUF file, which serves only as a language model.")
    if (folder / hub.ADAPTER_CONFIG).exists():
        raise DataError(f"{source.name} is an adapter. Merge it first, with `snugfit export`.")
    if not (folder / hub.CONFIG).exists():
        raise DataError(f"{source.name} has no {hub.CONFIG}, so it is no model for transformers.")
    config = dict(json.loads((folder / hub.CONFIG).read_bytes()))
    if not (takes_four_bits and weights.is_four_bit(config)):
        weights.refuse_quantized(source.name, config)
    return config


def output_keys(network: Any, count: int) -> set[str]:
    """Of the layers that give the logits. Some networks end in two."""
    backbone = set() if network.base_model is network else set(network.base_model.modules())
    layers = [(name, m) for name, m in network.named_modules() if m._parameters]
    return {
        f"{name}.{key}"
        for name, layer in layers
        for key, weight in layer.named_parameters(recurse=False)
        if weight.shape[:1] == (count,) and (layer not in backbone or layer is layers[-1][1])
    }


def _head_keys(network: Any) -> set[str]:
    """What a checkpoint for another task may lack: all beyond the backbone, and its pooler."""
    prefix = "" if network.base_model is network else f"{network.base_model_prefix}."
    return {key for key in network.state_dict() if not key.startswith(prefix) or "pooler." in key}


def _require_present(name: str, network: Any, missing: set[str]) -> None:
    """An integer buffer, such as a table of positions, is made by the model's own code."""
    state = network.state_dict()
    if lacking := sorted(key for key in missing if state[key].is_floating_point()):
        more = f" and {len(lacking) - 1} more" if lacking[1:] else ""
        raise DataError(
            f"{name} has no weights for {lacking[0]}{more}, which a {type(network).__name__} "
            "needs, so they would be random. Check that it is a model for this task, and that "
            "its files are complete."
        )
