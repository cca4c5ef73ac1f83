"""A model's configuration, to and from a GGUF file's metadata."""

import math
from typing import Any, NamedTuple

import torch
import transformers

from snugfit.errors import DataError
from snugfit.weights.gguf.families import Family
from snugfit.weights.gguf.header import Header

# Keys are without the architecture's name in front.
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
}
_CAPS = "attn_logit_softcapping", "final_logit_softcapping"
_YARN = {"factor": "factor", "original_context_length": "original_max_position_embeddings"}
_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_PLAIN_YARN |= dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim"), False)

# What llama.cpp cannot be told, and so must be as it assumes.
_ASSUMED = "hidden_act", "hidden_activation", "layer_types", "use_bidirectional_attention"

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"


class Settings(NamedTuple):
    metadata: dict[str, Any]
    rope_tensors: dict[str, torch.Tensor]


def read_config(header: Header, family: Family) -> Any:
    prefix = f"{family.name}."
    for key in (*_SIZES, _epsilon(family)[0]):
        header.require(prefix + key)
    own = {k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)}
    if "token_embd.weight" not in header.tensors:
        raise DataError(f"{header.path} has no token_embd.weight, so it is no whole model.")
    tensors = header.tensors
    rope_tensors = {name: tensors[name].decode() for name in ROPE_TENSORS if name in tensors}
    fields = _fields(Settings(own, rope_tensors), family) | {
        "vocab_size": tensors["token_embd.weight"].rows,
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    for field, module in (("attention_bias", "attn_output"), ("mlp_bias", "ffn_down")):
        if f"blk.0.{module}.bias" in tensors and family.name != "phi2":
            fields[field] = True
    for role, stored in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        fields[f"{role}_token_id"] = header.metadata.get(f"tokenizer.ggml.{stored}_token_id")
    return transformers.AutoConfig.for_model(family.model_types[0], **fields)


def describe_config(config: Any, family: Family) -> Settings:
    """Raises `DataError` if llama.cpp would compute something else from it."""
    width = head_width(config)
    own = {key: getattr(config, field) for key, field in _SIZES.items()}
    own["attention.head_count_kv"] = config.num_key_value_heads
    own["attention.key_length"] = own["attention.value_length"] = width
    own[_epsilon(family)[0]] = float(getattr(config, _epsilon(family)[1]))
    own |= {cap: float(getattr(config, cap)) for cap in _CAPS if getattr(config, cap, None)}
    if family.name in ("gemma2", "gemma3", "phi3"):
        own["attention.sliding_window"] = config.sliding_window or 0
    if config.model_type in ("mistral", "phi3") and config.sliding_window:
        # llama.cpp ignores their window, which makes no difference up to its length.
        own["context_length"] = min(own["context_length"], config.sliding_window)
    rope = config.rope_parameters
    if "full_attention" in rope:
        own["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    own["rope.freq_base"] = float(rope["rope_theta"])
    own["rope.dimension_count"] = int(width * rope.get("partial_rotary_factor", 1))
    scaling = _describe_scaling(config, rope, family, own["rope.dimension_count"])
    settings = Settings(own | scaling.metadata, scaling.rope_tensors)

    again = transformers.AutoConfig.for_model(config.model_type, **_fields(settings, family))
    for field in _ASSUMED:
        ours, theirs = (getattr(one, field, None) or None for one in (config, again))
        if ours != theirs and hasattr(again, field) and not _are_tanh_gelus(ours, theirs):
            raise DataError(f"llama.cpp cannot run this model, whose {field} is {ours}.")
    metadata = {f"{family.name}.{key}": value for key, value in settings.metadata.items()}
    return settings._replace(metadata=metadata)


def head_width(config: Any) -> int:
    share = config.hidden_size // config.num_attention_heads
    return int(getattr(config, "head_dim", None) or share)


def query_factor(config: Any, family: Family) -> float:
    """What makes up for it, if llama.cpp scales the model's attention in another way."""
    if not hasattr(config, "query_pre_attn_scalar"):
        return 1
    sizes = config.hidden_size // config.num_attention_heads, head_width(config)
    assumed = _query_scalar(family, config.num_hidden_layers, *sizes)
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def _query_scalar(family: Family, layers: int, share: int, width: int) -> int:
    """No file says it. llama.cpp knows the 27B models, which differ, by their depth."""
    return share if layers == {"gemma2": 46, "gemma3": 62}[family.name] else width


def _are_tanh_gelus(*names: Any) -> bool:
    return all(name in ("gelu_new", "gelu_pytorch_tanh") for name in names)


def _epsilon(family: Family) -> tuple[str, str]:
    if family.name == "phi2":
        return "attention.layer_norm_epsilon", "layer_norm_eps"
    return "attention.layer_norm_rms_epsilon", "rms_norm_eps"


def _fields(settings: Settings, family: Family) -> dict[str, Any]:
    own = settings.metadata
    fields = {field: own[key] for key, field in (*_SIZES.items(), _epsilon(family))}
    heads = fields["num_attention_heads"]
    share = fields["hidden_size"] // heads
    fields["num_key_value_heads"] = own.get("attention.head_count_kv", heads)
    fields["head_dim"] = width = own.get("attention.key_length", share)
    fields["rope_parameters"] = rope = _rope(settings)
    if family.name.startswith("phi"):
        rope["partial_rotary_factor"] = own.get("rope.dimension_count", width) / width
    if family.name == "phi3" and (original := rope.get("original_max_position_embeddings")):
        fields["original_max_position_embeddings"] = original
    if family.name in ("gemma2", "gemma3"):
        layers = fields["num_hidden_layers"]
        fields["query_pre_attn_scalar"] = _query_scalar(family, layers, share, width)
        fields["sliding_window"] = own.get("attention.sliding_window", 4096)
        fields |= {cap: own.get(cap) or None for cap in _CAPS}
    if family.name == "gemma3":
        near = {"rope_type": "default", "rope_theta": own.get("rope.freq_base_swa", 10_000.0)}
        fields["rope_parameters"] = {"full_attention": rope, "sliding_attention": near}
    return fields


def _rope(settings: Settings) -> dict[str, Any]:
    """A factor for each frequency, as Llama 3 has, is a "longrope" that is alike at any length."""
    own, (fixed, short, long) = settings.metadata, map(settings.rope_tensors.get, ROPE_TENSORS)
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 1e4)}
    short, long = (short, long) if fixed is None else (fixed, fixed)
    if short is not None and long is not None:
        original = own.get("rope.scaling.original_context_length", own["context_length"])
        return rope | {
            "rope_type": "longrope",
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "factor": own["context_length"] / original,
            "attention_factor": own.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": original,
        }
    kind = own.get("rope.scaling.type", "linear")
    if kind == "none" or own.get("rope.scaling.factor", 0) in (0, 1):
        return rope
    keys = _YARN if kind == "yarn" else {"factor": "factor"}
    return rope | {"rope_type": kind} | {f: own[f"rope.scaling.{key}"] for key, f in keys.items()}


