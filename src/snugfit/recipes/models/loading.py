"""`from_pretrained`, with no code or pickle of the model's own unless that is asked for."""

import contextlib
import os
import pickle
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from snugfit.errors import DataError, SnugfitError
from snugfit.recipes.job import Source

# What transformers, peft and the hub's client raise for a model that is absent or malformed.
_FAILURES = (
    *(OSError, ValueError, KeyError, TypeError, ImportError, RuntimeError),
    *(SafetensorError, pickle.UnpicklingError),
)

_MOST_REASON_CHARACTERS = 500


def load_network(
    auto_class: Any, source: Source, classes: Sequence[str] | None = None
) -> tuple[Any, frozenset[str]]:
    """With `classes`, it gets a head for them. Also returns the keys that it did not load."""
    # Otherwise transformers asks the hub to convert a pickle, and waits for that.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    if has_file(source.name, "adapter_config.json"):
        raise DataError(f"{source.name} is an adapter. Merge it first, with `snugfit export`.")
    head = classes and {
        "id2label": dict(enumerate(classes)),
        "label2id": {label: index for index, label in enumerate(classes)},
        "problem_type": "single_label_classification",
        "ignore_mismatched_sizes": True,
    }
    network, loading = auto_class.from_pretrained(
        source.name,
        dtype=torch.float32,
        output_loading_info=True,
        trust_remote_code=source.trust_remote_code,
        use_safetensors=None if source.allow_pickle else True,
        **(head or {}),
    )
    fresh_keys = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if len(fresh_keys) > len(network.state_dict()) / 2:
        raise DataError(f"The weights of {source.name} do not fit its config.json.")
    return network, frozenset(fresh_keys)


def has_file(name: str, file: str) -> bool:
    """In a model's folder, or in its repository on the hub."""
    from transformers.utils.hub import cached_file

    if Path(name).is_dir():
        return Path(name, file).exists()
    try:
        return bool(cached_file(name, file))
    except OSError:
        return False


@contextlib.contextmanager
def explaining(source: Source, role: str) -> Iterator[None]:
    """`role` is such as "an image classifier"."""
    name = source.name
    if Path(name).is_file():
        raise DataError(f"{name} is a file. Give the folder that has the model's config.json.")
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise DataError(f"The model folder {name} does not exist.")
    try:
        yield
    except SnugfitError:
        raise
    except _FAILURES as error:
        if isinstance(cause := error.__cause__ or error.__context__, SnugfitError):
            raise cause from None
        raise DataError(_explain(source, role, str(error).strip())) from error


def _explain(source: Source, role: str, reason: str) -> str:
    name = source.name
    if "trust_remote_code" in reason and not source.trust_remote_code:
        return f"{name} needs to run code of its own. If you trust it, pass --trust-remote-code."
    pickles = "pytorch_model.bin", "pytorch_model.bin.index.json"
    if "safetensors" in reason and not source.allow_pickle:
        if any(Path(name, file).exists() for file in pickles):
            return f"{name} has its weights as a pickle. If you trust it, pass --allow-pickle."
        if not Path(name).is_dir():
            return f"{name} has no safetensors weights. If you trust it, pass --allow-pickle."
    if reason.startswith("Unrecognized configuration class"):
        reason = "its architecture is not one. Check --model and --task."
    if not Path(name).is_dir() and re.search("couldn't connect|not a local folder|Repo id", reason):
        return f"{name} is not a folder, and the model hub does not have it or is out of reach."
    first_paragraph = reason.partition("\n\n")[0]
    shortened = textwrap.shorten(first_paragraph, _MOST_REASON_CHARACTERS, placeholder=" ...")
    return f"{name} cannot be loaded as {role}: {shortened}"
