"""A model's stored weights, and the checks that they can be loaded as plain floats."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from snugfit.errors import BudgetError, DataError
from snugfit.recipes.job import Source
from snugfit.recipes.models import hub

# As transformers, compressed-tensors and MLX name it.
_QUANTIZATION_KEYS = "quantization_config", "compression_config", "quantization"
_FLOATS = {"F64", "F32", "F16", "BF16", "float64", "float32", "float16", "bfloat16"}
_UNQUANTIZED = (
    "Use the model that it was made from, in float32, bfloat16 or float16. A language model may "
    "also be a GGUF file, or in bitsandbytes' four bits."
)
_LFS_POINTER = b"version https://git-lfs"


class FileNames(NamedTuple):
    safetensors: tuple[str, ...]
    pickles: tuple[str, ...]


MODEL_FILES = FileNames(
    ("model.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
ADAPTER_FILES = FileNames(("adapter_model.safetensors",), ("adapter_model.bin",))


class Stored(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path


def is_four_bit(config: dict[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, dict) and bool(settings.get("load_in_4bit"))


def refuse_quantized(name: str, config: Any) -> None:
    """transformers would ignore a method that it does not know, and cannot train most others."""
    if not isinstance(config, dict):
        return
    if key := next((key for key in _QUANTIZATION_KEYS if config.get(key)), None):
        raise DataError(
            f"{name} is quantized{_method(config[key])}, as the {key} in its config.json says, "
            f"and snugfit cannot load such weights. {_UNQUANTIZED}"
        )
    for part in config.values():
        refuse_quantized(name, part)


def list_stored(source: Source, names: FileNames) -> list[Stored]:
    """Fetches the weights, and reads only what describes them."""
    return [stored for path in _fetch(source, names) for stored in _describe(path)]


def require_floats(name: str, stored: list[Stored], network: Any) -> None:
    """Loading casts integers and 8-bit floats as they are, without the scales that go with them.

    Names change on loading, so a weight is told from an index or a mask by its ending and shape.
    """
    weights = {(_ending(key), tuple(p.shape)) for key, p in network.named_parameters()}
    for key, dtype, shape, _ in stored:
        is_weight = _ending(key) == "weight" or (_ending(key), shape) in weights
        if dtype not in _FLOATS and (is_weight or dtype.lower().startswith("f")):
            raise DataError(
                f"{name} stores {key} as {dtype}, so it is quantized or damaged, and snugfit "
                f"cannot load it. {_UNQUANTIZED}"
            )


def _ending(key: str) -> str:
    return key.rpartition(".")[2]


def _method(settings: Any) -> str:
    if not isinstance(settings, dict):
        return ""
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else None)
    return f" with {method}" if method else ""


def _fetch(source: Source, names: FileNames) -> list[Path]:
    name = source.name
    file = hub.first_offered(name, names.safetensors + names.pickles * source.allow_pickle)
    if not file and not source.allow_pickle and hub.first_offered(name, names.pickles):
        raise DataError(
            f"{name} has its weights as a pickle. If you trust it, pass --allow-pickle."
        )
    if not file:
        raise DataError(
            f"{name} has no {names.safetensors[0]}. snugfit needs a model's weights as "
            "transformers saves them, or a GGUF file by its own name. It does not read ONNX."
        )
    if not file.endswith(".json"):
        return [_require(name, file)]
    shards = json.loads(_require(name, file).read_bytes())["weight_map"].values()
    return [_require(name, shard) for shard in sorted(set(shards))]


def _require(name: str, file: str) -> Path:
    if not (path := hub.fetch(name, file)):
        raise DataError(
            f"{name} lacks {file}, which has some of its weights. Copy all of it again."
        )
    return path


def _describe(path: Path) -> Iterator[Stored]:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise DataError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in its folder.")
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "numpy") as tensors:
                for key in tensors.keys():  # noqa: SIM118
                    part = tensors.get_slice(key)
                    yield Stored(key, part.get_dtype(), tuple(part.get_shape()), path)
        else:
            for key, tensor in torch.load(path, "meta", weights_only=True).items():
                dtype = str(tensor.dtype).removeprefix("torch.")
                yield Stored(key, dtype, tuple(tensor.shape), path)
    except BudgetError:
        raise
    except (SafetensorError, EOFError, RuntimeError) as error:
        raise DataError(
            f"{path} is cut short or damaged, at {path.stat().st_size:,} bytes. Delete "
            f"{path.resolve() if path.is_symlink() else 'it'}, and fetch or copy it again."
        ) from error