def _describe_scaling(config: Any, rope: dict[str, Any], family: Family, width: int) -> Settings:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = rope.get("rope_type", "default")
    if kind == "default":
        return Settings({}, {})
    is_plain_yarn = all(rope.get(key) in (None, value) for key, value in _PLAIN_YARN.items())
    if kind == "linear" or (kind == "yarn" and is_plain_yarn):
        own = {"type": kind, "factor": float(rope["factor"])}
        if kind == "yarn":
            own["original_context_length"] = rope["original_max_position_embeddings"]
        return Settings({f"rope.scaling.{key}": value for key, value in own.items()}, {})
    if (kind, family.name) not in (
        ("llama3", "llama"),
        ("longrope", "llama"),
        ("longrope", "phi3"),
    ):
        raise DataError(f"snugfit cannot write a GGUF file of this model, whose rope is {rope}.")
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    if family.name == "llama":
        if rope.get("short_factor") != rope.get("long_factor") or attention_factor != 1:
            raise DataError("snugfit cannot write a GGUF file of a Llama whose rope has two forms.")
        plain = float(rope["rope_theta"]) ** (torch.arange(0, width, 2) / -width)
        return Settings({}, {ROPE_TENSORS[0]: plain / frequencies})
    own = {
        "rope.scaling.attn_factor": float(attention_factor),
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
    }
    factors = (torch.tensor(rope[f"{kind}_factor"]).float() for kind in ("short", "long"))
    return Settings(own, dict(zip(ROPE_TENSORS[1:], factors, strict=True)))
