"""A tokenizer's chat template. What it has no place for is written as text that it does show.

A template is a program, so what it can do is found by running it on marks.
"""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash
from jinja2 import TemplateError

from snugfit.data.records import ToolCall, Turn
from snugfit.weights.gguf import TURN_ENDS

# For a tokenizer that has none.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)

MARK, _OTHER_MARK = "Zqxjmark", "Wvkymark"
_ASKING, _FOLLOWING = Turn("user", "Hi"), Turn("user", _OTHER_MARK)
_CALLING = Turn("assistant", "", calls=(ToolCall("probe", json.dumps({"key": MARK}), "call_1"),))
_RESULT = Turn("tool", _OTHER_MARK)
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_FUNCTION = {"name": "probe", "description": "Plkjmark", "parameters": _PARAMETERS}
_TOOLS = json.dumps([{"type": "function", "function": _FUNCTION}])

_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_CLOSING = re.compile(r"end|eo[st]|return|^.?/|turn\|>", re.IGNORECASE)


class ChatError(Exception):
    """The template refuses a conversation, or hides its answers."""


class Ending(NamedTuple):
    """How a template's last answer becomes one that stops."""

    trailer: str  # that it puts after the marker which stops
    lacking: str  # that marker, where it is the next turn's first
    marker: str


class _CallStyle(NamedTuple):
    has_objects: bool  # as arguments, or else JSON
    no_content: str | None
    has_short_ids: bool


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.notes: dict[str, None] = {}
        self.added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        self.stops = tuple(end for end in (tokenizer.eos_token, *TURN_ENDS) if end in self.added)
        self._tokenizer = tokenizer

    def render(self, turns: Sequence[Turn], tools: str = "", *, prompting: bool = False) -> str:
        if tools and not self._shows_tools:
            self.note_as_text("tools", "in the system prompt")
            turns, tools = _with_tools_as_text(turns, tools), ""
        if any(turn.calls for turn in turns) and not self._call_style:
            self.note_as_text("tool calls", "between <tool_call> and </tool_call>")
            turns = list(map(_with_calls_as_text, turns))
        if any(turn.role == "tool" for turn in turns) and not self._shows_results:
            self.note_as_text("tools' results", "in the user's turn")
            turns = _with_results_as_text(turns)
        if turns and turns[0].role == "system" and not self._shows_system:
            self.note_as_text("a system prompt", "in the user's first turn")
            turns = _joined([turns[0]._replace(role="user"), *turns[1:2]]) + list(turns[2:])
        style = self._call_style if any(turn.calls for turn in turns) else None
        return self._apply(self._messages(turns, style), tools, prompting)

    def note_as_text(self, what: str, where: str) -> None:
        self.notes[f"The chat template has no place for {what}, so snugfit puts that {where}."] = (
            None
        )

    @functools.cached_property
    def ending(self) -> Ending:
        chat = [_ASKING, Turn("assistant", MARK)]
        last = self.render(chat).rpartition(MARK)[2]
        if markers := self._markers(last):
            stops = [marker for marker in markers if marker[0] in self.stops]
            closing = [marker for marker in markers if _CLOSING.search(marker[0])]
            marker = stops[0] if stops else (closing or markers)[-1]
            return Ending(last[marker.end() :], "", marker[0])
        between = self.render([*chat, _FOLLOWING]).rpartition(MARK)[2].partition(_OTHER_MARK)[0]
        return self._opening(last, between)

    @functools.cached_property
    def call_ending(self) -> Ending:
        if not (self.ending.lacking and self._call_style):
            return self.ending
        called, answered = (self.render([_ASKING, _CALLING, *more]) for more in ([], [_RESULT]))
        return self._opening("", answered.removeprefix(called) * answered.startswith(called))

    def _opening(self, last: str, between: str) -> Ending:
        if markers := self._markers(between):
            return Ending(last, between[: markers[0].end()], markers[0][0])
        return Ending(last, "", "")

    def _markers(self, text: str) -> list[re.Match[str]]:
        present = sorted((t for t in self.added if t.strip() and t in text), key=len, reverse=True)
        return list(re.finditer("|".join([*map(re.escape, present), _MARKER]), text))

    @functools.cached_property
    def _takes_parts(self) -> bool:
        """Some templates of models that also see take nothing else."""

        def shows(content: object) -> bool:
            return MARK in self._try([{"role": "user", "content": content}])

        return not shows(MARK) and shows([{"type": "text", "text": MARK}])

    @functools.cached_property
    def shows_reasoning(self) -> bool:
        return MARK in self._try(self._messages([_ASKING, Turn("assistant", "Hi", MARK)], None))

    @functools.cached_property
    def _shows_system(self) -> bool:
        return MARK in self._try(self._messages([Turn("system", MARK), _ASKING], None))

    @functools.cached_property
    def _shows_tools(self) -> bool:
        return str(_FUNCTION["description"]) in self._try(self._messages([_ASKING], None), _TOOLS)

    @functools.cached_property
    def _call_style(self) -> _CallStyle | None:
        for settings in itertools.product((True, False), ("", None), (False, True)):
            style = _CallStyle(*settings)
            text = self._try(self._messages([_ASKING, _CALLING], style), _TOOLS)
            if MARK in text and f'\\"{MARK}' not in text and "'key'" not in text:
                return style
        return None

    @functools.cached_property
    def _shows_results(self) -> bool:
        calling = _CALLING if self._call_style else _with_calls_as_text(_CALLING)
        messages = self._messages([_ASKING, calling, _RESULT], self._call_style)
        return _OTHER_MARK in self._try(messages, _TOOLS)

    def _messages(self, turns: Sequence[Turn], style: _CallStyle | None) -> list[dict[str, Any]]:
        messages, awaited = [], list[ToolCall]()
        for number, turn in enumerate(turns):
            content = (
                [{"type": "text", "text": turn.content}] if self._takes_parts else turn.content
            )
            message: dict[str, Any] = {"role": turn.role, "content": content}
            if turn.reasoning:  # each family has its own name for it
                message |= dict.fromkeys(
                    ("reasoning_content", "reasoning", "thinking"), turn.reasoning
                )
            if style and turn.calls:
                awaited = [
                    c._replace(id=c.id or f"call_{number}_{n}") for n, c in enumerate(turn.calls)
                ]
                message["tool_calls"] = [_call_fields(call, style) for call in awaited]
                message["content"] = content if turn.content else style.no_content
            if style and turn.role == "tool" and awaited:
                call = next((call for call in awaited if call.id == turn.call_id), awaited[0])
                awaited.remove(call)
                message |= {"tool_call_id": _id(call, style), "name": call.name}
            messages.append(message)
        return messages

    def _try(self, messages: list[dict[str, Any]], tools: str = "") -> str:
        with contextlib.suppress(ChatError):
            return self._apply(messages, tools, prompting=messages[-1]["role"] != "assistant")
        return ""

    def _apply(self, messages: list[dict[str, Any]], tools: str, prompting: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=json.loads(tools) if tools else None,
                chat_template=None if self._tokenizer.chat_template else PLAIN_TEMPLATE,
                tokenize=False,
                add_generation_prompt=prompting,
            )
        except (TemplateError, ValueError, TypeError, LookupError) as error:
            raise ChatError(f"the model's chat template refuses it ({error})") from error
        return text


