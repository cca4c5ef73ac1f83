"""One message of a chat, and a chat's list of tools, in the forms that people write."""

import itertools
import re
from collections.abc import Collection
from typing import Any

from snugfit.data.findings import MalformedError, UnusableError, quoted
from snugfit.data.records import ToolCall, Turn
from snugfit.data.rows import Fields, as_json, is_empty, keyed, take, text_of, unfolded

REASONING_NAMES = "reasoning_content", "reasoning", "thinking", "thought"
MEDIA_NAMES = "image", "images", "image_url", "image_path", "audio", "audios", "video", "videos"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    "chatbot": "assistant",
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
}
_SWITCHES = "on", "off", "true", "false", "low", "medium", "high"
_CONTENT_NAMES = "content", "value", "text", "parts", "message"
_WEIGHT_NAMES = (
    "weight",
    "loss_weight",
    "label",
    "loss",
    "train",
    "training",
    "trainable",
    "loss_mask",
)


def read_turns(messages: Any, key: str, row: Fields, ignored: Collection[str]) -> list[Turn]:
    """What a message has besides goes into `row`, to be named."""
    messages = unfolded(messages)
    if isinstance(messages, list) and messages[1:] and all(type(m) is str for m in messages):
        roles = itertools.cycle(("user", "assistant"))
        messages = [{"role": next(roles), "content": text} for text in messages]
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise MalformedError(
            f'has {quoted(key)} that is not a list like [{{"role": "user", "content": "Hi"}}]'
        )
    turns: list[Turn] = []
    for message in messages:
        fields = {name: value for name, value in keyed(message).items() if name not in ignored}
        turns += _turns(fields)
        row.update({f"{key}.{name}": v for name, v in fields.items() if not is_empty(v)})
    return turns


def read_tools(value: Any) -> str:
    """A function may stand alone, or inside an object that says that it is one."""
    tools = unfolded(value)
    tools = [unfolded(each) for each in (tools if isinstance(tools, list) else [tools])]
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    if not all(isinstance(function, dict) and "name" in function for function in functions):
        raise MalformedError(
            'has tools that are not a list like [{"name": "...", "parameters": {...}}]'
        )
    described = [{"type": "function", "function": _function(each)} for each in functions]
    return as_json(described, "tools") if described else ""


def _function(written: Any) -> Fields:
    names = {"input_schema": "parameters"}
    function = {names.get(name, name): value for name, value in written.items() if name != "type"}
    if "parameters" in function:
        function["parameters"] = unfolded(function["parameters"])
    return function


def _turns(fields: Fields) -> list[Turn]:
    """One, unless tools' results are parts of it."""
    written = text_of(take(fields, "role", "from", "speaker"), "role").strip()
    if (role := _ROLES.get(written.lower())) is None:
        cause = f"the unknown role {quoted(written)}" if written else "no role"
        raise MalformedError(f"has a turn with {cause}. Use system, user, assistant or tool")
    if take(fields, *MEDIA_NAMES):
        raise UnusableError("has an image, a sound or a video")
    has_content = any(name in fields for name in _CONTENT_NAMES)
    content = next((fields.pop(n) for n in _CONTENT_NAMES if fields.get(n) is not None), None)
    if role == "tool":
        return [_result(content, fields)]
    turn = Turn(role, "")
    if role == "assistant":
        calls = take(fields, "tool_calls", "function_call")
        if written.lower().endswith("_call") and isinstance(unfolded(content), list | dict):
            calls, content = content, None
        content = take(fields, "refusal") if content is None else content
        reasoning = take_reasoning(fields, *REASONING_NAMES)
        turn = Turn(role, "", reasoning, _calls(calls), is_context=_is_context(fields))
    else:
        for name in _WEIGHT_NAMES:  # it is not learned in any case
            fields.pop(name, None)
    if not (has_content or turn.calls or role == "assistant"):
        raise MalformedError('has a turn with neither "content" nor "value"')
    return _with_content(turn, content)


