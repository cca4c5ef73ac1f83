"""A dialogue's row, cut down to what a run of format 1 has learned of it."""

from collections.abc import Collection
from typing import Any

from snugfit.data.findings import UnusableError
from snugfit.data.language import TURN_LISTS
from snugfit.data.rows import Fields, keyed

_ANSWERS = "completion", "output", "response"
_EXCHANGES = ("question", "answer"), ("input", "output"), ("question", "response")


def are_dialogues(names: Collection[str]) -> bool:
    asks = "prompt" in names or "instruction" in names
    if asks and any(name in names for name in _ANSWERS):
        return True
    return "text" not in names and any({*pair} <= {*names} for pair in _EXCHANGES)


def cut_down(fields: Fields) -> Fields:
    def only(*names: str) -> Fields:
        return {name: fields[name] for name in names if name in fields}

    if key := next((key for key in TURN_LISTS if fields.get(key) is not None), None):
        turns = _turns(fields[key])
        has_system = any(turn["role"] in ("system", "developer") for turn in turns[:1])
        return {key: turns} | ({} if has_system else only("system"))
    if "instruction" in fields:
        return only("instruction", "input", "context", "history", "system", *_ANSWERS)
    if isinstance(fields.get("prompt"), list):
        lists = {name: value for name, value in fields.items() if isinstance(value, list)}
        turns_by_name = {
            name: _turns(lists[name]) for name in ("prompt", *_ANSWERS) if name in lists
        }
        return only("system", *_ANSWERS) | turns_by_name
    if "prompt" in fields and only(*_ANSWERS):
        return only("prompt", *_ANSWERS)
    exchange = next((pair for pair in _EXCHANGES if fields.keys() >= set(pair)), ())
    return only(*exchange, "context", "system")


def _turns(messages: Any) -> list[Fields]:
    turns = []
    for message in map(keyed, messages):
        role = str(message.get("role", message.get("from"))).strip().lower()
        content = message.get("content", message.get("value"))
        parts = content if isinstance(content, list) else ()
        has_others = not all(isinstance(p, dict) and p.get("text") is not None for p in parts)
        if message.get("tool_calls") or message.get("function_call") or has_others:
            raise UnusableError("has a turn that is not all text")
        content = "".join(part["text"] for part in parts) if parts else content
        turns.append({"role": "assistant" if role == "function_call" else role, "content": content})
    return turns
