"""A language model's answer to a prompt. Each token is a step, so its reads are planned."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from snugfit.data.records import Turn
from snugfit.errors import OptionError
from snugfit.recipes.host import Host
from snugfit.recipes.models.chat import ChatError
from snugfit.recipes.models.language import LanguageModel
from snugfit.recipes.models.tokens import model_limit


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str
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


def generate(
    model: LanguageModel, request: Request, host: Host, hear: Callable[[str], None]
) -> Answer:
    """`hear` gets the text as it comes."""
    tokenizer, ids = model.processor, _encode(model, request)
    if len(ids) >= (limit := model_limit(model.network.config, tokenizer)):
        raise OptionError(f"The prompt has {len(ids)} tokens, and the model takes under {limit}.")
    network = model.network.get_base_model() if model.has_adapter else model.network
    own_ends = network.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else [own_ends])}
    sampling = {"temperature": request.temperature} if request.temperature else {}
    forward = network.forward

    @functools.wraps(forward)
    def step(*args: Any, **kwargs: Any) -> Any:
        with host.step():
            return forward(*args, **kwargs)

    torch.manual_seed(request.seed)
    prompt = torch.tensor([ids], device=host.device)
    network.forward = step
    try:
        output = network.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=min(request.max_new_tokens, limit - len(ids)),
            do_sample=bool(sampling),
            num_beams=1,
            eos_token_id=sorted(ends - {None}) or None,
            streamer=_Streamer(tokenizer, hear),
            **sampling,
        )
    finally:
        del network.forward
    new = output[0, len(ids) :].tolist()
    text = tokenizer.decode(new, skip_special_tokens=True)
    return Answer(text=text, prompt_tokens=len(ids), new_tokens=len(new))


def _encode(model: LanguageModel, request: Request) -> list[int]:
    prompt = request.prompt.encode(errors="replace").decode()
    if not (model.is_chat if request.is_chat is None else request.is_chat):
        if request.system:
            raise OptionError("--system needs a chat. Pass --chat, or put it in the prompt.")
        if not (ids := model.encoder.prompt(prompt)):
            raise OptionError("The prompt is empty.")
        return ids
    system = [Turn("system", request.system)] if request.system else []
    try:
        return model.encoder.question([*system, Turn("user", prompt)])
    except ChatError as error:
        raise OptionError(f"The prompt cannot be used: {error}.") from error
