"""The architectures that can be read and written, and their weights' names on both sides."""

import re
from dataclasses import dataclass, field

from snugfit.errors import DataError

# Of modules, in a GGUF file and in transformers.
_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_FOUR_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI = {"attn_output": "self_attn.dense", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}


@dataclass(frozen=True)
class Family:
    name: str  # llama.cpp's
    model_types: tuple[str, ...]  # transformers'. A file is read as the first
    renamed: dict[str, str] = field(default_factory=dict)

    @property
    def is_gemma(self) -> bool:
        return self.name.startswith("gemma")

    def is_interleaved(self, stored: str) -> bool:
        """Whether it stores side by side the rows of a head that rotate together."""
        return self.name == "llama" and bool(re.search(r"\.attn_[qk]\.", stored))

    def has_one_added(self, stored: str) -> bool:
        return self.is_gemma and stored.endswith("norm.weight")

    def own_name(self, stored: str) -> str | None:
        """What transformers calls a tensor of the file."""
        if not (found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", stored)):
            return None
        layer, module, ending = found.groups()
        own = self._modules(is_in_layer=bool(layer)).get(module)
        return own and (f"model.layers.{layer}." if layer else "") + f"{own}.{ending}"

    def stored_name(self, own: str) -> str | None:
        found = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)", own)
        if not found:
            return None
        layer, module, ending = found.groups()
        modules = self._modules(is_in_layer=bool(layer))
        stored = next((stored for stored, name in modules.items() if name == module), None)
        return stored and (f"blk.{layer}." if layer else "") + f"{stored}.{ending}"

    def _modules(self, *, is_in_layer: bool) -> dict[str, str]:
        return (_IN_LAYER if is_in_layer else _OUTSIDE) | self.renamed


FAMILIES = (
    Family("llama", ("llama", "mistral")),
    Family("qwen2", ("qwen2",)),
    Family("qwen3", ("qwen3",)),
    Family("gemma", ("gemma",)),
    Family("gemma2", ("gemma2",), _FOUR_NORMS),
    Family("gemma3", ("gemma3_text",), _FOUR_NORMS),
    Family("phi2", ("phi",), _PHI | {"output_norm": "model.final_layernorm"}),
    Family("phi3", ("phi3",), {"ffn_up": "mlp.gate_up_proj"}),
)


def family_named(name: str, subject: object) -> Family:
    if not (family := next((f for f in FAMILIES if f.name == name), None)):
        raise DataError(
            f"{subject} has the architecture {name!r}, and snugfit reads GGUF files of "
            f"{', '.join(f.name for f in FAMILIES)}. Use the model's safetensors."
        )
    return family


def family_of(model_type: str, subject: object) -> Family:
    if not (family := next((f for f in FAMILIES if model_type in f.model_types), None)):
        known = ", ".join(kind for f in FAMILIES for kind in f.model_types)
        raise DataError(
            f"{subject} has the architecture {model_type!r}, and snugfit writes GGUF files of "
            f"{known}. Export safetensors, and convert those with llama.cpp."
        )
    return family
