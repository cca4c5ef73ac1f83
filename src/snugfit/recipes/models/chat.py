"""Which characters of a rendered conversation are the assistant's.

Few templates mark them, and many render a turn differently once another follows it. So each answer
is rendered between two marks of our own, and the result is checked against the true rendering.
"""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from snugfit.data.records import Turn

Span = tuple[int, int]

# For a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Noncharacters, which Unicode reserves for a program's own use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_MARK = re.compile(f"[{_OPEN}{_CLOSE}]")


class ChatError(Exception):
    """The template refuses a conversation, or hides where its answers are."""


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = (t.content for t in tokenizer.added_tokens_decoder.values() if t.special)
        self._specials = tuple(sorted({*tokenizer.all_special_tokens, *added}, key=len)[::-1])

    def render(self, turns: Sequence[Turn], *, prompting: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns],
                chat_template=None if self._tokenizer.chat_template else PLAIN_TEMPLATE,
                tokenize=False,
                add_generation_prompt=prompting,
            )
        except (TemplateError, ValueError, TypeError) as error:
            raise ChatError(f"the model's chat template refuses it ({error})") from error
        return text

    def answers(self, turns: Sequence[Turn]) -> tuple[str, list[Span]]:
        """The text, and each of the assistant's turns in it, with the token that ends the turn."""
        text = self.render(turns)
        spans = self._by_marks(turns, text) or self._by_prefixes(turns, text)
        if not spans:
            raise ChatError("the model's chat template does not show the assistant's turns")
        return text, [(start, self._past_ending(text, stop)) for start, stop in spans]

    def _by_marks(self, turns: Sequence[Turn], text: str) -> list[Span]:
        marked = self.render([_marked(t) if t.role == "assistant" else t for t in turns])
        marks = list(_MARK.finditer(marked))
        answers = sum(turn.role == "assistant" for turn in turns)
        if [m[0] for m in marks] != [_OPEN, _CLOSE] * answers or _MARK.sub("", marked) != text:
            return []
        places = [mark.start() - earlier for earlier, mark in enumerate(marks)]
        return list(zip(places[::2], places[1::2], strict=True))

    def _by_prefixes(self, turns: Sequence[Turn], text: str) -> list[Span]:
        """For a template that rewrites answers, as those of reasoning models do."""
        spans: list[Span] = []
        for number, turn in enumerate(turns):
            if turn.role != "assistant":
                continue
            before = self.render(turns[:number], prompting=True) if number else ""
            through = self.render(turns[: number + 1]).rstrip()
            if number and text.startswith(through) and through.startswith(before):
                ending = next((s for s in self._specials if through.endswith(s)), "")
                spans.append((len(before), len(through) - len(ending)))
                continue
            # Its reasoning has been left out, since another turn follows.
            answer = turn.content.rpartition("</think>")[2].strip()
            start = text.find(answer, _common_length(before, text)) if answer else -1
            if start < 0:
                return []
            spans.append((start, start + len(answer)))
        return spans

    def _past_ending(self, text: str, stop: int) -> int:
        start = len(text) - len(text[stop:].lstrip())
        ending = next((s for s in self._specials if text.startswith(s, start)), None)
        return start + len(ending) if ending else stop


def _marked(turn: Turn) -> Turn:
    """The marks go inside any white space, which a template may trim."""
    content, core = turn.content, turn.content.strip()
    start = content.index(core)
    marked = f"{content[:start]}{_OPEN}{core}{_CLOSE}{content[start + len(core) :]}"
    return turn._replace(content=marked)


def _common_length(first: str, second: str) -> int:
    pairs = zip(first, second, strict=False)
    return next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))
