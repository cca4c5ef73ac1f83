"""A causal language model, whose loss never needs the logits of a whole batch."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from snugfit.data.records import Conversation, Examples
from snugfit.data.tasks import Task
from snugfit.errors import DataError, OptionError
from snugfit.recipes.job import Source
from snugfit.recipes.models import adapters, hub, tokens
from snugfit.recipes.models.base import Batch, Items, Model, Outcome, cross_entropies
from snugfit.recipes.models.chat import PLAIN_TEMPLATE
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.loading import load_network
from snugfit.recipes.models.sequences import IGNORED, Encoder, index_sequences
from snugfit.units import MIB

_LOGITS_BYTES = 24 * MIB  # at a time

# A later token may change a logit by this share through rounding, as in a mixture of experts.
_LOOKING_AHEAD = 1e-3


class LanguageModel(Model):
    task = Task.LANGUAGE
    batch_size, forward_batch_size = 4, 4

    def __init__(self, source: Source, max_tokens: int | None = None) -> None:
        with explaining(source, "a language model"):
            base = adapters.base_of(source)
            kind = transformers.AutoModelForCausalLM
            with explaining(base or source, "a language model"):
                network, fresh_keys = load_network(kind, base or source)
            if base:
                network = adapters.load_adapter(network, source)
            is_bare = base and not (hub.locate(source.name) / "tokenizer_config.json").exists()
            tokenizer = tokens.load_tokenizer(base if base and is_bare else source)
        super().__init__(network.eval(), tokenizer, fresh_keys)
        self.has_adapter = bool(base)
        self.is_chat = bool(tokenizer.chat_template)  # until its examples say otherwise
        self.encoder = Encoder(tokenizer, tokens.token_limit(max_tokens, network.config, tokenizer))
        self._source = source
        self._is_head_last: bool | None = None

    def adapt(self, rank: int | None, targets: Sequence[str]) -> None:
        """Adds LoRA, unless it has an adapter to go on with."""
        if self.has_adapter and (rank or targets):
            raise OptionError(f"{self._source.name} is an adapter, whose rank and targets are set.")
        if not self.has_adapter:
            rank = rank or adapters.DEFAULT_RANK
            self.network = adapters.add_adapter(self.network, self._source, rank, targets)
            self.fresh_keys = frozenset(k for k in self.network.state_dict() if "lora_" in k)
            self.has_adapter = True

    def merge(self) -> bool:
        had_adapter, self.has_adapter = self.has_adapter, False
        if had_adapter:
            self.network = self.network.merge_and_unload().requires_grad_()
        return had_adapter

    def reload(self, folder: Path) -> bool:
        """A base in half precision would be converted again, and so written to swap again."""
        if self.has_adapter:
            with explaining(Source(str(folder)), "an adapter"):
                self.network.load_adapter(str(folder), "default", torch_device="cpu")
        return self.has_adapter

    def index(self, examples: Examples) -> Items:
        items = index_sequences(examples, self.encoder)
        if self._is_head_last is None:
            self._is_head_last = self._try_out()
        return items

    def adopt(self, *splits: Examples) -> tuple[str, ...]:
        examples = (split[index] for split in splits for index in range(len(split)))
        self.is_chat = any(isinstance(example, Conversation) for example in examples)
        if self.processor.chat_template or not self.is_chat:
            return ()
        self.processor.chat_template = PLAIN_TEMPLATE
        return ("The model has no chat template, so it gets a plain one.",)

    def run(self, batch: Batch, scale: float | None = None) -> Outcome:
        places = (batch.targets.flatten() != IGNORED).nonzero()[:, 0]
        losses = self._token_losses(batch, places, scale)
        by_place = losses.new_zeros(batch.targets.numel()).index_copy_(0, places, losses)
        return Outcome(by_place.view_as(batch.targets).sum(1).tolist())

    def logits(self, batch: Batch) -> torch.Tensor:
        inputs: dict[str, Any] = batch.inputs | {"use_cache": False}
        return super().logits(batch._replace(inputs=inputs))

    @property
    def learning_rate(self) -> float:
        return 5e-4 if self.has_adapter else 5e-5

    @property
    def settings(self) -> dict[str, Any]:
        lora = self.network.peft_config["default"] if self.has_adapter else None
        targets = {name.rpartition(".")[2] for name in lora.target_modules} if lora else ()
        return {
            "--max-length": self.encoder.max_tokens,
            "--lora-rank": getattr(lora, "r", None),
            "--lora-targets": ",".join(sorted(targets)) or None,
        }

    @property
    def usage(self) -> dict[str, Any]:
        return {"max_tokens": self.encoder.max_tokens, "is_chat": self.is_chat}

    def _token_losses(
        self, batch: Batch, places: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        targets = batch.targets.flatten()[places]
        if not self._is_head_last:
            with self._feeding_head(places):
                return cross_entropies(self.logits(batch)[0], targets, scale)

        with self._feeding_head(places[:0]) as inputs:
            self.logits(batch)
        hidden = inputs.pop().flatten(0, 1).index_select(0, places)
        loose = hidden.detach().requires_grad_(hidden.requires_grad)
        count, head = self._count_parts(len(targets)), self.network.get_output_embeddings()
        parts = zip(loose.tensor_split(count), targets.tensor_split(count), strict=True)
        losses = [cross_entropies(head(part), wanted, scale) for part, wanted in parts]
        if scale is not None and hidden.requires_grad:
            hidden.backward(loose.grad)
        return torch.cat(losses)

    def _count_parts(self, rows: int) -> int:
        """A power of two, since each count is another sequence of operators to plan."""
        row_bytes: int = 4 * self.network.config.get_text_config().vocab_size
        return 1 << (math.ceil(rows * row_bytes / _LOGITS_BYTES) - 1).bit_length()

    @contextlib.contextmanager
    def _feeding_head(self, places: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """The head gets only these positions. Yields a list for what it would have got."""
        inputs: list[torch.Tensor] = []

        def select(head: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
            inputs.append(args[0])
            return args[0].flatten(0, 1).index_select(0, places)[None]

        with self.network.get_output_embeddings().register_forward_pre_hook(select):
            yield inputs

    def _try_out(self) -> bool:
        """Whether the logits are the head's output as it is. Some models scale or cap them."""
        seen = []
        for last in (3, 4):  # apart, since the rows of one batch may be rounded differently
            ids = torch.tensor([[1, 2, last]], device=self.network.device)
            with torch.no_grad(), self._feeding_head(ids.new_tensor([1])) as inputs:
                seen.append(self.logits(Batch({"input_ids": ids}, ids)))
        if not inputs or (seen[0] - seen[1]).abs().max() > _LOOKING_AHEAD * seen[0].abs().max():
            raise DataError(
                f"{self._source.name} is not a causal language model: it looks ahead in the text."
            )
        with torch.no_grad():
            own = self.network.get_output_embeddings()(inputs[0][:, 1:2].clone())
        return torch.equal(own, seen[1])

    def _describe_processor(self) -> Any:
        return tokens.describe_tokenizer(self.processor)
