"""LoRA, through peft, which is imported only when there is an adapter."""

import dataclasses
import functools
import json
import warnings
from pathlib import Path
from typing import Any

import torch

from snugfit.errors import DataError, OptionError
from snugfit.recipes.job import Lora, Source
from snugfit.recipes.models import hub, weights
from snugfit.weights.matrix import LowRank
from snugfit.weights.tensor import linear, matrix_of

DEFAULT_RANK = 8
NAME = "default"  # peft's, for a model's only adapter


def base_of(source: Source) -> Source | None:
    """The model that an adapter belongs on, or None if `source` is no adapter."""
    if not (path := hub.locate(source.name) / hub.ADAPTER_CONFIG).exists():
        return None
    name = json.loads(path.read_bytes()).get("base_model_name_or_path") or ""
    if not name or (name.startswith((".", "/")) and not Path(name).exists()):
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


def add_adapter(network: Any, source: Source, lora: Lora) -> Any:
    from peft import LoraConfig, get_peft_model

    rank, targets = lora.rank or DEFAULT_RANK, lora.targets
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=lora.alpha or 2 * rank,
        lora_dropout=lora.dropout,
        target_modules=list(targets) or "all-linear",
    )
    names = {name.rpartition(".")[2] for name, m in network.named_modules() if _is_matrix(m)}
    if unknown := [target for target in targets if target.rpartition(".")[2] not in names]:
        raise OptionError(
            f"--lora-targets names {unknown[0]!r}, but the model has {', '.join(sorted(names))}."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which peft corrects by itself
        try:
            adapted = get_peft_model(network, config)
        except ValueError as error:
            raise OptionError(
                f"LoRA cannot be added: {str(error).rstrip('.')}. Choose --lora-targets among "
                f"{', '.join(sorted(names))}."
            ) from error
    if Path(source.name).exists():  # so that the adapter loads from any folder
        path = Path(source.name)
        config.base_model_name_or_path = str(path.resolve() if path.is_dir() else path.absolute())
    return adapted


def plain_layers(network: Any) -> dict[str, Any]:
    """Those with one ordinary LoRA on a linear layer, by their names."""
    from peft.tuners.lora import Linear

    return {
        name: layer
        for name, layer in network.get_base_model().named_modules()
        if type(layer) is Linear
        and type(layer.base_layer) is torch.nn.Linear
        and [*layer.lora_A] == layer.active_adapters == [NAME]
        and not (layer.lora_variant or layer.lora_bias[NAME])
    }


def low_rank_of(layer: Any) -> LowRank:
    return LowRank(layer.lora_A[NAME].weight, layer.lora_B[NAME].weight, layer.scaling[NAME])


def fuse(network: Any) -> None:
    """Lets the product with each frozen weight add its adapter's, where peft takes five passes."""
    for layer in plain_layers(network).values():
        layer.forward = functools.partial(_forward, layer)


def merge(network: Any) -> Any:
    """A weight that is in its file stays there, and gets the adapter's part whenever it is read."""
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    if ends[0].weight is ends[1].weight and any(hasattr(end, "base_layer") for end in ends):
        head = getattr(ends[1], "base_layer", ends[1])  # each must get only its own update
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    for layer in plain_layers(network).values():
        if matrix_of(weight := layer.base_layer.weight):
            weight.merge(low_rank_of(layer))
            layer.merged_adapters.append(NAME)
    # Otherwise peft looks for the tie by the weights' addresses, which brings them into memory.
    network.config.tie_word_embeddings = False
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(Already following|All) adapters|.*tie_word_embeddings")
        merged = network.merge_and_unload()
    ends = merged.get_input_embeddings(), merged.get_output_embeddings()
    merged.config.tie_word_embeddings = ends[0].weight is ends[1].weight
    return merged


def _forward(layer: Any, inputs: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    base, dropout = layer.base_layer, layer.lora_dropout[NAME]
    if args or kwargs or layer.disable_adapters or layer.merged or not matrix_of(base.weight):
        return type(layer).forward(layer, inputs, *args, **kwargs)
    drops = dropout.training and getattr(dropout, "p", 0)
    dropped = dropout(inputs.flatten(0, -2)) if drops else None
    return linear(inputs, base.weight, base.bias, adapter=low_rank_of(layer), dropped=dropped)


def _is_matrix(module: Any) -> bool:
    return getattr(module._parameters.get("weight"), "ndim", 0) == 2
