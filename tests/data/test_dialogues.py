"""Chats with all that they hold: tools, reasoning, weights and preferences."""

import csv
import io
import json

import pytest

from snugfit.data.opening import open_for_evaluation
from snugfit.data.records import Completion, Conversation, ToolCall, Turn
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError

ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
BAD = {"role": "assistant", "content": "B"}
Q, A = Turn("user", "Q"), Turn("assistant", "A")
CONTEXT = Turn("assistant", "B", is_context=True)

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"n": {"maximum": 9}}}}
TOOLS = json.dumps([{"type": "function", "function": FUNCTION}])
CALL = {"name": "f", "arguments": {"n": 2}}
CALLED = Conversation(
    (Q, Turn("assistant", "", calls=(ToolCall("f", '{"n": 2}'),)), Turn("tool", '{"ok": 1}'), A),
    TOOLS,
)


def chat(*turns):
    return Conversation(turns)


def said(role, **fields):
    return {"role": role, **fields}


def opened(write, *rows, name="a.jsonl", task=None, hints=None):
    if name.endswith(".jsonl"):
        content = "\n".join(map(json.dumps, rows))
    else:  # as pandas prints a list, or as JSON
        spell = repr if name == "repr.csv" else json.dumps
        cells = ([v if isinstance(v, str) else spell(v) for v in row.values()] for row in rows)
        csv.writer(file := io.StringIO()).writerows([rows[0], *cells])
        content = file.getvalue()
    return open_for_evaluation(write(name, content), task, hints or Hints(), ())


SHAPES = {
    "OpenAI's tools": (
        {
            "messages": [
                ASK,
                said("assistant", tool_calls=[{"function": CALL | {"arguments": '{"n": 2}'}}]),
                said("tool", content='{"ok": 1}'),
                ANSWER,
            ],
            "tools": json.loads(TOOLS),
        },
        CALLED,
    ),
    "ShareGPT's tools": (
        {
            "conversations": [
                {"from": "human", "value": "Q"},
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": {"ok": 1}},
                {"from": "gpt", "value": "A"},
            ],
            "tools": json.dumps([FUNCTION]),
        },
        CALLED,
    ),
    "tools as parts": (
        {
            "messages": [
                ASK,
                said("assistant", content=[{"type": "tool_use", "name": "f", "input": {"n": 2}}]),
                said("user", content=[{"type": "tool_result", "content": '{"ok": 1}'}]),
                said("assistant", content=[{"type": "text", "value": "A"}]),
            ],
            "tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}],
        },
        CALLED,
    ),
    "reasoning": (
        {"messages": [ASK, ANSWER | {"reasoning_content": "R"}]},
        chat(Q, A._replace(reasoning="R")),
    ),
    "reasoning as a part": (
        {
            "messages": [
                ASK,
                said("assistant", content=[{"type": "thinking", "thinking": "R"}, "A"]),
            ]
        },
        chat(Q, A._replace(reasoning="R")),
    ),
    "reasoning as a column": (
        {"Question": "Q", "Complex_CoT": "R", "Response": "A"},
        chat(Q, A._replace(reasoning="R")),
    ),
    "weights": (
        {"messages": [ASK, BAD | {"weight": 0}, ASK, ANSWER | {"weight": 1}]},
        chat(Q, CONTEXT, Q, A),
    ),
    "a system prompt": (
        {"id": "7", "system_prompt": "S", "question": "Q", "response": "A"},
        chat(Turn("system", "S"), Q, A),
    ),
    "a prompt's input": ({"prompt": "Q", "input": "I", "output": "A"}, Completion("Q\n\nI", "A")),
    "a prompt's system": (
        {"system": "S", "prompt": "Q", "completion": "A"},
        chat(Turn("system", "S"), Q, A),
    ),
    "other names": ({"problem": "Q", "solution": "A"}, chat(Q, A)),
    "a text to work on": (
        {"instruction": "Q", "text": "T", "output": "A"},
        chat(Turn("user", "Q\n\nT"), A),
    ),
    "a summary": ({"document": "Q", "summary": "A"}, chat(Q, A)),
    "a list as an answer": (
        {"input": "Q", "output": ["A", 2]},
        chat(Q, A._replace(content='["A", 2]')),
    ),
    "an answer after turns": ({"messages": [ASK], "response": "A"}, chat(Q, A)),
    "Gemini's names": (
        {
            "systemInstruction": {"parts": [{"text": "S"}]},
            "contents": [
                said("user", parts=[{"text": "Q"}]),
                said("model", parts=[{"text": "R", "thought": True}, {"text": "A"}]),
            ],
        },
        chat(Turn("system", "S"), Q, A._replace(reasoning="R")),
    ),
    "a verdict": ({"prompt": "Q", "completion": "A", "label": True}, Completion("Q", "A")),
    "a preference after turns": (
        {"conversations": [ASK, BAD, ASK], "chosen": ANSWER, "rejected": BAD},
        chat(Q, CONTEXT, Q, A),
    ),
    "a preference of chats": (
        {"prompt": "Q", "chosen": [ASK, BAD, ASK, ANSWER], "rejected": [ASK, BAD, ASK, BAD]},
        chat(Q, CONTEXT, Q, A),
    ),
    "a preference of answers": (
        {"prompt": [ASK, BAD, ASK], "chosen": [ANSWER], "rejected": [BAD]},
        chat(Q, CONTEXT, Q, A),
    ),
    "a preference of texts": ({"question": "Q", "chosen": "A", "rejected": "B"}, chat(Q, A)),
    "a preference of transcripts": (
        {"chosen": "Human: Q\n\nAssistant: It is A", "rejected": "Human: Q\n\nAssistant: It is B"},
        Completion("Human: Q\n\nAssistant:", " It is A"),
    ),
}


