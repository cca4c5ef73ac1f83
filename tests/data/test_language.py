import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit.data import json_records, passages
from snugfit.data.findings import Findings
from snugfit.data.opening import open_for_evaluation
from snugfit.data.records import Completion, Conversation, Passage, Turn
from snugfit.data.tasks import Hints, Task
from snugfit.data.text_files import open_text, unix_line_ends
from snugfit.errors import DataError

ASK, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT = Conversation((Turn("user", "Q"), Turn("assistant", "A")))


def everything(path, **options):
    return open_for_evaluation(path, None, Hints(), (), **options)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": " A\n", "url": "u"}, Passage(" A\n")),
        ({"prompt": "Q ", "completion": " A"}, Completion("Q ", " A")),
        ({"question": "Q", "answer": "A"}, CHAT),
        ({"input": "Q", "output": "A"}, CHAT),
        ({"Messages": [ASK, ANSWER]}, CHAT),
        ({"messages": [ASK, {**ANSWER, "content": [{"type": "text", "text": "A"}]}]}, CHAT),
        ({"prompt": [ASK], "completion": [ANSWER]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT),
        ({"instruction": "Q", "input": "", "output": "A", "text": "Q A", "category": "c"}, CHAT),
        (
            {"instruction": "Add", "input": "1, 2", "output": 3, "system": "S"},
            Conversation(
                (Turn("system", "S"), Turn("user", "Add\n\n1, 2"), Turn("assistant", "3"))
            ),
        ),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_shapes(write, name, row, expected):
    data = everything(write(name, json.dumps([row] if name == "a.json" else row)))
    assert (data.task, list(data.test)) == (Task.LANGUAGE, [expected])
    assert type(data.test[0]) is type(expected)


def test_rows_with_nothing_to_learn_are_skipped(write):
    silent = {"role": "assistant", "content": None}
    lines = (json.dumps({"messages": turns}) for turns in ([ASK], [ASK, ANSWER], [], [ASK, silent]))
    data = everything(write("a.jsonl", "\n".join(lines)))
    assert (list(data.test), len(data.skipped)) == ([CHAT], 3)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "narrator", "content": "x"}], "unknown role 'narrator'"),
        (["Hi"], "not a list like"),
        ([{"role": "user"}], "neither"),
        ([{"role": "assistant", "tool_calls": [{}]}], "tool call that is not like"),
    ],
)
def test_malformed_turns(write, messages, cause):
    with pytest.raises(DataError, match=f"line 1 .*{cause}"):
        everything(write("a.jsonl", json.dumps({"messages": messages})))


@given(
    text=st.text(st.sampled_from("ab .\né😀"), min_size=1, max_size=300),
    line_end=st.sampled_from(["\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
    most=st.integers(1, 40),
)
def test_passages_add_up_to_the_file(write, monkeypatch, text, line_end, encoding, most):
    monkeypatch.setattr(passages, "CHUNK_CHARACTERS", 7)

    def cut(data):
        file = open_text(write("a.txt", data), Hints(), Findings())
        spans = list(passages.cut_passages(file, most))
        for span in spans if file.is_plain else ():
            assert data[span.offset_bytes :].startswith(span.text.encode())
        return [unix_line_ends(span.text) for span in spans]

    pieces = cut(text.encode())
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= most
    assert cut(text.replace("\n", line_end).encode(encoding)) == pieces


@given(
    texts=st.lists(st.text(st.sampled_from('a"\\\n]}é😀'), max_size=30), max_size=6),
    indent=st.sampled_from([None, 1]),
    ensure_ascii=st.booleans(),
    chunk=st.integers(1, 50),
)
def test_an_array_streams_wherever_it_is_cut(
    write, monkeypatch, texts, indent, ensure_ascii, chunk
):
    monkeypatch.setattr(json_records, "CHUNK_CHARACTERS", chunk)
    rows = [{"text": text, "more": [True, None, {}]} for text in texts]
    data = json.dumps(rows, indent=indent, ensure_ascii=ensure_ascii).replace("\n", "\r\n").encode()
    found = list(
        json_records.JsonTable(open_text(write("a.json", data), Hints(), Findings())).rows()
    )
    assert [fields for _, fields in found] == rows
    for span, _ in found:
        assert data[span.offset_bytes :].startswith(span.text.encode())
        assert span.line == data[: span.offset_bytes].count(b"\n") + 1


def test_passages_end_with_paragraphs(write):
    path = write(
        "a.txt", "One line here.\nAnd a second.\n\nThen more of it.\nAnd more, and more.\n"
    )
    passages = everything(path, passage_characters=50).test
    assert passages[0].text.endswith("second.\n\n")
    assert passages.place(1).endswith("a.txt, line 4")
    assert [passage.is_whole for passage in passages] == [False, True]


def test_folders_of_texts(tmp_path, read, write):
    for name in ("The_train.txt", "test/deep.md", "other.txt", "README.md", "LICENSE.txt"):
        write(f"books/{name}", f"The text of {name}")
    data = read(tmp_path / "books")
    assert (data.task, len(data.train), len(data.validation), len(data.test)) == (
        Task.LANGUAGE,
        1,
        1,
        1,
    )
    for layout in ("files/{}.txt", "folders/{}/a.txt"):
        for split in ("train", "valid"):
            write(layout.format(split), split)
        data = read(tmp_path / layout.split("/")[0])
        assert (list(data.train), list(data.validation)) == ([Passage("train")], [Passage("valid")])


def test_too_little_text(read, write):
    with pytest.raises(DataError, match="only one example"):
        read(write("a.txt", "Short."))


def test_a_table_does_not_hide_a_folder_of_texts(tmp_path, write, read):
    for name in "abc":
        write(f"texts/{name}.txt", f"Book {name}")
    write("metadata.csv", "title,year\nA book,1\nAnother book,2\n")
    data = read(tmp_path, Task.LANGUAGE)
    assert {each.text for each in (*data.train, *data.validation, *data.test)} == {
        "Book a",
        "Book b",
        "Book c",
    }
    with pytest.raises(DataError, match="both plain texts"):
        read(tmp_path)
