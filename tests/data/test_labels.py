"""Pairs, several labels, scores, and rows with none."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.data.opening import open_dataset, open_for_evaluation
from snugfit.data.tasks import Hints, Labelling, Task
from snugfit.errors import DataError

TAGS = [["food"], ["food", "staff"], ["staff"], ["view", "food"], ["view"], ["staff", "view"]] * 3
NAMES = "food", "staff", "view"


def table(labels, header="text,label"):
    return "\n".join([header, *(f"Text {at},{label}" for at, label in enumerate(labels))])


def targets(data):
    texts = sorted([*data.train, *data.validation, *data.test], key=lambda t: int(t.text[5:]))
    return [text.label for text in texts]


def lines(labels, name="labels"):
    return "\n".join(json.dumps({"text": f"Text {at}", name: v}) for at, v in enumerate(labels))


SEVERAL = {
    "commas.csv": table(f'"{", ".join(tags)}"' for tags in TAGS),
    "bars.csv": table(map("|".join, TAGS), "text,genres"),
    "pandas.csv": table(f'"{tags}"' for tags in TAGS),
    "tuples.csv": table(f'"{tuple(tags)}"' for tags in TAGS),
    "bare.csv": table(f'"[{", ".join(tags)}]"' for tags in TAGS),
    "numpy.csv": table(str(tags).replace(",", "") for tags in TAGS),
    "columns.csv": table(
        (",".join(str(int(name in tags)) for name in NAMES) for tags in TAGS),
        "comment_text,food,staff,view",
    ),
    "lists.jsonl": lines(TAGS),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_labels_however_they_are_written(read, write, name):
    data = read(write(name, SEVERAL[name]))
    assert (data.task, data.labelling, data.classes) == (Task.TEXT, Labelling.SEVERAL, NAMES)
    assert targets(data) == [tuple(sorted(map(NAMES.index, tags))) for tags in TAGS]
    assert data.class_counts == tuple(sum(at in t.label for t in data.train) for at in range(3))


def test_a_flag_for_each_class_is_not_a_list_of_two_classes(read, write):
    flags = [[int(name in tags) for name in NAMES] for tags in [*TAGS, []]]
    data = read(write("a.jsonl", lines(flags)))
    assert targets(data) == [tuple(at for at in range(3) if row[at]) for row in flags]
    places = [[0], [0, 1], [1]] * 3
    assert targets(read(write("a.jsonl", lines(places)))) == list(map(tuple, places))


@pytest.mark.parametrize(
    "classes",
    [
        ("Lyon, France", "Paris, France", "Rome, Italy"),
        ("Arts, Crafts & Sewing", "Books"),
        ("Credit", "Credit, repair, or other"),
        ("+", "-"),
        ("positive", "very positive"),
        ("-2", "-1", "0", "1", "2"),
        ("-1", "1"),
        ("1", "2", "3", "4", "5"),
    ],
)
def test_classes_that_only_look_like_something_else(read, write, classes):
    data = read(write("a.csv", table(f'"{name}"' for name in classes * 6)))
    assert (data.labelling, data.classes, data.skipped) == (Labelling.CLASSES, classes, ())


@settings(max_examples=30)
@given(st.lists(st.integers(-9, 9), max_size=300), st.floats(-1e9, 1e9).filter(lambda x: x % 1))
def test_one_fraction_anywhere_makes_scores(read, write, whole, fraction):
    scores = [3, 4, 4, *whole, fraction]
    data = read(write("a.csv", table(scores)))
    assert (data.labelling, data.classes, targets(data)) == (Labelling.SCORES, (), scores)
    trained = [text.label for text in data.train]
    assert data.spread[:2] == (min(trained), max(trained))


@pytest.mark.parametrize(
    ("labels", "cause", "labelling", "expected"),
    [
        (
            ['"2,5"', '"3,5"', "4"] * 2,
            "a score or two classes",
            Labelling.SCORES,
            [2.5, 3.5, 4] * 2,
        ),
        (range(100, 130), "most of them only once", Labelling.SCORES, list(range(100, 130))),
        ([-1, 0, 1] * 9, "-1 too common", Labelling.CLASSES, [0, 1, 2] * 9),
        (
            [0.5, 0.5, 1.5, "much"] * 9,
            "line 5 .* among scores",
            Labelling.CLASSES,
            [0, 0, 1, 2] * 9,
        ),
    ],
)
def test_the_flag_decides_what_could_mean_two_things(
    read, write, labels, cause, labelling, expected
):
    path = write("a.csv", table(labels))
    with pytest.raises(DataError, match=f"{cause}.*--labels"):
        read(path)
    assert targets(read(path, labelling=labelling)) == expected


@pytest.mark.parametrize("labels", [[0, 1] * 9 + [-1, -1], [0, 1, 2, -1] * 6])
def test_minus_one_is_no_label(tmp_path, read, write, labels):
    write("train.csv", table(labels))
    write("val.csv", table([0, -1.0, 1]))
    write("test.csv", table([-1, -1]))
    data = read(tmp_path)
    assert "-1" not in data.classes
    assert ([text.label for text in data.validation], data.skipped_count) == (
        [0, 1],
        labels.count(-1) + 1,
    )
    assert "test.csv is not used, since it has no labels" in " ".join(data.notes)
    hints = Hints(labelling=Labelling.CLASSES)
    assert len(open_for_evaluation(tmp_path, Task.TEXT, hints, data.classes).test) == 2


@pytest.mark.parametrize(
    "names",
    [
        "text,text_pair",
        "Sentence1,Sentence2",
        "premise,hypothesis",
        "question,sentence",
        "text,context",
    ],
)
def test_pairs(read, write, names):
    rows = (f"Where is {at // 2}?,{at} is here,{at % 2}" for at in range(8))
    data = read(write("a.csv", "\n".join([f"{names},label", *rows])))
    assert (data.has_pairs, data.notes) == (True, ())
    assert len({*data.train.fingerprints(), *data.validation.fingerprints()}) == 7
    for text, label, pair in data.train:
        assert (text, label) == (f"Where is {int(pair[0]) // 2}?", int(pair[0]) % 2)


def test_no_column_is_dropped_in_silence(read, write):
    rows = [f"{at},{at},Text {at},{at % 2},Title {at},,{int(at > 0)}" for at in range(9)]
    path = write("a.csv", "\n".join([",user_id,text,label,title,empty,weight", *rows]))
    data = read(path)
    assert data.notes[1:] == ("These fields are not used: 'title'.",)
    assert data.skipped[0].endswith("line 2 has a weight of 0.")
    assert read(path, pair="title").train[0].pair.startswith("Title")
    path = write("a.csv", table(["a,1", "b,1"] * 150 + ["a,0.5"], "text,label,weight"))
    with pytest.raises(DataError, match=r"line 302 has '0\.5' as its weight.*--ignore-columns"):
        read(path)
    assert read(path, ignored=("Weight",)).notes == ()


@pytest.mark.parametrize(
    ("labels", "mark"),
    [(["a", "b"], "#N/A"), (["a", "b"], "-"), ([0.5, 2], "NaN"), ([0.5, 2], "#DIV/0!")],
)
def test_a_missing_value_is_no_label(read, write, labels, mark):
    data = read(write("a.csv", table([*labels * 5, mark])))
    assert (len(targets(data)), len(data.skipped)) == (10, 1)


@pytest.mark.parametrize("label", [[0.9, 0.1], ["O", "B-PER", "O", "O"]])
def test_lists_that_are_no_sets_of_classes(read, write, label):
    with pytest.raises(DataError, match="Neither can be learned"):
        read(write("a.jsonl", lines([label, label[::-1]] * 5)))


def test_a_column_can_name_each_rows_split(read, write):
    splits = ["train"] * 6 + ["Dev"] * 2 + ["test"] * 2
    path = write(
        "a.csv", table((f"{n % 2},{s}" for n, s in enumerate(splits)), "text,category_id,split")
    )
    data, scored = read(path), open_for_evaluation(path, Task.TEXT, Hints(), ("0", "1"))
    for split, first in ((data.validation, 6), (data.test, 8), (scored.test, 8)):
        assert [text.text for text in split] == [f"Text {first}", f"Text {first + 1}"]
    assert len(data.train) == 6


def test_a_label_with_a_columns_name_is_no_header(read, write):
    data = read(
        write("a.csv", table(["Bug", "Bill"] * 6 + ["Tag"] + ["Bug", "Bill"] * 9, "Ticket,Type"))
    )
    assert len(targets(data)) == 31


def test_a_split_with_no_header_follows_the_first(tmp_path, read, write):
    write("train.tsv", "".join(f"Some text {at}\t{'abc'[at % 3]}\n" for at in range(9)))
    write("val.tsv", "One more\ta\nAnd another\tb\nThe last\tb\n")
    assert [text.label for text in read(tmp_path).validation] == [0, 1, 1]


def test_a_run_of_format_1_keeps_its_classes(write):
    rows = (f"Text {at},Pair,{(-1, 0, 0.5)[at % 3]},2" for at in range(9))
    path = write("a.csv", "\n".join(["text,text_pair,label,weight", *rows]))
    data = open_dataset(path, Task.TEXT, Hints().for_format_1())
    assert (data.classes, data.has_pairs, data.skipped) == (("-1", "0", "0.5"), False, ())


@pytest.mark.parametrize("labels", [[["a"], ["b"]], [["a, b"], ["c", "d"]], ["a, b|c", "c", "d"]])
def test_an_evaluation_reads_labels_as_the_training_did(read, write, labels):
    data = read(write("a.jsonl", lines(labels * 6)))
    path = write("b.jsonl", lines([labels[0][:4]]))
    scored = open_for_evaluation(path, Task.TEXT, Hints(labelling=data.labelling), data.classes)
    assert scored.test[0].label in (0, (0,))
