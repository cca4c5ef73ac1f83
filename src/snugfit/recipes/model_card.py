"""A model's `README.md`, as the model hub shows it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.data.tasks import Task
from snugfit.recipes.cards import Card
from snugfit.recipes.models.base import Model
from snugfit.system.terminal import printable_line

_PIPELINES = {
    Task.IMAGES: "image-classification",
    Task.TEXT: "text-classification",
    Task.LANGUAGE: "text-generation",
}


def describe_model(model: Model, base: str, card: Card, facts: Mapping[str, Any]) -> str:
    """Of a base on this machine it gives only the name, since the card may be published."""
    is_local = Path(base).exists()
    header: dict[str, Any] = {
        "library_name": "peft" if model.has_adapter else "transformers",
        "pipeline_tag": _PIPELINES[model.task],
        "tags": ["snugfit", *["lora"] * model.has_adapter],
    }
    if not is_local:
        header["base_model"] = "/".join(base.split("/")[:2])
    name = _text(Path(base).absolute().name if is_local else base)
    score = f"{card.score} on {card.score.examples:,} examples" if card.score else "none yet"
    rows = {"Kept": f"step {card.step}", "Validation, which chose that step": score, **facts}
    if model.task is Task.LANGUAGE:
        use = "snugfit chat --model FOLDER", "snugfit export --model FOLDER --format gguf --out OUT"
    else:
        use = "snugfit predict --model FOLDER INPUTS", "snugfit eval --model FOLDER --data DATA"
    lines = (
        *("---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---", ""),
        f"# {'A LoRA adapter for' if model.has_adapter else 'Fine-tuned from'} {name}",
        "",
        f"It was trained with `snugfit train`, for {model.description}. The licence and "
        "the limits of its base model apply.",
        *("", "| Training | |", "| --- | --- |"),
        *(f"| {key} | {_text(value)} |" for key, value in rows.items() if value is not None),
        *("", "```sh", *use, "```", ""),
    )
    return "\n".join(lines)


def _text(value: Any) -> str:
    text = printable_line(str(getattr(value, "value", value)))
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)
