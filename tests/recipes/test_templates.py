"""The whole answer and the token that stops it are learned, whatever a template's habits."""

import itertools
import json

import pytest

from snugfit.data.records import Conversation, ToolCall, Turn
from snugfit.recipes.models.sequences import Encoder
from snugfit.recipes.models.templates import ChatError
from support.tiny_models import CHATML, tokenizer


def chatml(answer, prompt="", head=""):
    """With this for what the assistant says."""
    said = f"{{% if m.role == 'assistant' %}}{answer}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
    return head + CHATML.replace("{{ m.content }}", said).replace(
        "assistant\n{%", f"assistant\n{prompt}{{%"
    )


BARE = "{{ m.content.split('</think>')[-1] | trim }}"
THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
LAST_THOUGHT = "{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}"
TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}@{% endfor %}"
OBJECTS = CALLS.replace("@", "{{ c.function.arguments | tojson }}")

HABITS = {
    "no place for anything": CHATML,
    "only the last thought": chatml(LAST_THOUGHT),
    "opens a thought": chatml(LAST_THOUGHT, "<think>\n"),
    "closes a thought": chatml(LAST_THOUGHT, "<think>\n\n</think>\n\n"),
    "every thought": chatml(THOUGHT + "{{ m.content }}"),
    "strips thoughts": chatml(BARE, "<think>\n"),
    "calls": chatml("{{ m.content }}" + OBJECTS, head=TOOLS),
    "calls as strings": chatml(
        "{{ m.content }}" + CALLS.replace("@", "{{ '' + c.function.arguments }}"), head=TOOLS
    ),
    "calls or words": chatml("{{ '' if m.tool_calls else m.content }}" + OBJECTS, head=TOOLS),
    "nine-letter ids": chatml(
        "{{ m.content }}"
        "{{ raise_exception('id') if m.tool_calls and m.tool_calls[0].id | length != 9 }}"
        + OBJECTS,
        head=TOOLS,
    ),
    "two closing tokens": chatml("{{ m.content }}<|done|>")
    + "{{ '' if add_generation_prompt else '<|start|>assistant\n' }}",
    "the next turn stops it": "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}",
    "nothing stops it": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}",
    "strict turns": "{% for m in messages %}{{ raise_exception('alternate') if m.role != "
    "loop.cycle('user', 'assistant') }}{% endfor %}" + CHATML,
    "the system comes last": "{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'assistant' %} "
    "{{ m.content }}<|end|>{% else %}[INST]{{ messages[0].content if loop.last and "
    "messages[0].role == 'system' }} {{ m.content }}[/INST]{% endif %}{% endfor %}",
    "only parts": CHATML.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"
    ),
}

SYSTEM = Turn("system", "Systemwords that go on for some while, as they do.")
FIRST, SECOND = Turn("user", "Question1"), Turn("user", "Question2")
CALL = ToolCall("switch", '{"lamp": "Lampname"}', "c1")
DESCRIBED = json.dumps(
    [{"type": "function", "function": {"name": "switch", "description": "Toolwords"}}]
)


def answer(number, content=None, **fields):
    return Turn("assistant", f"Answer{number}" if content is None else content, **fields)


# Each with the words of its answers, and those that are only read.
CHATS = {
    "plain": (
        Conversation((SYSTEM, FIRST, answer(1), SECOND, answer(2))),
        [["Answer1"], ["Answer2"]],
        ["Systemwords", "Question1", "Question2"],
    ),
    "reasoning": (
        Conversation(
            (FIRST, answer(1, reasoning="Why1"), SECOND, answer(2, "<think>Why2</think> Answer2"))
        ),
        [["Why1", "Answer1"], ["Why2", "Answer2"]],
        ["Question1", "Question2"],
    ),
    "tools": (
        Conversation(
            (FIRST, answer(1, calls=(CALL,)), Turn("tool", "Result"), answer(2)), DESCRIBED
        ),
        [["Answer1", "switch", "Lampname"], ["Answer2"]],
        ["Toolwords", "Question1", "Result"],
    ),
    "weights": (
        Conversation((FIRST, answer(1, is_context=True), SECOND, answer(3, ""), FIRST, answer(2))),
        [["Answer2"]],
        ["Answer1"],
    ),
}


def encoder_for(template):
    made = tokenizer(template)
    made.add_tokens(["<|user|>", "<|assistant|>", "<|done|>"], special_tokens=True)
    return Encoder(made, 4096), made


def runs(made, items, wanted):
    pairs = (zip(item.ids, item.learned, strict=True) for *_, item in items)
    groups = (group for some in pairs for group in itertools.groupby(some, lambda pair: pair[1]))
    return [made.decode([n for n, _ in run]) for is_learned, run in groups if is_learned == wanted]


@pytest.mark.parametrize("habit", HABITS)
def test_each_answer_is_learned_once_and_whole(habit):
    encoder, made = encoder_for(HABITS[habit])
    stop = "<|user|>" if habit == "the next turn stops it" else "<|end|>"
    for chat, answers, context in CHATS.values():
        items = list(encoder.items(chat))
        learned, last_read = runs(made, items, True), "".join(runs(made, items[-1:], False))
        for text, words in zip(learned, answers, strict=True):
            assert all(text.count(word) == 1 for word in words), text
            assert text.endswith(stop), text
            assert (text.count(stop), text.count("</think>") <= 1) == (1, True), text
        assert all(word in last_read and word not in "".join(learned) for word in context)
        assert [encoder.encode(chat, start, end) for start, end, _ in items] == [
            i for *_, i in items
        ]


@pytest.mark.parametrize("habit", ["only the last thought", "opens a thought", "calls"])
def test_the_tokens_are_those_of_transformers(habit):
    encoder, made = encoder_for(HABITS[habit])
    function = {"name": "switch", "arguments": {"lamp": "Lampname"}}
    last = (
        {"tool_calls": [{"function": function}]}
        if habit == "calls"
        else {"reasoning_content": "Why"}
    )
    messages = [
        {"role": "user", "content": "Question1"},
        {"role": "assistant", "content": "Answer1"} | last,
    ]
    turn = answer(1, calls=(CALL,)) if habit == "calls" else answer(1, reasoning="Why")
    tools = DESCRIBED * (habit == "calls")
    encoded = encoder.encode(Conversation((FIRST, turn), tools))
    options = {"tools": json.loads(tools or "null"), "return_dict": False}
    assert [*encoded.ids, *made.encode("\n")] == made.apply_chat_template(messages, **options)
    prompt = made.apply_chat_template(messages[:1], add_generation_prompt=True, **options)
    assert encoded.ids[: encoded.learned.index(True)] == prompt
    assert not encoder.template.notes


@pytest.mark.parametrize("habit", ["no place for anything", "only the last thought"])
def test_a_chat_with_no_reasoning_takes_one_pass(habit):
    assert len(list(encoder_for(HABITS[habit])[0].items(CHATS["plain"][0]))) == 1


def test_what_is_written_as_text_is_noted():
    encoder, _ = encoder_for(CHATML)
    encoder.encode(CHATS["tools"][0])
    assert [note.split(",")[0].rpartition(" for ")[2] for note in encoder.template.notes] == [
        "tools",
        "tool calls",
    ]


def test_a_template_that_cuts_an_answer_is_refused():
    with pytest.raises(ChatError, match="does not show all"):
        encoder_for(chatml("{{ m.content[:4] }}"))[0].encode(CHATS["plain"][0])
