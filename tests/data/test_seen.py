"""An example that a model has seen is recognised by its content, in any file."""

import json
import random
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.data.fingerprints import hash_text, tiling_shingles
from snugfit.data.opening import open_for_evaluation
from snugfit.data.records import Completion, Text
from snugfit.data.seen import Role, Seen
from snugfit.data.tasks import Hints


def roles(seen, path, classes=(), **options):
    data = open_for_evaluation(path, None, Hints(), classes, **options)
    return list(seen.roles(data.test, data.task))


def prose(seed, words):
    chance = random.Random(seed)
    return " ".join(f"w{chance.randrange(500)}" for _ in range(words))


def test_rows_in_another_order_form_case_and_label(read, write):
    data = read(write("a.csv", "text,label\n" + "".join(f"Row {n},{n % 2}\n" for n in range(40))))
    splits = {Role.TRAINED: data.train, Role.VALIDATION: data.validation, Role.TEST: data.test}
    rows = [(each.text, role) for role, split in splits.items() for each in split]
    random.Random(0).shuffle(rows := [*rows, ("Row 40", Role.TEST)])
    lines = (
        json.dumps({"class": 1, "review": text.upper().replace(" ", "\t ")}) for text, _ in rows
    )
    path = write("b.jsonl", "\n".join(lines))
    assert roles(Seen().after(data), path, data.classes) == [role for _, role in rows]
    unknown = [Role.UNKNOWN if role is Role.TEST else role for _, role in rows]
    assert roles(Seen(is_complete=False).after(data), path, data.classes) == unknown


def test_a_dialogue_in_another_shape(read, write):
    rows = (json.dumps({"instruction": f"Q{n}", "output": f"A{n}"}) for n in range(20))
    data = read(write("a.jsonl", "\n".join(rows)))
    question, answer = (turn.content for turn in data.train[0].turns)
    rows = (json.dumps({"question": question, "answer": each}) for each in (answer, "No"))
    path = write("b.jsonl", "\n".join(rows))
    assert roles(Seen().after(data), path) == [Role.TRAINED, Role.TEST]


def test_renamed_images(read, colours, tmp_path):
    data = read(colours)
    (tmp_path / "red").mkdir()
    for name, split in zip("abc", (data.train, data.validation, data.test), strict=True):
        shutil.copy(split[0].path, tmp_path / f"red/{name}.png")
    expected = [Role.TRAINED, Role.VALIDATION, Role.TEST]
    assert roles(Seen().after(data), tmp_path, data.classes) == expected


@pytest.mark.parametrize("characters", [300, 1536])
def test_plain_text_that_is_cut_elsewhere(tmp_path_factory, read, characters):
    folder, book = tmp_path_factory.mktemp("texts"), prose(0, 3000)
    for name, text in {"train": book, "val": prose(1, 99), "test": prose(2, 99)}.items():
        (folder / f"{name}.txt").write_text(text)
    seen = Seen().after(read(folder, passage_characters=characters))
    assert seen.trained.nbytes < 80 * len(book) / characters

    @settings(max_examples=10)
    @given(st.integers(400, 900), st.integers(characters // 2, 2 * characters))
    def check(words, cut):
        (path := folder / "merged.md").write_text(f"{prose(3, words)} {book}")
        data = open_for_evaluation(path, None, Hints(), (), passage_characters=cut)
        start, border = 0, len(prose(3, words))
        for passage, role in zip(data.test, seen.roles(data.test, data.task), strict=True):
            if start + len(passage.text) <= border:
                assert role == Role.TEST
            elif start > border and len(passage.text) > characters // 2:
                assert role == Role.TRAINED
            start += len(passage.text)

    check()


def test_the_hashes_that_models_store_never_change():
    assert hash_text(Text("Straße  é", 3)).fingerprint == 0xED3A7E2C655481FA
    assert hash_text(Completion("Q", "A")).fingerprint == 0x20CE0B818A282D02
    assert tiling_shingles("Abc " * 9, 100).tolist() == [0x7BF61CF786BC7A70]
