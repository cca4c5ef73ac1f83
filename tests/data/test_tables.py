import codecs
import csv
import gzip
import io
import json
import os
import shutil
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.data.opening import open_for_evaluation, open_inputs
from snugfit.data.records import Text
from snugfit.data.tasks import Hints, Task
from snugfit.data.text_files import MAX_RECORD_CHARACTERS
from snugfit.errors import DataError, SnugfitWarning

ROWS = [
    ("Where is my café card?", "None"),
    ('"No", he said; twice', "NA"),
    ("Two\nlines here", "None"),
    ("It costs 5 € too much", "NA"),
    ("Send it back", "None"),
    ("Why so late?", "NA"),
]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return text.getvalue()


def pairs(data):
    return sorted(
        (text, data.classes[label])
        for text, label, _ in [*data.train, *data.validation, *data.test]
    )


CLEAN = table()
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
SAME = {
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16be.csv": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "unmarked16.csv": CLEAN.encode("utf-16-le"),
    "cp1252.csv": CLEAN.encode("cp1252"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "crlf.CSV": CLEAN.replace("\n", "\r\n") + "\x1a",
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t").encode("utf-16"),
    "empty_rows.csv": "\n,\n" + CLEAN.replace("NA\n", "NA\n\n , \n"),
    "title.csv": 'Export, "March\nBy the team,\n\n' + CLEAN,
    "header.csv": table(header=(" TEXT ", "Label ")),
    "odd_header.csv": "Export,\n" + table(header=("What was said", "Kind")),
    "no_header.csv": CLEAN.removeprefix("text,label\n"),
    "pandas.csv": table([(i, b, a) for i, (a, b) in enumerate(ROWS)], ("", "class", "review")),
    "joined.csv": table(ROWS[:3]) + "\ufeff" + table(ROWS[3:]),
    "trailing.csv": CLEAN.replace("NA\n", "NA,,\n"),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, OBJECTS)).encode("utf-16"),
    "array.json": json.dumps(OBJECTS, indent=1, ensure_ascii=False),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_have_them(read, write, name):
    data = read(write(name, SAME[name]))
    assert (data.task, pairs(data), data.skipped) == (Task.TEXT, sorted(ROWS), ())
    assert data.digest == read(write("clean.csv", CLEAN)).digest


@pytest.mark.parametrize("text", ["créée, não é", "Größe", "€€€€", "“É”, disse à irmã, até amanhã"])
def test_western_text_with_accents_side_by_side(read, write, text):
    rows = [("a", "x"), (text, "y"), ("b", "x")]
    assert pairs(read(write("a.csv", table(rows).encode("cp1252")))) == sorted(rows)


CHARACTERS = st.sampled_from('ab é€,;|\t\n"\\{[\u2028😀')


