"""Repeats in a saved model what transformers 5 has moved or left out, where Ollama reads it.

Ollama takes a default for what it does not find, and then answers nonsense with no error.
"""

import json
import shutil
from pathlib import Path
from typing import Any

from snugfit.recipes.models.hub import CONFIG

_OUTSIDE_SCALING = "rope_theta", "partial_rotary_factor"


def make_portable(folder: Path, processor: Any) -> None:
    if (path := folder / CONFIG).exists():  # an adapter has none
        config = json.loads(path.read_bytes(), object_hook=lambda part: part | _older_keys(part))
        _write(path, config)
    if (path := folder / "tokenizer_config.json").exists():
        _write(path, json.loads(path.read_bytes()) | _tokenizer_keys(processor))
        _copy_sentencepiece(processor, folder)


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """For a configuration, or one inside another."""
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:
        return _rope_keys(rope)
    full, sliding = rope.get("full_attention"), rope.get("sliding_attention")
    if full and sliding and str(config.get("model_type")).startswith("gemma3"):
        return _rope_keys(full) | {"rope_local_base_freq": sliding["rope_theta"]}
    return {}


def _rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 puts `rope_scaling` in the place of `rope_parameters`, and adds the others."""
    keys = {key: value for key, value in rope.items() if key in _OUTSIDE_SCALING}
    scaling = {key: value for key, value in rope.items() if key not in keys}
    if scaling.get("rope_type", "default") == "default":
        return keys
    return keys | {"rope_scaling": {"type": scaling["rope_type"]} | scaling}


def _tokenizer_keys(tokenizer: Any) -> dict[str, Any]:
    """The template stays in `chat_template.jinja` too, which transformers prefers."""
    keys: dict[str, Any] = {}
    if isinstance(template := tokenizer.chat_template, dict):
        keys["chat_template"] = [{"name": name, "template": t} for name, t in template.items()]
    elif template:
        keys["chat_template"] = template
    if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        keys["add_bos_token"] = True
    return keys


def _copy_sentencepiece(tokenizer: Any, folder: Path) -> None:
    """Without its own file, Ollama reads such a vocabulary as one of bytes."""
    path = Path(getattr(tokenizer, "vocab_file", None) or "")
    if path.name == "tokenizer.model":
        for file in filter(Path.is_file, (path, path.with_name("added_tokens.json"))):
            shutil.copyfile(file, folder / file.name)


def _write(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
