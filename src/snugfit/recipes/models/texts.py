"""A text classifier, with its tokenizer."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers

from snugfit.data.records import Examples
from snugfit.data.tasks import Task
from snugfit.errors import DataError
from snugfit.recipes.job import Source
from snugfit.recipes.models import tokens
from snugfit.recipes.models.base import Batch, Classifier, Indexes, Items, class_numbers
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.loading import load_network


class TextClassifier(Classifier):
    task = Task.TEXT
    batch_size, forward_batch_size = 32, 16

    def __init__(
        self, source: Source, classes: Sequence[str] | None, max_tokens: int | None = None
    ) -> None:
        with explaining(source, "a text classifier"):
            kind = transformers.AutoModelForSequenceClassification
            network, fresh_keys = load_network(kind, source, classes)
            tokenizer = tokens.load_tokenizer(source)
        super().__init__(network, tokenizer, fresh_keys)
        self.max_tokens = tokens.token_limit(max_tokens, network.config, tokenizer)
        if tokenizer.pad_token is None:
            if not (spare := tokenizer.eos_token or tokenizer.unk_token):
                raise DataError(f"The tokenizer of {source.name} has no token to pad with.")
            tokenizer.pad_token = spare
        if getattr(network.config, "pad_token_id", None) is None:
            network.config.pad_token_id = tokenizer.pad_token_id

    def index(self, examples: Examples) -> Items:
        lengths, cut = array("I"), array("I")
        for index in range(len(examples)):
            ids, is_cut = self.encode(examples[index].text)
            lengths.append(len(ids))
            if is_cut:
                cut.append(index)
        return _Texts(
            examples=examples,
            tokens=np.array(lengths, np.uint32),
            targets=np.ones(len(examples), np.uint32),
            truncated=len(cut),
            notes=tokens.truncation_note(cut, examples, self.max_tokens),
            model=self,
        )

    def encode(self, text: str) -> tuple[list[int], bool]:
        """Also returns whether it was truncated."""
        start = text[: self.max_tokens * tokens.CHARACTERS_PER_TOKEN]
        ids = self.processor(start, verbose=False)["input_ids"]
        if len(ids) <= self.max_tokens:
            return ids or [self.processor.pad_token_id], len(start) < len(text)
        return self.processor(start, truncation=True, max_length=self.max_tokens)["input_ids"], True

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
        return {"max_tokens": self.max_tokens}

    def _describe_processor(self) -> Any:
        return tokens.describe_tokenizer(self.processor)


@dataclass(kw_only=True)
class _Texts(Items):
    model: TextClassifier

    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        model, texts = self.model, [self.examples[index] for index in indexes]
        rows = [model.encode(text.text)[0] for text in texts]
        # A model that reads its class from the last position needs its padding in front.
        side = -1 if getattr(model.network.config, "summary_type", None) == "last" else 1
        ids = [row[::side] for row in rows]
        inputs = {
            "input_ids": tokens.padded(ids, model.network.config.pad_token_id, model.max_tokens),
            "attention_mask": tokens.padded([[1] * len(row) for row in rows], 0, model.max_tokens),
        }
        if side < 0:
            inputs = {name: tensor.flip(1) for name, tensor in inputs.items()}
        return Batch(inputs, class_numbers([text.label for text in texts]))
