"""`snugfit.load` and `snugfit.load_tokenizer`, for a training loop of the user's own."""

import os
from typing import Any

from snugfit.errors import OptionError
from snugfit.recipes.job import Source
from snugfit.recipes.models import frozen, hub, tokens
from snugfit.recipes.models.failures import explaining
from snugfit.weights import kernels
from snugfit.weights.precision import Precision


def load(
    name_or_file: str | os.PathLike[str],
    *,
    precision: str = "auto",
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Any:
    """Returns a causal language model of transformers whose frozen weights stay in their file.

    It takes a name on the hub, a folder or a GGUF file. An adapter, or the folder of a run, gives a
    model of peft. `precision` is that of the products with those weights: "float32", "bfloat16",
    "int8", or "auto" for the fastest on this processor. The model's `precision` names the choice.
    """
    if precision not in (names := [one.value for one in Precision]):
        raise OptionError(f"precision must be one of {', '.join(names)}, not {precision!r}.")
    chosen = kernels.choose(Precision(precision))
    source = Source(hub.model_in(os.fspath(name_or_file)), trust_remote_code, allow_pickle)
    network = frozen.load_language_model(source, chosen)
    network.precision = chosen.value
    if hub.gguf_file(network.name_or_path):
        tokens.add_end_tokens(network, tokens.load_tokenizer(source))
    return network


def load_tokenizer(name_or_file: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Any:
    """The tokenizer of whatever `load` takes, with its chat template."""
    source = Source(hub.model_in(os.fspath(name_or_file)), trust_remote_code)
    with explaining(source, "a tokenizer"):
        return tokens.load_tokenizer(source)
