"""A data set's tokens as training would make them, with none of the model's weights."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import transformers

from snugfit.data.records import Dataset
from snugfit.data.tasks import Task
from snugfit.errors import OptionError
from snugfit.recipes.job import Source
from snugfit.recipes.models import adapters, hub, tokens
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.sequences import Encoded, Encoder, index_sequences
from snugfit.recipes.models.texts import encode_text, measure_texts


class Run(NamedTuple):
    """Tokens in a row, of which all are learned or none."""

    text: str
    tokens: list[str]
    is_learned: bool


class Preview(NamedTuple):
    lengths: dict[str, int]  # of the training items, in tokens
    notes: tuple[str, ...]
    samples: list[list[list[Run]]]  # an example may be several items


def preview(
    dataset: Dataset, source: Source, max_tokens: int | None, chosen: Sequence[int]
) -> Preview:
    """`chosen` are training examples."""
    if dataset.task is Task.IMAGES:
        raise OptionError("--model shows tokens, and images have none. Leave it out.")
    with explaining(source, "a model with a tokenizer"):
        source = Source(hub.model_in(source.name), source.trust_remote_code)
        tokenizer = tokens.load_tokenizer(source)
        limit = tokens.token_limit(
            max_tokens, _config(adapters.base_of(source) or source), tokenizer
        )
    examples = [dataset.train[index] for index in chosen]
    splits = [split for split in (dataset.train, dataset.validation, dataset.test) if split]
    if dataset.task is Task.TEXT:
        measures = [measure_texts(split, tokenizer, limit) for split in splits]
        texts = (encode_text(tokenizer, example, limit).ids for example in examples)
        samples = [[Encoded(ids, [False] * len(ids))] for ids in texts]
    else:
        encoder = Encoder(tokenizer, limit)
        measures = [vars(index_sequences(split, encoder)) for split in splits]
        samples = [[item for *_, item in encoder.items(example)] for example in examples]
    counts = measures[0]["tokens"]
    lengths = {
        "min": counts.min(),
        "median": np.median(counts),
        "max": counts.max(),
        "limit": limit,
    }
    lengths |= {"total": counts.sum(), "truncated_examples": measures[0]["truncated"]}
    lengths |= {"learned": measures[0]["targets"].sum()} if "targets" in measures[0] else {}
    return Preview(
        {name: int(count) for name, count in lengths.items()},
        tuple(dict.fromkeys(note for split in measures for note in split["notes"])),
        [[_runs(tokenizer, item) for item in items] for items in samples],
    )


def _config(source: Source) -> Any:
    if path := hub.gguf_file(source.name):
        from snugfit.weights.gguf.reading import read_model

        return read_model(path)[0]
    trust = source.trust_remote_code
    return transformers.AutoConfig.from_pretrained(source.name, trust_remote_code=trust)


def _runs(tokenizer: Any, item: Encoded) -> list[Run]:
    runs, pairs = [], zip(item.ids, item.learned, strict=True)
    for is_learned, run in itertools.groupby(pairs, lambda pair: pair[1]):
        ids = [token for token, _ in run]
        runs.append(Run(tokenizer.decode(ids), tokenizer.convert_ids_to_tokens(ids), is_learned))
    return runs
