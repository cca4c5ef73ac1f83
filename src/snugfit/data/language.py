"""The shapes of a language model's examples: completions, messages, ShareGPT and Alpaca."""

from collections.abc import Collection
from typing import Any

from snugfit.data.findings import MalformedError, UnusableError, quoted
from snugfit.data.records import Completion, Conversation, Passage, Turn
from snugfit.data.rows import Fields
from snugfit.data.text_files import unix_line_ends

TURN_LISTS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "output", "response")
EXCHANGES = (("question", "answer"), ("input", "output"), ("question", "response"))
DIALOGUE_KEYS = (*TURN_LISTS, "prompt", "instruction", *_ANSWERS)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def is_dialogue(keys: Collection[str]) -> bool:
    asks = "prompt" in keys or "instruction" in keys
    return any(key in keys for key in TURN_LISTS) or (asks and any(k in keys for k in _ANSWERS))


def text_of(value: Any, what: str) -> str:
    """A missing value is empty."""
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        raise MalformedError(f"has {kind} as its {what}, where a single value should be")
    text = str(value).lower() if isinstance(value, bool) else value or ""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise MalformedError(
                f"has half of a surrogate pair, \\u{ord(text[error.start]):x}, in its {what}. "
                "An emoji may have been cut in two"
            ) from None
    return unix_line_ends(text)


def passage(fields: Fields, column: str) -> Passage:
    text = text_of(fields.get(column), "text")
    if not text.strip():
        raise UnusableError("has no text")
    return Passage(text)


def exchange(fields: Fields, question: str, answer: str) -> Conversation:
    """From one of `EXCHANGES`."""
    parts = (text_of(fields.get(key), key) for key in (question, "context"))
    if not (request := "\n\n".join(part for part in parts if part.strip())):
        raise UnusableError(f"has no {question}")
    turns = [Turn("user", request), Turn("assistant", text_of(fields.get(answer), answer))]
    return _conversation(fields, turns)


def dialogue(fields: Fields) -> Completion | Conversation:
    if key := next((key for key in TURN_LISTS if fields.get(key) is not None), None):
        return _conversation(fields, _turns(fields[key], key))
    answer = next((fields[key] for key in _ANSWERS if fields.get(key) is not None), None)
    if "instruction" in fields:
        parts = (text_of(fields.get(key), key) for key in ("instruction", "input", "context"))
        request = "\n\n".join(part for part in parts if part.strip())
        if not request:
            raise UnusableError("has no instruction")
        last = [Turn("user", request), Turn("assistant", text_of(answer, "output"))]
        return _conversation(fields, _history(fields.get("history")) + last)
    if isinstance(fields.get("prompt"), list):
        if not isinstance(answer, list):
            answer = [{"role": "assistant", "content": answer}]
        return _conversation(fields, _turns(fields["prompt"] + answer, "prompt"))
    completion = text_of(answer, "completion")
    if not completion.strip():
        raise UnusableError("has no answer to learn")
    if fields.get("prompt") is None:
        raise UnusableError("has no prompt")
    return Completion(text_of(fields["prompt"], "prompt"), completion)


def _conversation(fields: Fields, turns: list[Turn]) -> Conversation:
    if not any(turn.role == "assistant" and turn.content.strip() for turn in turns):
        raise UnusableError("has no answer to learn")
    if turns[0].role != "system" and (system := text_of(fields.get("system"), "system")).strip():
        turns.insert(0, Turn("system", system))
    return Conversation(tuple(turns))


def _history(pairs: Any) -> list[Turn]:
    if not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise MalformedError('has a history that is not like [["question", "answer"]]')
    roles = ("user", "assistant")
    return [Turn(r, text_of(t, "history")) for p in pairs for r, t in zip(roles, p, strict=True)]


def _turns(messages: Any, key: str) -> list[Turn]:
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise MalformedError(
            f'has {quoted(key)} that is not a list like [{{"role": "user", "content": "Hi"}}]'
        )
    return [_turn({name.strip().lower(): v for name, v in each.items()}) for each in messages]


def _turn(message: dict[str, Any]) -> Turn:
    name = text_of(message.get("role", message.get("from")), "role")
    role = _ROLES.get(name.strip().lower())
    if role is None:
        cause = f"the unknown role {quoted(name)}" if name else "no role"
        raise MalformedError(f"has a turn with {cause}. Use system, user, assistant or tool")
    if message.get("tool_calls") or message.get("function_call"):
        raise UnusableError("has a tool call that is not written as text")
    if "content" not in message and "value" not in message:
        raise MalformedError('has a turn with neither "content" nor "value"')
    content = message.get("content", message.get("value"))
    if not isinstance(content, list):
        return Turn(role, text_of(content, "content"))
    if not all(isinstance(part, dict) and part.get("text") is not None for part in content):
        raise UnusableError("has a turn that is not all text")
    return Turn(role, "".join(text_of(part["text"], "content") for part in content))