def said_in(content: Any) -> str:
    """A text, which may be in parts."""
    if isinstance(parted := unfolded(content), dict) and "parts" in parted:
        content = parted
    return _with_content(Turn("system", ""), content)[-1].content


def take_reasoning(fields: Fields, *names: str) -> str:
    """Some data sets have a switch of that name."""
    thoughts = (name for name in names if str(fields.get(name)).lower() not in _SWITCHES)
    return text_of(take(fields, *thoughts), "reasoning")


def _with_content(turn: Turn, content: Any) -> list[Turn]:
    if isinstance(content, dict) and ("parts" in content or content.keys() <= {"type", "text"}):
        content = content.get("parts", [content])
    if isinstance(content, list):
        return _with_parts(turn, content)
    text = as_json(content, "content") if isinstance(content, dict) else text_of(content, "content")
    return [turn._replace(content=text)]


def _with_parts(turn: Turn, parts: list[Any]) -> list[Turn]:
    results = []
    for part in parts:
        fields = keyed(part) if isinstance(part, dict) else {"text": part}
        kind = text_of(fields.get("type"), "type") or "text"
        if fields.get("thought") is True:
            kind = "reasoning"
        if take(fields, *MEDIA_NAMES) or re.search("image|audio|video|file|document", kind):
            raise UnusableError("has an image, a sound or a video")
        if kind in ("tool_use", "tool_call", "function_call"):
            turn = turn._replace(calls=turn.calls + _calls(fields.get(kind, fields)))
        elif kind == "tool_result":
            results.append(_result(fields.get("content"), fields))
        elif kind in REASONING_NAMES:
            thought = text_of(_first(fields, kind, *_CONTENT_NAMES), "reasoning")
            turn = turn._replace(reasoning=turn.reasoning + thought)
        elif kind.endswith("text") and (text := _first(fields, *_CONTENT_NAMES)) is not None:
            turn = turn._replace(content=turn.content + text_of(text, "content"))
        else:
            raise MalformedError(f"has a part of a turn, of the type {quoted(kind)}, with no text")
    return results if results and not turn.content else [*results, turn]


def _first(fields: Fields, *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _result(content: Any, fields: Fields) -> Turn:
    parts = content if isinstance(content, list) else ()
    if parts and all(isinstance(part, dict) and part.get("type") == "text" for part in parts):
        content = _with_parts(Turn("tool", ""), content)[0].content
    text = as_json(content, "results") if isinstance(content, list | dict) else content
    call_id = text_of(take(fields, "tool_call_id", "tool_use_id"), "id")
    name = text_of(take(fields, "name"), "name")
    return Turn("tool", text_of(text, "content"), call_id=call_id, name=name)


def _calls(value: Any) -> tuple[ToolCall, ...]:
    value, calls = unfolded(value), []
    for written in value if isinstance(value, list) else [value] * (value is not None):
        call = unfolded(written)
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and function.get("name")):
            raise MalformedError(
                'has a tool call that is not like {"name": "...", "arguments": {...}}'
            )
        arguments = unfolded(_first(function, "arguments", "parameters", "input", "args") or {})
        if not isinstance(arguments, dict):
            raise UnusableError("has a tool call whose arguments are not a JSON object")
        name, call_id = text_of(function["name"], "name"), text_of(call.get("id"), "id")
        calls.append(ToolCall(name, as_json(arguments, "arguments"), call_id))
    return tuple(calls)


def _is_context(fields: Fields) -> bool:
    name = next((name for name in _WEIGHT_NAMES if not is_empty(fields.get(name))), None)
    return name is not None and not weight_of(fields.pop(name), name)


def weight_of(value: Any, name: str) -> bool:
    """Whether it is learned."""
    written = text_of(value, name).strip().lower()
    if found := re.fullmatch(r"(?P<one>1(?:[.,]0*)?|true)|0(?:[.,]0*)?|false", written):
        return bool(found["one"])
    raise MalformedError(
        f"has {quoted(written)} as its {name}, and only 0 and 1 can be honoured. To learn all "
        f"alike, pass --ignore-columns {name}"
    )