@pytest.mark.parametrize("name", ["a.jsonl", "json.csv", "repr.csv"])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_field_is_honoured(write, shape, name):
    row, expected = SHAPES[shape]
    if name == "repr.csv" and shape == "a list as an answer":  # in a cell, it is just a text
        expected = chat(Q, A._replace(content="['A', 2]"))
    data = opened(write, row, name=name)
    assert (data.task, list(data.test)) == (Task.LANGUAGE, [expected])
    assert ["preference" in note for note in data.notes] == [True] * ("preference" in shape)


def test_answers_that_would_do(write):
    row = {"context": "C", "question": "Q", "answers": {"text": ["A", "a"], "answer_start": [0, 1]}}
    assert list(opened(write, row).test) == [chat(Turn("user", "Q\n\nC"), A)]


def test_what_must_not_be_learned_is_left_out_and_listed(write):
    rows = {
        "no answer": {"messages": [ASK, said("assistant", content=None)]},
        "no answer to": {"messages": [ASK, ANSWER | {"weight": 0}]},
        "marks as bad": {"messages": [ASK, BAD], "label": False},
        "'rating' marks": {"messages": [ASK, BAD], "rating": "thumbs down"},
        "weight of 0": {"messages": [ASK, BAD], "weight": 0.0},
        "an image": {"messages": [ASK, BAD], "image": "1.jpg"},
        "has an image": {"messages": [said("user", content=[{"type": "image"}]), BAD]},
        "not a JSON object": {
            "messages": [ASK, said("assistant", tool_calls=[CALL | {"arguments": "{n"}])]
        },
    }
    data = opened(write, {"messages": [ASK, ANSWER], "rating": 1}, *rows.values())
    assert list(data.test) == [chat(Q, A)]
    for cause, entry in zip(rows, data.skipped, strict=True):
        assert cause in entry


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"messages": [ASK, ANSWER], "context": "C"}, "context"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "weight"),
        ({"messages": [ASK, ANSWER | {"mask": True}]}, "mask"),
        ({"question": "Q", "choices": ["A", "B"], "answer": "A"}, "choices"),
        ({"text": "A", "system": "S"}, "system"),
    ],
)
def test_a_field_that_cannot_be_honoured_stops_the_run(write, row, name):
    with pytest.raises(DataError, match=f"line 1 .*--ignore-columns {name}"):
        opened(write, row)
    data = opened(write, row, hints=Hints(ignored=(name,)))
    assert (len(list(data.test)), data.notes) == (1, ())


def test_other_fields_are_named_wherever_they_first_appear(write):
    late = {"messages": [ASK | {"name": "Ann"}, ANSWER], "topic": "T", "uuid": "1", "note": ""}
    data = opened(write, *[{"messages": [ASK, ANSWER]}] * 300, late)
    assert data.notes == ("These fields are not used: 'topic', 'messages.name'.",)


def test_a_switch_is_no_reasoning(write):
    data = opened(write, {"input": "Q", "output": "A", "reasoning": "on"})
    assert (list(data.test), "'reasoning'" in data.notes[0]) == ([chat(Q, A)], True)


def test_any_two_columns_can_be_named(write):
    row = {"text": "Q", "summary": "A", "title": "T"}
    with pytest.raises(DataError, match=r"'summary' beside its 'text'.*--label-column"):
        opened(write, row)
    data = opened(write, row, task=Task.LANGUAGE, hints=Hints(label="title"))
    assert list(data.test) == [chat(Q, A._replace(content="T"))]


def test_a_column_with_the_usual_name_of_a_chosen_one_is_named(write):
    row = {"ask": "Q", "say": "A", "instruction": "I", "completion": "C"}
    data = opened(write, row, task=Task.LANGUAGE, hints=Hints(text="ask", label="say"))
    assert list(data.test) == [chat(Q, A)]
    assert "'another instruction', 'another completion'" in data.notes[-1]


def test_answers_beside_labels_need_a_task(write):
    row = {"question": "Q", "answer": "A", "category": "c"}
    with pytest.raises(DataError, match="--task lm or --task text"):
        opened(write, row)
    assert list(opened(write, row, task=Task.LANGUAGE).test) == [chat(Q, A)]


def test_a_run_of_format_1_keeps_its_examples(write):
    names = "OpenAI's tools", "weights", "reasoning", "a prompt's input", "ShareGPT's tools"
    data = opened(write, *(SHAPES[name][0] for name in names[:4]), hints=Hints().for_format_1())
    assert list(data.test) == [chat(Q, Turn(*CONTEXT[:2]), Q, A), chat(Q, A), Completion("Q", "A")]
