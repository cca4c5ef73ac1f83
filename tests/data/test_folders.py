"""Splits are never classes, however the folders are named or nested."""

import zlib
from pathlib import Path

import pytest
from PIL import Image

from snugfit.data.tasks import Task
from snugfit.errors import DataError


def make(root, *patterns, suffix="png"):
    for pattern in patterns:
        for name in ("cat", "dog"):
            for number in range(3):
                path = root / pattern.format(name) / f"{name}{number}.{suffix}"
                path.parent.mkdir(parents=True, exist_ok=True)
                mark = zlib.crc32(bytes(path.relative_to(root)))
                if suffix == "png":
                    Image.new("RGB", (4, 4), mark & 0xFFFFFF).save(path)
                else:
                    path.write_text(f"About a {name},\r\nnumber {mark}.")
    return root


def folders(root, *splits):
    paths = (Path(split.place(at)) for split in splits for at in range(len(split)))
    return {str(path.parent.relative_to(root)) for path in paths}


@pytest.mark.parametrize(
    ("train", "test", "unused"),
    [
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", ["seg_pred/seg_pred"]),
        ("{}", "test/{}", []),
        ("{}", "Holdout Set/{}", ["unlabelled"]),
        ("{}", "pets_test/{}", []),
        ("archive/pets/train/{}", "archive/pets/test/{}", []),
        ("train/images/{}", "test/images/{}", []),
        ("TrainSet/{}", "TestSet/{}", []),
        ("1. Training Data/{}", "2. Testing Data/{}", []),
        ("trainval/{}", "test1/{}", []),
        ("train/{}", "train/test/{}", []),
        ("{}/train", "{}/test", []),
        ("{}_train", "{}_test", []),
    ],
)
@pytest.mark.parametrize("suffix", ["png", "txt"])
def test_classes_and_splits(tmp_path, read, train, test, unused, suffix):
    make(tmp_path, train, test, *unused, suffix=suffix)
    data = read(tmp_path, Task.TEXT if suffix == "txt" else None)
    assert data.classes == ("cat", "dog")
    assert folders(tmp_path, data.train, data.validation) == set(map(train.format, data.classes))
    assert folders(tmp_path, data.test) == set(map(test.format, data.classes))
    for at, example in enumerate(data.test):
        assert Path(data.test.place(at)).name.startswith(data.classes[example.label])
    assert len(data.notes) == len(unused)


def test_a_test_folder_with_no_labels_is_no_class(tmp_path, read):
    data = read(make(tmp_path, "{}", "test"))
    assert data.classes == ("cat", "dog")
    assert "test is not used, since it has no labels" in data.notes[0]
    assert read(tmp_path, class_depth=1).classes == ("cat", "dog", "test")


@pytest.mark.parametrize("names", [("invalid", "valid"), ("dev", "ops"), ("bus", "train")])
def test_words_for_things_stay_classes(tmp_path, read, names):
    assert read(make(tmp_path, *names)).classes == names


def test_two_levels_that_could_each_be_the_classes(tmp_path, read):
    make(tmp_path, "apprentissage/{}", "essai/{}")
    with pytest.raises(DataError, match=r"'essai', or else 'cat', 'dog'.*--class-depth"):
        read(tmp_path)
    assert read(tmp_path, class_depth=1).classes == ("apprentissage", "essai")
    assert read(tmp_path, class_depth=2).classes == ("cat", "dog")


def test_folders_of_texts_are_classes_or_a_corpus(tmp_path, read, write):
    short = make(tmp_path / "short", "{}", suffix="txt")
    with pytest.raises(DataError, match=r"--task text .* --task lm"):
        read(short)
    assert read(short, Task.LANGUAGE).task is Task.LANGUAGE
    assert read(short, Task.TEXT).train[0].text.startswith("About a cat,\nnumber")
    divided = make(tmp_path / "divided", "train/{}", "test/{}", "train/unsup", suffix="txt")
    assert read(divided).classes == ("cat", "dog")
    manual = read(make(tmp_path / "manual", "{}", suffix="md"))
    assert manual.task is Task.LANGUAGE
    assert "'cat', 'dog' are not learned" in manual.notes[0]


def test_folds_are_not_classes(tmp_path, read):
    make(tmp_path, *(f"fold{n}/{split}/{{}}" for n in "12" for split in ("train", "test")))
    with pytest.raises(DataError, match="Name one of those folders"):
        read(tmp_path)


def test_masks_are_not_examples(tmp_path, read):
    data = read(make(tmp_path, "{}/images", "{}/masks"))
    assert folders(tmp_path, data.train, data.validation, data.test) == {"cat/images", "dog/images"}


@pytest.mark.parametrize("patterns", [["train"], ["train_images", "test_images"], ["part_{}"]])
def test_a_table_that_names_images_by_their_stems(tmp_path, read, write, patterns):
    make(tmp_path, *patterns)
    rows = (f"{name}{number},{name[0]}\n" for name in ("cat", "dog") for number in range(3))
    write("train_labels.csv", "id,kind\n" + "".join(rows))
    data = read(tmp_path)
    assert (data.task, data.classes, data.skipped) == (Task.IMAGES, ("c", "d"), ())
    assert not any("test_images" in folder for folder in folders(tmp_path, data.train))


def test_lines_that_end_in_labels_are_no_corpus(tmp_path, read, write):
    write("train.txt", "".join(f"i feel {n} things;{('joy', 'fear')[n % 2]}\n" for n in range(12)))
    with pytest.raises(DataError, match="end in a label"):
        read(tmp_path)
    assert read(tmp_path, Task.TEXT).classes == ("fear", "joy")
