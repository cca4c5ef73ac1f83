import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from snugfit.data.splitting import choose_test, choose_validation


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 4)), min_size=1), st.randoms())
def test_duplicates_stay_together_and_every_class_is_trained(examples, chance):
    def sides(examples):
        hashes, labels = np.array(examples).T
        is_held = choose_validation(hashes.astype(np.uint64), labels.astype(np.uint32))
        assert set(labels[~is_held]) == set(labels)
        return set(hashes[is_held]), set(hashes[~is_held])

    held, trained = sides(examples)
    assert not held & trained
    assert sides(chance.sample(examples, len(examples))) == (held, trained)


def test_a_tenth_of_each_class_and_mostly_the_same_after_more_data():
    hashes = np.random.default_rng(0).integers(0, 2**64, 3300, np.uint64)
    labels = (np.arange(3300) % 3 == 0).astype(np.uint32)
    before = choose_validation(hashes[:3000], labels[:3000])
    assert np.bincount(labels[:3000][before]).tolist() == [200, 100]
    assert (choose_validation(hashes, labels)[:3000] != before).sum() < 30


@given(st.lists(st.integers(0, 60), min_size=1), st.randoms())
def test_copies_stay_together_in_the_test_tenth(hashes, chance):
    def chosen(hashes):
        hashes = np.array(hashes, np.uint64)
        is_test = choose_test(hashes)
        assert not set(hashes[is_test]) & set(hashes[~is_test])
        return set(hashes[is_test])

    assert chosen(hashes) == chosen(chance.sample(hashes, len(hashes)))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from(["2", "10", "9"])), min_size=4),
    st.sampled_from(["1", "2", "10", "a word"]),
    st.booleans(),
)
def test_the_labels_of_the_test_tenth_decide_nothing(tmp_path_factory, read, rows, label, has_val):
    """A word among the labels would change the order of the classes."""
    folder = tmp_path_factory.mktemp("data")

    def opened(rows):
        (folder / "train.csv").write_text("text,label\n" + "".join(f"t{t},{c}\n" for t, c in rows))
        return read(folder)

    if has_val:
        (folder / "val.csv").write_text(f"text,label\nother,{rows[0][1]}\n")
    assume(1 < len({label for _, label in rows}) < len({text for text, _ in rows}))
    before = opened(rows)
    tested = {example.text for example in before.test}
    assume(tested and f"t{rows[0][0]}" not in tested)
    assert not tested & {example.text for example in (*before.train, *before.validation)}
    after = opened([(text, label if f"t{text}" in tested else old) for text, old in rows])
    assert (after.classes, after.digest) == (before.classes, before.digest)
    assert {example.text for example in after.test} == tested


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"train": 100}, (80, 10, 10)),
        ({"train": 100, "test": 7}, (90, 10, 7)),
        ({"train": 100, "val": 5}, (90, 5, 10)),
        ({"train": 100, "val": 5, "test": 7}, (100, 5, 7)),
        ({"train": 4}, (2, 1, 1)),
        ({"train": 3}, (2, 1, 0)),
        ({"train": 2, "test": 7}, (2, 2, 7)),
    ],
)
def test_the_splits_that_are_missing_are_made(read, write, tmp_path, counts, expected):
    for name, count in counts.items():
        write(
            f"{name}.csv", "text,label\n" + "".join(f"{name} {n},{n % 2}\n" for n in range(count))
        )
    data = read(tmp_path)
    assert len(data.validation) in (expected[1], expected[1] - 1)  # each class's tenth is rounded
    assert len(data.train) + len(data.validation) == sum(expected[:2])
    assert len(data.test) == expected[2]


def test_answers_to_one_prompt_are_divided(read, write):
    rows = (f'{{"prompt": "A joke", "completion": "Number {n}"}}\n' for n in range(30))
    data = read(write("a.jsonl", "".join(rows)))
    assert (len(data.train), len(data.validation), len(data.test)) == (24, 3, 3)


def test_nothing_but_copies_still_trains(read, write):
    data = read(write("a.jsonl", '{"prompt": "Q", "completion": "A"}\n' * 20))
    assert (len(data.train), len(data.validation), len(data.test)) == (18, 2, 0)
    assert "copies of one another" in data.notes[0]
