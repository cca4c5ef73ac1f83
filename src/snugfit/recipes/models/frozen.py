"""Loads a causal language model whose matrices stay in their files."""

import contextlib
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.recipes.job import Source
from snugfit.recipes.models import adapters, hub, loading, weights
from snugfit.recipes.models.failures import explaining
from snugfit.weights.matrix import Matrix
from snugfit.weights.precision import Precision
from snugfit.weights.safetensors_files import read_tensors
from snugfit.weights.tensor import frozen

_ROLE = "a language model"

_Tensors = dict[str, Matrix | torch.Tensor]


def load_language_model(source: Source, precision: Precision | None) -> Any:
    """With any adapter on it. With no precision, its weights are float32 tensors that can learn."""
    with explaining(source, _ROLE):
        base = adapters.base_of(source)
        with explaining(base or source, _ROLE):
            network = _load_base(base or source, precision)
        return adapters.load_adapter(network, source) if base else network


def _load_base(source: Source, precision: Precision | None) -> Any:
    if path := hub.gguf_file(source.name):
        from snugfit.weights.gguf.reading import read_model

        return _assemble(source, *read_model(path), precision, [])
    fields = loading.read_config(source, takes_four_bits=True)
    stored = loading.list_weights(source, fields)
    paths = sorted({tensor.path for tensor in stored})
    is_pickle = any(path.suffix != ".safetensors" for path in paths)
    if is_pickle or not (precision or weights.is_four_bit(fields)):
        network, _ = loading.load_network(transformers.AutoModelForCausalLM, source)
        return network.requires_grad_(not precision)

    trust = {"trust_remote_code": source.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(source.name, **trust)
    vars(config).pop("quantization_config", None)
    tensors = read_tensors(paths)
    four_bit = tuple(k for k, v in tensors.items() if isinstance(v, Matrix) and v.scales)
    others = [tensor for tensor in stored if not tensor.name.startswith(four_bit)]
    network = _assemble(source, config, tensors, precision, others)
    with contextlib.suppress(OSError):  # it has none
        folder = hub.locate(source.name)
        network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return network


def _assemble(
    source: Source,
    config: Any,
    tensors: _Tensors,
    precision: Precision | None,
    floats: list[weights.Stored],
) -> Any:
    """`floats` is what must not be quantized."""
    config.name_or_path = source.name
    with torch.device("meta"):  # only to learn its class, which may be the model's own code
        outline = transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=source.trust_remote_code, dtype=torch.float32
        )
    weights.require_floats(source.name, floats, outline)
    state = {
        name: (frozen(tensor, precision) if precision else tensor.decode())
        if isinstance(tensor, Matrix)
        else tensor
        for name, tensor in tensors.items()
    }
    network, outcome = type(outline).from_pretrained(
        None, config=outline.config, state_dict=state, **loading.LOADING_OPTIONS
    )
    loading.require_whole(source, network, outcome)
    is_file = Path(source.name).is_file()
    name = str(Path(source.name).absolute()) if is_file else source.name
    network.name_or_path = network.config.name_or_path = name
    return network.requires_grad_(not precision)