def _id(call: ToolCall, style: _CallStyle) -> str:
    is_fit = not style.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", call.id)
    return call.id if is_fit else xxhash.xxh64_hexdigest(call.id.encode())[:9]


def _call_fields(call: ToolCall, style: _CallStyle) -> dict[str, Any]:
    arguments = json.loads(call.arguments) if style.has_objects else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _id(call, style), "type": "function", "function": function}


def _with_tools_as_text(turns: Sequence[Turn], tools: str) -> list[Turn]:
    lines = "\n".join(
        json.dumps(tool["function"], ensure_ascii=False) for tool in json.loads(tools)
    )
    listed = Turn("system", f"You can call these tools:\n<tools>\n{lines}\n</tools>")
    count = turns[0].role == "system"
    return _joined([*turns[:count], listed]) + list(turns[count:])


def _with_calls_as_text(turn: Turn) -> Turn:
    calls = (
        f'<tool_call>\n{{"name": {json.dumps(name, ensure_ascii=False)}, '
        f'"arguments": {arguments}}}\n</tool_call>'
        for name, arguments, _ in turn.calls
    )
    return turn._replace(content="\n".join(filter(None, [turn.content, *calls])), calls=())


def _with_results_as_text(turns: Sequence[Turn]) -> list[Turn]:
    def as_text(turn: Turn) -> Turn:
        return Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")

    return _joined([as_text(turn) if turn.role == "tool" else turn for turn in turns])


def _joined(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates insist that the user and the assistant alternate."""
    joined = list(turns[:1])
    for turn in turns[1:]:
        if turn.role == joined[-1].role != "assistant":
            turn = Turn(turn.role, f"{joined.pop().content}\n\n{turn.content}")
        joined.append(turn)
    return joined
