"""A causal language model, whose loss never needs the logits of a whole batch."""

import math
from pathlib import Path
from typing import Any

import torch

from snugfit.data.records import Conversation, Examples
from snugfit.data.tasks import Task
from snugfit.errors import OptionError
from snugfit.recipes.job import Lora, Source
from snugfit.recipes.models import adapters, tokens
from snugfit.recipes.models.base import Batch, Items, Model, Outcome, cross_entropies
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.frozen import load_language_model
from snugfit.recipes.models.probing import Probe, feeding_head
from snugfit.recipes.models.sequences import IGNORED, Encoder, index_sequences
from snugfit.recipes.models.templates import PLAIN_TEMPLATE
from snugfit.units import MIB
from snugfit.weights import loss
from snugfit.weights.precision import Precision
from snugfit.weights.tensor import matrix_of

_LOGITS_BYTES = 24 * MIB  # at a time, from a head that is in memory


class LanguageModel(Model):
    task = Task.LANGUAGE
    batch_size, forward_batch_size = 4, 4

    def __init__(
        self,
        source: Source,
        max_tokens: int | None = None,
        precision: Precision | None = None,
        *,
        is_dry: bool = False,
    ) -> None:
        """With a precision, its own weights are frozen and stay in their file."""
        network = load_language_model(source, precision)
        with explaining(source, "a language model"):
            tokenizer = tokens.load_tokenizer(source)
        super().__init__(network.eval(), tokenizer, frozenset())
        self.has_adapter, self.precision = hasattr(network, "peft_config"), precision
        self.is_chat = bool(tokenizer.chat_template)  # until its examples say otherwise
        self.encoder = Encoder(tokenizer, tokens.token_limit(max_tokens, network.config, tokenizer))
        self._source, self._is_dry = source, is_dry
        self._probe: Probe | None = None
        self._gives_head_gradient_last = False
        if self.has_adapter:
            adapters.fuse(network)

    def adapt(self, lora: Lora) -> None:
        """Adds LoRA, unless it has an adapter to go on with."""
        if self.has_adapter and lora.given:
            raise OptionError(f"{self._source.name} is an adapter, whose {lora.given[0]} is set.")
        if not self.has_adapter:
            self.network = adapters.add_adapter(self.network, self._source, lora)
            self.fresh_keys = frozenset(k for k in self.network.state_dict() if "lora_" in k)
            self.has_adapter = True
            adapters.fuse(self.network)

    def merge(self) -> bool:
        had_adapter, self.has_adapter = self.has_adapter, False
        if had_adapter:
            self.network = adapters.merge(self.network).requires_grad_(not self.precision)
        return had_adapter

    def trained_weights(self) -> list[torch.nn.Parameter]:
        return super().trained_weights() or list(self.network.parameters())

    def give_gradients_once(self) -> bool:
        """Otherwise a head in memory has a backward pass for each part of the logits."""
        assert self._probe
        head = self.network.get_output_embeddings()
        learns = any(weight.requires_grad for weight in head.parameters())
        self._gives_head_gradient_last = learns and type(head) is torch.nn.Linear
        return self._gives_head_gradient_last or not learns or not self._probe.finish

    def run_body(self, batch: Batch) -> None:
        with feeding_head(self.network, batch.targets.new_empty(0)):
            self.logits(batch)

    def reload(self, folder: Path) -> bool:
        if self.has_adapter:
            with explaining(Source(str(folder)), "an adapter"):
                self.network.load_adapter(str(folder), adapters.NAME, torch_device="cpu")
        return self.has_adapter

    def index(self, examples: Examples) -> Items:
        items = index_sequences(examples, self.encoder)
        self._probe = self._probe or Probe(self.network, self._source.name, is_dry=self._is_dry)
        return items

    def can_pack(self) -> bool:
        return bool(self._probe and self._probe.keeps_texts_apart())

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
        lora: Any = self.network.peft_config[adapters.NAME] if self.has_adapter else None
        targets = {name.rpartition(".")[2] for name in lora.target_modules} if lora else ()
        is_own = lora and self.fresh_keys  # or else these came with the model
        unusual = {
            "--lora-alpha": is_own and lora.lora_alpha != 2 * lora.r and lora.lora_alpha,
            "--lora-dropout": is_own and lora.lora_dropout,
        }
        return {
            "--max-length": self.encoder.max_tokens,
            "--lora-rank": getattr(lora, "r", None),
            "--lora-targets": ",".join(sorted(targets)) or None,
        } | {name: value for name, value in unusual.items() if value}

    @property
    def usage(self) -> dict[str, Any]:
        usage = {"max_tokens": self.encoder.max_tokens, "is_chat": self.is_chat}
        return usage | ({"precision": self.precision.value} if self.precision else {})

    def _token_losses(
        self, batch: Batch, places: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        assert self._probe
        targets, finish = batch.targets.flatten()[places], self._probe.finish
        if finish is None:
            with feeding_head(self.network, places):
                return cross_entropies(self.logits(batch)[0], targets, scale)

        head = self.network.get_output_embeddings()
        late = loss.LateGradient(head) if self._gives_head_gradient_last else None
        with feeding_head(self.network, places[:0]) as inputs:
            self.logits(batch)
        hidden = inputs.pop().flatten(0, 1).index_select(0, places)
        learns = scale is not None and hidden.requires_grad
        matrix = matrix_of(head.weight) if type(head) is torch.nn.Linear else None
        if rows := loss.Table(head.weight.detach()) if late else matrix:
            arguments = hidden.detach(), targets, rows, head.bias, finish
            precision = self.precision or Precision.FLOAT32
            losses, gradient = loss.cross_entropies(*arguments, precision, with_gradient=learns)
            gradient = gradient if gradient is None or scale is None else gradient.mul_(scale)
        else:
            loose, count = hidden.detach().requires_grad_(learns), self._count_parts(len(targets))
            parts = zip(loose.tensor_split(count), targets.tensor_split(count), strict=True)
            each = [cross_entropies(finish(head(part)), wanted, scale) for part, wanted in parts]
            losses, gradient = torch.cat(each), loose.grad
        roots = {hidden: gradient} if learns else {}
        if late and scale is not None:
            late.compute = lambda: loss.head_gradients(*arguments, losses, scale)
            roots[late.root] = None
        if roots:
            torch.autograd.backward([*roots], [*roots.values()])
        return losses

    def _count_parts(self, rows: int) -> int:
        """A power of two, since each count is another sequence of operators to plan."""
        row_bytes: int = 4 * self.network.config.get_text_config().vocab_size
        return 1 << (math.ceil(rows * row_bytes / _LOGITS_BYTES) - 1).bit_length()

    def _describe_processor(self) -> Any:
        return tokens.describe_tokenizer(self.processor)
