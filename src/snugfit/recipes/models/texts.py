"""A text classifier, with its tokenizer."""

from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import transformers

from snugfit.data.records import Dataset, Examples, Text
from snugfit.data.tasks import Task
from snugfit.errors import DataError
from snugfit.recipes.job import Source
from snugfit.recipes.models import tokens
from snugfit.recipes.models.base import Batch, Indexes, Items
from snugfit.recipes.models.classifier import Classifier, load_classifier
from snugfit.recipes.models.failures import explaining


class EncodedText(NamedTuple):
    ids: list[int]
    segments: list[int] | None  # which text of a pair each is from, if the model is told
    is_cut: bool


def encode_text(tokenizer: Any, text: Text, max_tokens: int) -> EncodedText:
    whole = [text.text, text.pair] if text.pair else [text.text]
    starts = [part[: max_tokens * tokens.CHARACTERS_PER_TOKEN] for part in whole]
    encoding = tokenizer(*starts, verbose=False)
    if is_long := len(encoding["input_ids"]) > max_tokens:
        encoding = tokenizer(*starts, truncation=True, max_length=max_tokens)
    segments = encoding.get("token_type_ids") if text.pair else None
    ids = encoding["input_ids"] or [tokenizer.pad_token_id]
    return EncodedText(ids, segments, is_long or starts != whole)


def measure_texts(examples: Examples, tokenizer: Any, max_tokens: int) -> dict[str, Any]:
    """As fields of `Items`."""
    lengths, cut = array("I"), array("I")
    for index in range(len(examples)):
        encoded = encode_text(tokenizer, examples[index], max_tokens)
        lengths.append(len(encoded.ids))
        if encoded.is_cut:
            cut.append(index)
    notes = tokens.truncation_note(cut, examples, max_tokens)
    return {"tokens": np.array(lengths, np.uint32), "truncated": len(cut), "notes": notes}


class TextClassifier(Classifier):
    task = Task.TEXT
    batch_size, forward_batch_size = 32, 16

    def __init__(
        self, source: Source, dataset: Dataset | None, max_tokens: int | None = None
    ) -> None:
        with explaining(source, "a text classifier"):
            kind = transformers.AutoModelForSequenceClassification
            network, fresh_keys = load_classifier(kind, source, dataset)
            tokenizer = tokens.load_tokenizer(source)
        super().__init__(network, tokenizer, fresh_keys, dataset)
        self.max_tokens = tokens.token_limit(max_tokens, network.config, tokenizer)
        self.has_pairs = dataset.has_pairs if dataset else None  # None if that is unknown
        if tokenizer.pad_token is None:
            if not (spare := tokenizer.eos_token or tokenizer.unk_token):
                raise DataError(f"The tokenizer of {source.name} has no token to pad with.")
            tokenizer.pad_token = spare
        if getattr(network.config, "pad_token_id", None) is None:
            network.config.pad_token_id = tokenizer.pad_token_id

    def index(self, examples: Examples) -> Items:
        measures = measure_texts(examples, self.processor, self.max_tokens)
        ones = np.ones(len(examples), np.uint32)
        return _Texts(examples=examples, targets=ones, model=self, **measures)

    @property
    def learning_rate(self) -> float:
        """A wider or deeper network needs a lower one: 3e-4 for MiniLM, and 7e-5 for BERT-base."""
        config = self.network.config
        size = getattr(config, "hidden_size", 768) * getattr(config, "num_hidden_layers", 12)
        return float(f"{min(0.6 / size, 1e-3):.0e}")

    @property
    def settings(self) -> dict[str, Any]:
        return {"--max-length": self.max_tokens}

    @property
    def usage(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "has_pairs": self.has_pairs}

    def _describe_processor(self) -> Any:
        return tokens.describe_tokenizer(self.processor)


@dataclass(kw_only=True)
class _Texts(Items):
    model: TextClassifier

    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        model, texts = self.model, [self.examples[index] for index in indexes]
        rows = [encode_text(model.processor, text, model.max_tokens) for text in texts]
        columns = {
            "input_ids": ([row.ids for row in rows], model.network.config.pad_token_id),
            "attention_mask": ([[1] * len(row.ids) for row in rows], 0),
        }
        if any(row.segments for row in rows):
            columns["token_type_ids"] = [row.segments or [0] * len(row.ids) for row in rows], 0
        # A model that reads its class from the last position needs its padding in front.
        side = -1 if getattr(model.network.config, "summary_type", None) == "last" else 1
        inputs = {
            name: tokens.padded([row[::side] for row in lists], filler, model.max_tokens)
            for name, (lists, filler) in columns.items()
        }
        if side < 0:
            inputs = {name: tensor.flip(1) for name, tensor in inputs.items()}
        return Batch(inputs, model.objective.targets([text.label for text in texts]))
