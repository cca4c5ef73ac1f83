"""Writes a model, or its adapter alone, as a GGUF file. It holds a few rows at a time."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from snugfit.errors import DataError
from snugfit.units import MIB
from snugfit.weights.gguf.families import Family, family_of
from snugfit.weights.gguf.header import Header
from snugfit.weights.gguf.settings import ROPE_TENSORS, describe_config, head_width, query_factor
from snugfit.weights.gguf.vocabulary import describe_tokenizer
from snugfit.weights.matrix import LowRank, Matrix
from snugfit.weights.tensor import matrix_of, pieces_of

# Rounding to 8 bits must keep this share of what an adapter has added to a matrix.
_KEPT_SHARE = 0.97

_COPIED_BYTES = 4 * MIB
_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}

# A model that also sees has its language part under this name, and only that is written.
_LANGUAGE, _SEEING = "language_model.", ("vision_tower", "multi_modal_projector")


class _Tensor(NamedTuple):
    shape: Sequence[int]
    type: Type
    chunks: Callable[[], Iterator[Any]]  # its bytes


@dataclasses.dataclass(frozen=True)
class Draft:
    """All is checked before any of it is written."""

    family: Family
    metadata: dict[str, Any]
    tensors: dict[str, _Tensor]
    kinds: Mapping[str, tuple[Kind, Kind | None]] = dataclasses.field(default_factory=dict)

    @property
    def types(self) -> list[str]:
        """Those of its matrices, the most used first."""
        counts = collections.Counter[str]()
        for tensor in self.tensors.values():
            counts[tensor.type.name] += math.prod(tensor.shape) * (len(tensor.shape) > 1)
        return [name for name, count in counts.most_common() if count]

    def write(self, path: Path) -> None:
        writer = gguf.GGUFWriter(path, self.family.name)
        for key, value in self.metadata.items():
            if key != "general.architecture" and value != []:
                writer.add_key_value(key, value, *self.kinds.get(key) or _kinds_of(value))
        for name, (shape, kind, _) in self.tensors.items():
            size_bytes = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size_bytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            assert writer.fout
            for tensor in self.tensors.values():
                writer.write_padding(file := writer.fout[0], file.tell())
                file.writelines(tensor.chunks())
            writer.write_padding(file, file.tell())
        finally:
            writer.close()


def draft_model(
    network: Any, tokenizer: Any, name: str, source: Header | None, wanted: Type | None
) -> Draft:
    """What was read from the GGUF file `source`, and has not changed, is copied as it is.

    With no `wanted` type, a matrix gets 8 bits, or 16 where those would lose what was learned.
    """
    config, family = _describe(network, name)
    if source:
        stale = ("general.file_type", "general.alignment", "general.size_label", "split.")
        metadata = {k: v for k, v in source.metadata.items() if not k.startswith(stale)}
        tensors = {k: _copied(v) for k, v in source.tensors.items() if k in ROPE_TENSORS}
    else:
        metadata, rope_tensors = describe_config(config, family)
        metadata |= {"general.type": "model"}
        metadata |= describe_tokenizer(
            tokenizer, network.get_input_embeddings().num_embeddings, name
        )
        tensors = {key: _encoded(value, Type.F32) for key, value in rope_tensors.items()}
    if isinstance(template := tokenizer.chat_template, dict):
        template = template.get("default")
    metadata |= {"tokenizer.chat_template": template} if template else {}
    is_tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    for own, weight in network.named_parameters(remove_duplicate=False):
        stored = _stored_name(own, family)
        if not stored or (is_tied and stored == "output.weight" and family.name != "phi2"):
            continue
        if (
            (matrix := matrix_of(weight.detach()))
            and source
            and not matrix.update
            and wanted is None
        ):
            tensors[stored] = _copied(matrix)
        else:
            change = _change_for(stored, config, family)
            tensors[stored] = _encoded(weight.detach(), _type_for(weight.detach(), wanted), *change)
    if not is_tied and family.is_gemma:
        raise DataError("llama.cpp cannot run a Gemma whose head differs from its embedding.")
    draft = Draft(family, metadata, tensors, source.kinds if source else {})
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    known = vars(gguf.LlamaFileType)
    names = (f"{all}_{draft.types[0]}{mix}" for all in ("ALL", "MOSTLY") for mix in ("", "_M"))
    metadata["general.file_type"] = next((int(known[n]) for n in names if n in known), 1)
    return draft


def draft_adapter(network: Any, name: str, adapters: Mapping[str, LowRank], alpha: float) -> Draft:
    """`adapters` are by the names of the weights that they add to."""
    (config, family), tensors = _describe(network, name), {}
    for own, (down, up, scaling) in adapters.items():
        if stored := _stored_name(own, family):
            head_rows, _, factor = _change_for(stored, config, family)
            factor *= scaling * len(down) / alpha  # llama.cpp scales by alpha over the rank
            tensors[f"{stored}.lora_a"] = _encoded(down.detach(), Type.F32)
            tensors[f"{stored}.lora_b"] = _encoded(up.detach(), Type.F32, head_rows, 0, factor)
    metadata = {"general.type": "adapter", "general.name": name, "adapter.type": "lora"}
    return Draft(family, metadata | {"adapter.lora.alpha": float(alpha)}, tensors)


def _describe(network: Any, name: str) -> tuple[Any, Family]:
    config = network.config.get_text_config()
    return config, family_of(config.model_type, name)


def _stored_name(own: str, family: Family) -> str | None:
    if any(part in own for part in _SEEING):
        return None
    if not (stored := family.stored_name(own.replace(_LANGUAGE, ""))):
        raise DataError(f"llama.cpp has no place for {own} in a {family.name} model.")
    return stored


def _change_for(stored: str, config: Any, family: Family) -> tuple[int, int, float]:
    """The rows of a head to interleave, what to add, and then what to multiply by."""
    scaled = ".attn_q_norm." if family.name == "gemma3" else ".attn_q."
    return (
        head_width(config) * family.is_interleaved(stored),
        family.has_one_added(stored),
        query_factor(config, family) if scaled in stored else 1,
    )


def _type_for(weight: torch.Tensor, wanted: Type | None) -> Type:
    if weight.ndim == 1:
        return Type.F32
    kind = Type.Q8_0 if wanted is None else wanted
    is_lost = wanted is None and (matrix := matrix_of(weight)) and _is_lost_in_8_bits(matrix)
    return Type.F16 if is_lost or weight.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind


def _is_lost_in_8_bits(matrix: Matrix) -> bool:
    """Quantized weights lie on a grid, and a small update would round back to it."""
    if not matrix.update:
        return False
    after, before = (
        next(one.pieces()).numpy() for one in (matrix, dataclasses.replace(matrix, update=None))
    )
    update = (after - before).astype(np.float64)
    rounded = [gguf.dequantize(gguf.quantize(one, Type.Q8_0), Type.Q8_0) for one in (after, before)]
    return bool(((rounded[0] - rounded[1]) * update).sum() < _KEPT_SHARE * (update**2).sum())


def _copied(matrix: Matrix) -> _Tensor:
    def chunks() -> Iterator[Any]:
        for start in range(0, matrix.extent.size_bytes, _COPIED_BYTES):
            yield matrix.extent.part(start, start + _COPIED_BYTES).read().numpy().data

    return _Tensor(matrix.shape, Type(matrix.encoding.number), chunks)


def _encoded(
    weight: torch.Tensor, kind: Type, head_rows: int = 0, addend: int = 0, factor: float = 1
) -> _Tensor:
    def chunks() -> Iterator[Any]:
        for piece in pieces_of(weight, head_rows or 1):
            values = piece.float().numpy()
            if head_rows:
                halves = values.reshape(-1, 2, head_rows // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            if addend or factor != 1:
                values = (values + np.float32(addend)) * np.float32(factor)
            if kind is Type.Q8_0:
                yield gguf.quantize(values, kind).data
            else:  # torch rounds alike, and is faster
                rounded = torch.from_numpy(values).to(_FLOATS[kind])
                yield rounded.contiguous().view(torch.uint8).numpy().data

    return _Tensor(tuple(weight.shape), kind, chunks)


def _kinds_of(value: Any) -> tuple[Kind, Kind | None]:
    if isinstance(value, list):
        return Kind.ARRAY, Kind.get_type(value[0])
    return Kind.UINT32 if type(value) is int else Kind.get_type(value), None
