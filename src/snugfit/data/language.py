"""The shapes of a language model's examples: texts, completions, chats and preferences.

Each function takes the fields that it uses out of its row.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

from snugfit.data.findings import Findings, MalformedError, UnusableError, quoted
from snugfit.data.records import Completion, Conversation, Passage, Turn
from snugfit.data.rows import Fields, as_json, is_empty, keyed, take, text_of, unfolded
from snugfit.data.turns import (
    MEDIA_NAMES,
    REASONING_NAMES,
    read_tools,
    read_turns,
    said_in,
    take_reasoning,
)

TURN_LISTS = "messages", "conversations", "conversation"
OTHER_TURN_LISTS = "dialog", "dialogue", "chat", "contents"
SYSTEM_NAMES = "system", "system_prompt", "system_message", "system_instruction"
TOOL_NAMES = "tools", "functions", "available_tools"
CONTEXT_NAMES = "input", "context", "passage", "document", "article", "post", "background"

_REQUESTS = "instruction", "prompt"
_QUESTIONS = "question", "query", "problem", "inputs", "user", "human", "q", *CONTEXT_NAMES
_COMPLETIONS = "completion", "output", "response"
_ANSWERS = (
    *("solution", "answer", "answers", "outputs", "targets", "reply", "assistant", "summary"),
    *("highlights", "target", "a"),
)
_TEXTS_ANSWERS = "answer", "answers", "summary", "highlights", "chosen"
_CHOSEN = "chosen", "chosen_response", "preferred_output"
_REJECTED = "rejected", "rejected_response", "non_preferred_output"
_REASONING = *REASONING_NAMES, "cot", "complex_cot", "chain_of_thought"

# Those that can be told from a title above a table.
DIALOGUE_KEYS = (
    *TURN_LISTS,
    *_REQUESTS,
    *_COMPLETIONS,
    *_CHOSEN,
    *SYSTEM_NAMES[1:],
    *("answer", "problem", "solution"),
)

_VERDICTS = "label", "verdict", "correct", "is_correct", "accepted", "desirable", "kto_tag"
_OPINIONS = "rating", "feedback", "quality", "vote", "score"  # whose numbers are on a scale
_WORDS = {
    **dict.fromkeys(("true", "yes", "good", "correct", "accepted", "up", "thumbs_up"), True),
    **dict.fromkeys(("false", "no", "bad", "incorrect", "wrong", "rejected"), False),
    **dict.fromkeys(("down", "thumbs_down"), False),
}
_NUMBERS = {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False}


def is_dialogue(keys: Collection[str]) -> bool:
    """Whether it is one whatever else its rows have."""

    def has(*names: str) -> bool:
        return any(name in keys for name in names)

    if has(*TURN_LISTS) or (has(*_REQUESTS) and has(*_COMPLETIONS)):
        return True
    return "text" not in keys and (has(*OTHER_TURN_LISTS) or (has(*_CHOSEN) and has(*_REJECTED)))


def exchange_of(keys: Collection[str]) -> tuple[str, str] | None:
    """The names of a question and of its answer, unless there is a whole text."""
    question = next((name for name in (*_REQUESTS, *_QUESTIONS) if name in keys), None)
    answer = next((name for name in (*_COMPLETIONS, *_ANSWERS) if name in keys), None)
    question = question or ("source" if answer == "target" and "source" in keys else None)
    return (question, answer) if question and answer and "text" not in keys else None


def passage(fields: Fields, column: str, *, is_chosen: bool) -> Passage:
    """Unless the user has chosen its column, it must not leave a question or an answer out."""
    if not (text := text_of(take(fields, column), "text")):
        raise UnusableError("has no text")
    names = (
        ()
        if is_chosen
        else fields.keys() & {*_REQUESTS, "question", *_COMPLETIONS, *_TEXTS_ANSWERS}
    )
    for name in sorted(names):
        if not is_empty(fields[name]) and str(fields[name]).strip() not in text:
            raise MalformedError(
                f"has {quoted(name)} beside its {quoted(column)}. Name a question with "
                f"--text-column and its answer with --label-column, or pass --text-column {column} "
                "to learn that alone"
            )
    return Passage(text)


class Dialogues:
    def __init__(
        self, ignored: Collection[str], findings: Findings, roles: Mapping[str, str]
    ) -> None:
        """`roles` has the columns that the user has named, by the usual names for them."""
        self._ignored, self._findings, self._roles = ignored, findings, roles

    def __call__(self, fields: Fields) -> Completion | Conversation:
        named = {role: fields.pop(column, None) for role, column in self._roles.items()}
        # Any other column of such a name is left over, under a name that no step below takes.
        fields.update({f"another {role}": fields[role] for role in named if role in fields} | named)
        if take(fields, *MEDIA_NAMES):
            raise UnusableError("has an image, a sound or a video")
        _require_good(fields)
        if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:
            fields.update(keyed(fields.pop("input")))  # OpenAI's preferences
        chosen, rejected = take(fields, *_CHOSEN), take(fields, *_REJECTED)
        if chosen is not None:
            self._findings.note("Of preference pairs, only the chosen answers are learned.")
            return self._preferred(fields, chosen, rejected)
        if turns := self._listed(fields):
            answer = _take_answer(fields) if turns[-1].role != "assistant" else None
            more = [] if answer is None else self._answer(answer, fields)
            return _conversation(fields, turns + more)
        return self._exchange(fields, _question_key(fields), _take_answer(fields))

    def _listed(self, fields: Fields) -> list[Turn]:
        key = next((key for key in TURN_LISTS if not is_empty(fields.get(key))), None)
        key = key or next((key for key in OTHER_TURN_LISTS if _are_turns(fields.get(key))), None)
        return self._turns(fields.pop(key), key, fields) if key else []

    def _turns(self, value: Any, key: str, fields: Fields) -> list[Turn]:
        value = unfolded(value)
        return read_turns([value] if isinstance(value, dict) else value, key, fields, self._ignored)

    def _answer(self, value: Any, fields: Fields) -> list[Turn]:
        if _are_turns(value):
            return self._turns(value, "completion", fields)
        value = as_json(value, "answers") if isinstance(value, list | dict) else value
        return [Turn("assistant", text_of(value, "answer"), take_reasoning(fields, *_REASONING))]

    def _exchange(self, fields: Fields, key: str | None, answer: Any) -> Completion | Conversation:
        if is_empty(answer):
            raise UnusableError("has no answer to learn")
        if key is None or (key == "prompt" and fields[key] is None):
            raise UnusableError(f"has no {key or 'prompt'}")
        if _are_turns(fields[key]):
            turns = self._turns(fields.pop(key), key, fields)
            return _conversation(fields, turns + self._answer(answer, fields))
        parts = [text_of(fields.pop(key), key)]
        for name in ("prompt", "question", "query", "text", *CONTEXT_NAMES):
            more = _context(fields.get(name), name)
            # Data sets often have the whole row once more, in some model's template.
            if more.strip() and (name in CONTEXT_NAMES or not parts[0] or parts[0] not in more):
                parts.append(more)
                del fields[name]
        request = "\n\n".join(part for part in parts if part.strip())
        history = take(fields, "history")
        earlier = (
            self._turns(history, "history", fields) if _are_turns(history) else _pairs(history)
        )
        chat = _conversation(
            fields, [*earlier, Turn("user", request), *self._answer(answer, fields)]
        )
        said = chat.turns[-1].content
        is_bare = chat == Conversation((Turn("user", request), Turn("assistant", said)))
        if key == "prompt" and is_bare and not _are_turns(answer):
            return Completion(request or parts[0], said)
        if not request:
            raise UnusableError(f"has no {key}")
        return chat

    def _preferred(self, fields: Fields, chosen: Any, rejected: Any) -> Completion | Conversation:
        """What comes before the chosen answer is only its context."""
        if _are_turns(chosen):
            turns = self._turns(chosen, "chosen", fields)
            if any(turn.role == "user" for turn in turns):  # it has its own prompt
                for name in (*TURN_LISTS, "prompt"):
                    if _are_turns(copy := fields.pop(name, None)) and turns[0].role != "system":
                        turns[:0] = [t for t in self._turns(copy, name, {}) if t.role == "system"]
                asked = 1 + max(at for at, turn in enumerate(turns) if turn.role == "user")
                return _conversation(fields, _as_context(turns[:asked]) + turns[asked:])
        if earlier := self._listed(fields):
            return _conversation(fields, _as_context(earlier) + self._answer(chosen, fields))
        if key := _question_key(fields):
            found = self._exchange(fields, key, chosen)
            if isinstance(found, Completion):
                return found
            count = len(self._answer(chosen, {}))
            return found._replace(turns=(*_as_context(found.turns[:-count]), *found.turns[-count:]))
        good, bad = text_of(chosen, "chosen"), text_of(rejected, "rejected")
        shared = os.path.commonprefix([good, bad])
        start = shared.rfind("Assistant:") + len("Assistant:") if "Assistant:" in shared else None
        start = start or max(shared.rfind(" "), 0)
        if not start:
            raise UnusableError("has no prompt")
        if not good[start:].strip():
            raise UnusableError("has no answer to learn")
        return Completion(good[:start], good[start:])


def _question_key(fields: Fields) -> str | None:
    present = [name for name in (*_REQUESTS, *_QUESTIONS) if name in fields]
    present = present or [name for name in ("source", "text") if name in fields]
    if present[:1] == ["instruction"]:  # which may be empty, beside an input
        return "instruction"
    return next((name for name in present if not is_empty(fields[name])), next(iter(present), None))


def _take_answer(fields: Fields) -> Any:
    """SQuAD and its like list the `answers` that would do."""
    if (answers := unfolded(fields.get("answers"))) and not _are_turns(answers):
        answers = answers.get("text", answers) if isinstance(answers, dict) else answers
        fields["answers"] = next(iter(answers), None) if isinstance(answers, list) else answers
    return take(fields, *_COMPLETIONS, *_ANSWERS)


def _are_turns(value: Any) -> bool:
    value = unfolded(value)
    first = value[0] if isinstance(value, list) and value else value
    keys = keyed(first).keys() if isinstance(first, dict) else set()
    return bool(keys & {"role", "from"} and keys & {"content", "value", "parts", "tool_calls"})


def _context(value: Any, name: str) -> str:
    values = value if isinstance(value, list) else [value]
    texts = (
        as_json(each, name) if isinstance(each, dict) else text_of(each, name) for each in values
    )
    return "\n\n".join(texts)


def _as_context(turns: Collection[Turn]) -> list[Turn]:
    return [turn._replace(is_context=turn.role == "assistant") for turn in turns]


def _conversation(fields: Fields, turns: list[Turn]) -> Conversation:
    if not any(turn.is_learned for turn in turns):
        raise UnusableError("has no answer to learn")
    system, tools = said_in(take(fields, *SYSTEM_NAMES)), take(fields, *TOOL_NAMES)
    if system and turns[0].role != "system":
        turns.insert(0, Turn("system", system))
    elif system.strip() not in turns[0].content:
        turns[0] = Turn("system", f"{system}\n\n{turns[0].content}")
    return Conversation(tuple(turns), read_tools(tools) if tools else "")


def _pairs(history: Any) -> list[Turn]:
    if not (pairs := unfolded(history)):
        return []
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise MalformedError('has a history that is not like [["question", "answer"]]')
    roles = ("user", "assistant")
    return [Turn(r, text_of(t, "history")) for p in pairs for r, t in zip(roles, p, strict=True)]


def _require_good(fields: Fields) -> None:
    is_flag = str(fields.get("chosen")).lower() in ("true", "false") and "rejected" not in fields
    for name in (*_VERDICTS, *_OPINIONS, *["chosen"] * is_flag):
        if isinstance(value := fields.get(name), str | int | float):
            written = str(value).strip().lower().replace(" ", "_")
            is_good = _WORDS.get(written, _NUMBERS.get(written) if name in _VERDICTS else None)
            if is_good is False:
                raise UnusableError(f"has an answer that its {quoted(name)} marks as bad")
            if name == "label" and not is_good and written.isdigit():
                raise MalformedError(
                    f"has the label {written}, which is no verdict on its answer. Pass --task text "
                    "to learn the labels, or --ignore-columns label to learn every answer"
                )
            if is_good:
                del fields[name]
