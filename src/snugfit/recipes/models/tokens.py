"""What the two text tasks share: a tokenizer, its limit, and padding."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from snugfit.data.records import Examples
from snugfit.errors import DataError, OptionError
from snugfit.recipes.job import DEFAULT_TOKENS, Source
from snugfit.recipes.models import adapters, hub
from snugfit.recipes.models.templates import ChatError, Template
from snugfit.units import round_up

# A tokenizer takes some hundred bytes a character, unseen. So it gets no more characters than this
# for each token that can be used.
CHARACTERS_PER_TOKEN = 32

# Fewer shapes need fewer plans, and fewer of oneDNN's kernels.
_PADDED_TO = 8

_SAMPLE = "The 3 naïve Ωmega-cats\n  ran (fast), 走った!"


def load_tokenizer(source: Source) -> Any:
    """An adapter that has none takes its base's."""
    if path := hub.gguf_file(source.name):
        from snugfit.weights.gguf import header, vocabulary

        return vocabulary.read_tokenizer(header.read_header(path))
    is_bare = not (hub.locate(source.name) / "tokenizer_config.json").exists()
    if is_bare and (base := adapters.base_of(source)):
        return load_tokenizer(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        source.name, trust_remote_code=source.trust_remote_code
    )
    # With no files to read, transformers makes one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise DataError(f"{source.name} has no tokenizer. Save one in its folder.")
    return tokenizer


def add_end_tokens(network: Any, tokenizer: Any) -> None:
    """Makes it stop generating where a turn ends, whichever of its files names that token."""
    own = network.generation_config.eos_token_id
    template = Template(tokenizer)
    stops = set(template.stops)
    with contextlib.suppress(ChatError):
        stops |= template.added & {template.ending.marker}
    ends = {
        *(own if isinstance(own, list) else [own]),
        *map(tokenizer.convert_tokens_to_ids, stops),
    }
    network.generation_config.eos_token_id = (
        sorted({*ends, tokenizer.eos_token_id} - {None}) or None
    )


def describe_tokenizer(tokenizer: Any) -> Any:
    return len(tokenizer), tokenizer(_SAMPLE)["input_ids"], tokenizer.chat_template


def model_limit(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    positions = getattr(config, "max_position_embeddings", None) or 0
    if "roberta" in config.model_type or config.model_type in ("camembert", "mpnet"):
        positions -= 2  # they count from after the padding token
    return int(positions if positions > 0 else min(tokenizer.model_max_length, 2**31))


def token_limit(wanted: int | None, config: Any, tokenizer: Any) -> int:
    limit = model_limit(config, tokenizer)
    if wanted and wanted > limit:
        raise OptionError(f"--max-length is {wanted}, but the model takes {limit} tokens at most.")
    return wanted or min(limit, DEFAULT_TOKENS)


def padded(rows: Sequence[Sequence[int]], filler: int, limit: int) -> torch.Tensor:
    width = min(round_up(max(map(len, rows)), _PADDED_TO), limit)
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])


def truncation_note(cut: Sequence[int], examples: Examples, limit: int) -> tuple[str, ...]:
    if not cut:
        return ()
    return (
        f"{len(cut)} of {len(examples)} examples are truncated to {limit} tokens, the first at "
        f"{examples.place(cut[0])}. --max-length sets that limit.",
    )