@settings(max_examples=80)
@given(
    texts=st.lists(st.text(CHARACTERS).map(str.strip).filter(bool), min_size=4, max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_written_table_reads_back(
    tmp_path, read, texts, delimiter, line_end, encoding, quoting
):
    rows = [(text, "xy"[index % 2]) for index, text in enumerate(texts)]
    written = table(rows, delimiter=delimiter, quoting=quoting).replace("\n", line_end)
    (tmp_path / "any.csv").write_bytes(written.encode(encoding))
    assert pairs(read(tmp_path / "any.csv")) == sorted(rows)


@settings(max_examples=200)
@given(name=st.sampled_from(sorted(SAME)), at=st.integers(0, 400), new=st.binary(max_size=3))
def test_damage_gives_examples_or_a_data_error(read, write, name, at, new):
    sound = write(name, SAME[name]).read_bytes()
    at %= len(sound)
    try:
        data = read(write(name, sound[:at] + new + sound[at + 1 :]))
    except DataError:
        return
    assert len([*data.train, *data.validation, *data.test]) >= 2


def test_quotes_in_a_script_s_tsv_are_text(read, write):
    rows = [('"Open', "a"), ("plain", "b"), ('closed"', "a"), ("more", "b")]
    written = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in rows)
    assert pairs(read(write("a.tsv", written))) == sorted(rows)


def test_numeric_labels_are_ordered_as_numbers(read, write):
    labels = ["10", "2.0", "2", "-1", "1.0e+01", "-1"]
    path = write("a.csv", table([(f"text {i}", label) for i, label in enumerate(labels)]))
    assert read(path).classes == ("-1", "2", "10")


def test_near_misses_and_missing_values_are_reported(read, write):
    data = read(write("a.csv", CLEAN + "x,none\ny,NA \n,NA\nz,\nshort\n"))
    assert data.classes == ("NA", "None", "none")
    assert [entry.split(", ")[1] for entry in data.skipped] == [
        "line 11 has no text.",
        "line 12 has no label.",
        "line 13 has no label.",
    ]
    for part in ("'None', 'none'", "'NA', 'NA '", "no text: 1.", "no label: 2."):
        assert part in " ".join(data.notes)


LONG = "x" * (MAX_RECORD_CHARACTERS + 1)
REFUSED = {
    "comma.csv": (CLEAN + "one, two,NA\n", "line 9 has 3 fields"),
    "open.csv": (CLEAN + '"open,NA\nnext,NA\n', "line 9 opens a quote"),
    "endless.csv": (CLEAN + '"open\n' + "words and words,NA\n" * 60_000, "line 9 opens a quote"),
    "after.csv": (CLEAN + '"a" b,NA\n', "line 9 has text after a quote"),
    "long.csv": (CLEAN + LONG, "line 9 is longer than the limit"),
    "wide.csv": ("a," * 100_000, "no text column|clearly the label"),
    "mixed.csv": (CLEAN.encode() + b"caf\xe9,NA\n", "line 9 is not valid UTF-8"),
    "cut16.csv": (CLEAN.encode("utf-16")[:-1], "cut short"),
    "binary.csv": (bytes(range(256)), "zero byte"),
    "book.xls": (b"\xd0\xcf\x11\xe0" + bytes(30), "Save it as .xlsx"),
    "all.tar.gz": (gzip.compress(bytes(257) + b"ustar\0"), "tar archive"),
    "empty.csv": ("\n", "is empty"),
    "header.csv": ("text,label\n", "has no rows"),
    "twins.csv": ("text,label,Label\na,b,c\n", "two columns called 'label'"),
    "either.csv": ("review,comment,label\na,b,c\n", "--text-column"),
    "only_text.csv": ("text\na\nb\n", "--task"),
    "source.jsonl": ('{"text": "a", "source": "web"}\n' * 4, "--task"),
    "unknown.dat": ("Some words.\n", "--task"),
    "one_class.csv": ("text,label\na,x\nb,x\n", "two classes"),
    "many.csv": (table([(i, f"c{i}") for i in range(25_001)]), "line 25002 passes the limit"),
    "lists.jsonl": ('{"text": "a", "label": [[1], 2]}', "line 1 has a list as its label"),
    "broken.jsonl": ('{"text": "a"}\r\n\r\n{"text": "b"\r\n{"text": "c"}', "line 3 is not valid"),
    "deep.jsonl": ('{"text": ' + "[" * 200_000, "line 1 is nested too deeply"),
    "long.jsonl": (f'\n{{"text": "{LONG}"}}', "line 2 begins a record longer"),
    "half.jsonl": ('{"text": "a\\ud83d", "label": 1}', "line 1 has half of a surrogate pair"),
    "cut.json": ('[{"text": "a"},', "line 1 opens an array that is not closed"),
    "strings.json": ('["a", "b"]', "where a JSON object"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_the_line_and_the_cause(read, write, name):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=f"{name}.*({cause})"):
        read(write(name, content))


def test_a_pipe_and_a_missing_file(tmp_path, read):
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(DataError, match="not a regular file"):
        read(tmp_path / "pipe.csv")
    with pytest.raises(DataError, match="does not exist"):
        read(tmp_path / "gone.csv")


def test_columns_named_by_flags(read, write):
    path = write("a.csv", table([(*row, "t", "l") for row in ROWS], ("A b", "C", "text", "label")))
    assert pairs(read(path, text="a B", label="c")) == sorted(ROWS)
    with pytest.raises(DataError, match="no column 'd'"):
        read(path, label="d")


def test_a_folder_of_splits(tmp_path, read, write):
    write("a/README.md", "# Mine")
    write("a/train.csv", table(header=("said", "kind")))
    write("a/test.csv", "said\nno label\n")
    assert "no labels" in " ".join(read(tmp_path / "a").notes)
    write("a/test.csv", "kind,said\nNA,Send it back\n")
    data = read(tmp_path / "a")
    assert (len(data.train), len(data.validation), list(data.test)) == (
        4,
        2,
        [Text("Send it back", 0)],
    )
    assert data.test.place(0).endswith("test.csv, line 2")
    assert read(shutil.copytree(tmp_path / "a", tmp_path / "b")).digest == data.digest
    write("a/dev.jsonl", '{"text": "new", "label": "None"}')
    data = read(tmp_path / "a")
    assert (list(data.validation), len(data.test)) == ([Text("new", 1)], 1)
    write("a/dev.jsonl", '{"text": "new", "label": "none"}')
    with pytest.raises(DataError, match=r"dev\.jsonl, line 1 has the label 'none'.*Is it 'None'"):
        read(tmp_path / "a")
    write("a/train_small.csv", CLEAN)
    with pytest.raises(DataError, match="several tables"):
        read(tmp_path / "a")


@pytest.mark.parametrize("changed", [CLEAN.swapcase(), CLEAN + "more,NA\n", ""])
def test_a_file_that_changes(read, write, changed):
    train = read(write("a.csv", CLEAN)).train
    write("a.csv", CLEAN)
    assert train[0]
    write("a.csv", changed)
    with pytest.raises(DataError, match=r"a\.csv has changed"):
        train[0]


def test_evaluation_numbers_labels_as_the_model_does(tmp_path, write):
    def labels(path, classes):
        data = open_for_evaluation(path, Task.TEXT, Hints(), classes)
        return [text.label for text in data.test]

    assert labels(write("train.csv", CLEAN), ["None", "x", "NA"]) == [0, 2] * 3
    write("val.csv", "text,label\na,x\n")
    assert labels(tmp_path, ["None", "x"]) == [1]
    write("test.csv", "text,label\na,None\n")
    assert labels(tmp_path, ["None", "x"]) == [0]
    assert labels(tmp_path / "train.csv", ["None", "x"]) == [0, 2] * 3  # which is no class
    with pytest.raises(DataError, match=r"line 3 has the label 'NA'.*Is it 'na'"):
        labels(tmp_path / "train.csv", ["None", "na"])
    with pytest.raises(DataError, match="line 2 has the label 'None'"):
        labels(tmp_path / "train.csv", ["x", "y"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'One, two\r\n\r\n"Three"!\r\n'),
        ("a.csv", 'Text\nOne, two\n"Three"!\n'),
        ("b.csv", table([(1, "One, two"), (2, '"Three"!')], ("id", "text"))),
        ("a.jsonl", '{"text": "One, two"}\n{"text": "\\"Three\\"!", "label": 1}'),
    ],
)
def test_inputs_to_predict(write, name, content):
    inputs = open_inputs(write(name, content), Task.TEXT, Hints())
    assert list(inputs) == [Text("One, two", None), Text('"Three"!', None)]


def test_what_was_guessed_of_inputs_is_said(write):
    path = write("a.csv", "7,où est ma carte\n8,ma carte est perdue\n".encode("cp1252"))
    with pytest.warns(SnugfitWarning) as caught:
        open_inputs(path, Task.TEXT, Hints())
    said = " ".join(str(warning.message) for warning in caught)
    assert "line 1 is taken for the names" in said
    assert "cp1252" in said


def test_rows_beyond_the_list_are_counted(write, read, monkeypatch):
    monkeypatch.setattr("snugfit.data.findings.MAX_LISTED", 2)
    data = read(write("a.csv", table() + "\nno label," * 5))
    assert (len(data.skipped), data.skipped_count) == (2, 5)
