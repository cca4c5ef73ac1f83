"""Which characters of a rendered conversation are learned.

An answer is what the template adds to the prompt that the model will be given, up to the token that
stops it. Many templates render an answer differently once another follows it, such as without its
reasoning. Such an answer gets a lesson of its own.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from snugfit.data.records import Conversation, Turn
from snugfit.recipes.models.templates import MARK, ChatError, Template

_EMPTY_THOUGHT = r"(?:<think>)?\s*(?:</think>)?\s*"
_SCAFFOLD_CHARACTERS = 32  # of an empty thought, which only a last answer may be given


class Lesson(NamedTuple):
    text: str
    spans: list[tuple[int, int]]  # of its answers. The last one ends it
    first_turn: int  # that it teaches


class _Answer(NamedTuple):
    text: str  # with all that comes before
    start: int


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self.template = Template(tokenizer)
        self._start, self._end = tokenizer.bos_token or "", tokenizer.eos_token or ""

    def lesson(self, conversation: Conversation, stop: int | None = None) -> Lesson | None:
        """Of the last answers among the turns before `stop`, if there are any."""
        turns, tools = list(map(self._bare, conversation.turns[:stop])), conversation.tools
        lesson = None
        for number in reversed([at for at, turn in enumerate(turns) if turn.is_learned]):
            if not (answer := self._try(turns[: number + 1], tools)):
                continue
            if lesson is None:
                lesson = Lesson(answer.text, [(answer.start, len(answer.text))], number)
            elif span := _find(answer, turns[number], lesson.text):
                lesson = Lesson(lesson.text, [span, *lesson.spans], number)
            else:
                break
        return lesson

    def _bare(self, turn: Turn) -> Turn:
        """The template adds the tokens that start and stop, and its own marks for reasoning."""
        content = turn.content.removeprefix(self._start)
        ending = next((end for end in self.template.stops if content.rstrip().endswith(end)), None)
        content = content.rstrip().removesuffix(ending) if ending else content
        has_thought = turn.role == "assistant" and not turn.reasoning
        thought = has_thought and re.match(r"\s*<think>(.*?)</think>\s*", content, re.DOTALL)
        if thought and thought[1].strip() and self.template.shows_reasoning:
            return turn._replace(content=content[thought.end() :], reasoning=thought[1].strip())
        return turn._replace(content=content)

    def _try(self, turns: Sequence[Turn], tools: str) -> _Answer | None:
        """A template may refuse a greeting until the user has answered it."""
        is_greeting = not any(turn.role == "user" for turn in turns)
        with contextlib.suppress(*[ChatError] * is_greeting):
            return self._answer(turns, tools)
        return None

    def _answer(self, turns: Sequence[Turn], tools: str) -> _Answer:
        *before, turn = turns
        render = self.template.render
        text, prompt = render(turns, tools), render(before, tools, prompting=True) if before else ""
        start = _common_length(prompt, text)
        if start < len(prompt) or not before:
            stub = render([*before, Turn("assistant", MARK)], tools)
            own_start = _common_length(stub.partition(MARK)[0], text)
            if not before:
                start = own_start
            elif start < _common_length(prompt, render(before, tools)):
                # The turns before look different now, as when only the last has the system prompt.
                gap = len(text[:own_start]) - len(text[:own_start].rstrip())
                text, start = (
                    prompt + text[own_start - gap * (prompt == prompt.rstrip()) :],
                    len(prompt),
                )
        head, answer = self._whole(turn, text[:start], self._stopped(turn, text[start:]))
        text = head + answer
        return _Answer(text, max(len(head), len(prompt) * text.startswith(prompt)))

    def _stopped(self, turn: Turn, answer: str) -> str:
        ending = self.template.call_ending if turn.calls else self.template.ending
        answer = answer.removesuffix(ending.trailer).rstrip() + ending.lacking
        last = re.search(r"<[^<>]+>$", answer[-64:])
        is_token = answer.endswith(ending.marker) and ending.marker in self.template.added
        if is_token or (last and last[0] in self.template.added and ending.marker):
            return answer
        if not self._end:
            raise ChatError("the model has no token with which to stop an answer")
        self.template.note_as_text(
            "a token that stops the model", f"after each answer: {self._end}"
        )
        return answer + self._end

    def _whole(self, turn: Turn, head: str, answer: str) -> tuple[str, str]:
        """Puts back what the template leaves out of a turn, or else refuses it."""
        thought, _, said = turn.content.rpartition("</think>")
        thought = f"{turn.reasoning}\n\n{thought.replace('<think>', '', 1)}".strip()
        if turn.calls and not _shows(answer, said):
            self.template.note_as_text("words beside a tool call", "before the call")
            answer = f"{said.strip()}\n{answer}"
        if not _shows(answer, thought):
            self.template.note_as_text("reasoning", "between <think> and </think>")
            head = head[:-64] + re.sub(rf"(?=</?think>){_EMPTY_THOUGHT}$", "", head[-64:], count=1)
            answer = f"<think>\n{thought}\n</think>\n\n" + re.sub(
                rf"^\s*{_EMPTY_THOUGHT}", "", answer
            )
        calls = Counter(call.name for call in turn.calls)
        if not _shows(answer, said) or any(answer.count(name) < n for name, n in calls.items()):
            raise ChatError("the model's chat template does not show all of an answer")
        return head, answer


def _find(answer: _Answer, turn: Turn, text: str) -> tuple[int, int] | None:
    """Where a later rendering has all of this answer, after the same turns."""
    if text.startswith(answer.text):
        return answer.start, len(answer.text)
    if turn.reasoning or "</think>" in turn.content:
        return None
    core = re.sub(rf"^\s*{_EMPTY_THOUGHT}", "", answer.text[answer.start :])
    shared = _common_length(head := answer.text[: -len(core)], text)
    start = text.find(core, max(shared - 2, 0), shared + _SCAFFOLD_CHARACTERS + len(core))
    is_in_place = start >= 0 and len(head) - shared <= _SCAFFOLD_CHARACTERS
    return (start, start + len(core)) if is_in_place else None


def _shows(text: str, part: str) -> bool:
    return part.strip() in text or "".join(part.split()) in "".join(text.split())


def _common_length(first: str, second: str) -> int:
    """It does not end inside a marker."""
    if second.startswith(first):
        return len(first)
    shared = os.path.commonprefix([first, second])
    opened = re.search(r"<[^<>\s]*$", shared[-64:])
    return len(shared) - (len(opened[0]) if opened else 0)
