import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from snugfit.data.splitting import hold_out


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 4)), min_size=1), st.randoms())
def test_duplicates_stay_together_and_every_class_is_trained(examples, chance):
    def sides(examples):
        hashes, labels = np.array(examples).T
        is_held = hold_out(hashes.astype(np.uint64), labels.astype(np.uint32))
        assert set(labels[~is_held]) == set(labels)
        return set(hashes[is_held]), set(hashes[~is_held])

    held, trained = sides(examples)
    assert not held & trained
    assert sides(chance.sample(examples, len(examples))) == (held, trained)


def test_a_tenth_of_each_class_and_mostly_the_same_after_more_data():
    hashes = np.random.default_rng(0).integers(0, 2**64, 3300, np.uint64)
    labels = (np.arange(3300) % 3 == 0).astype(np.uint32)
    before = hold_out(hashes[:3000], labels[:3000])
    assert np.bincount(labels[:3000][before]).tolist() == [200, 100]
    assert (hold_out(hashes, labels)[:3000] != before).sum() < 30


def test_nothing_but_copies_still_trains(read, write):
    data = read(write("a.jsonl", '{"prompt": "Q", "completion": "A"}\n' * 20))
    assert (len(data.train), len(data.held_out)) == (18, 2)
    assert "copies of one another" in data.notes[0]
