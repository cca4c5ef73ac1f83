"""A language model's answers. Each token is a step, so its reads are planned."""

import contextlib
import functools
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from snugfit.data.records import Turn
from snugfit.errors import OptionError
from snugfit.recipes.host import Host
from snugfit.recipes.models.language import LanguageModel
from snugfit.recipes.models.templates import ChatError
from snugfit.recipes.models.tokens import add_end_tokens, model_limit

# transformers has renamed it.
_CACHE_ARGUMENT = (
    "cache"
    if "cache"
    in inspect.signature(transformers.GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)


@dataclass(frozen=True, kw_only=True)
class Request:
    system: str | None
    is_chat: bool | None  # None for the way that the model was trained
    max_new_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Answer:
    text: str
    prompt_tokens: int
    new_tokens: int


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, hear: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._hear = hear

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._hear(text)


class Conversation:
    """A chat keeps its turns, and forgets the oldest when the model can take no more."""

    def __init__(self, model: LanguageModel, request: Request, host: Host) -> None:
        self._model, self._request, self._host = model, request, host
        self._is_chat = model.is_chat if request.is_chat is None else request.is_chat
        if request.system and not self._is_chat:
            raise OptionError("--system needs a chat. Pass --chat, or put it in the prompt.")
        self._limit = model_limit(model.network.config, model.processor)
        self.turns: list[Turn] = []
        self._cached_ids: list[int] = []
        self._cache: Any = None
        torch.manual_seed(request.seed)

    def answer(self, prompt: str, hear: Callable[[str], None]) -> Answer:
        """`hear` gets the text as it comes."""
        request, tokenizer = self._request, self._model.processor
        turns = [*self.turns, Turn("user", prompt.encode(errors="replace").decode())]
        room = max(self._limit - request.max_new_tokens, self._limit // 2)
        while len(ids := self._encode(turns)) > room and turns[1:]:
            del turns[:2]
        if len(ids) >= self._limit:
            raise OptionError(
                f"The prompt has {len(ids)} tokens, and the model takes under {self._limit}."
            )
        # An interrupt would leave the cache half filled, so it is given up until the end.
        cache, self._cache = self._cache, None
        if ids[:-1][: len(self._cached_ids)] != self._cached_ids:
            cache = None
        sampling = {"temperature": request.temperature} if request.temperature else {}
        with _in_steps(self._model.network, tokenizer, self._host) as network:
            output = network.generate(
                prompt_ids := torch.tensor([ids], device=self._host.device),
                attention_mask=torch.ones_like(prompt_ids),
                max_new_tokens=min(request.max_new_tokens, self._limit - len(ids)),
                do_sample=bool(sampling),
                num_beams=1,
                streamer=_Streamer(tokenizer, hear),
                return_dict_in_generate=True,
                **sampling,
                **({} if cache is None else {_CACHE_ARGUMENT: cache}),
            )
        whole = output.sequences[0].tolist()
        text = tokenizer.decode(whole[len(ids) :], skip_special_tokens=True)
        self.turns = [*turns, Turn("assistant", text)] if self._is_chat else []
        self._cached_ids, self._cache = whole[:-1], output.past_key_values
        return Answer(text=text, prompt_tokens=len(ids), new_tokens=len(whole) - len(ids))

    def _encode(self, turns: list[Turn]) -> list[int]:
        if not self._is_chat:
            if not (ids := self._model.encoder.prompt(turns[-1].content)):
                raise OptionError("The prompt is empty.")
            return ids
        system = [Turn("system", self._request.system)] if self._request.system else []
        try:
            return self._model.encoder.question([*system, *turns])
        except ChatError as error:
            raise OptionError(f"The prompt cannot be used: {error}.") from error


def continue_each(
    network: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    host: Host,
    max_new_tokens: int,
    deadline: float,
) -> list[str]:
    """The likeliest tokens, in one batch. What is cut short ends in an ellipsis."""
    width = max(map(len, prompts))
    ids, mask = (
        torch.tensor([[0] * (width - len(row)) + row for row in rows], device=host.device)
        for rows in (prompts, [[1] * len(prompt) for prompt in prompts])
    )
    with _in_steps(network, tokenizer, host) as network:
        ends = network.generation_config.eos_token_id or []
        output = network.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=min(max_new_tokens, model_limit(network.config, tokenizer) - width),
            max_time=deadline - time.monotonic(),
            do_sample=False,
            num_beams=1,
            pad_token_id=next(iter(ends), 0),
        )
    return [
        tokenizer.decode(row, skip_special_tokens=True) + "…" * (row[-1] not in ends)
        for row in output[:, width:].tolist()
    ]


@contextlib.contextmanager
def _in_steps(network: Any, tokenizer: Any, host: Host) -> Iterator[Any]:
    """Yields the model that generates."""
    network = network.get_base_model() if hasattr(network, "get_base_model") else network
    add_end_tokens(network, tokenizer)
    network.generation_config.cache_implementation = None  # one that grows, and can be kept
    forward = network.forward

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        with host.step():
            return forward(*args, **kwargs)

    network.forward = step
    try:
        yield network
    finally:
        del network.forward
