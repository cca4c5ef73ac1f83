import os
import shutil
import unicodedata
import warnings
import zlib

import pytest
from PIL import Image

from snugfit.data.opening import open_for_evaluation, open_inputs
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError, SnugfitWarning


def draw(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = zlib.crc32(os.fsencode(os.path.join(*path.parts[-3:]))) & 0xFFFFFF
    Image.new("RGB", (8, 8), colour).save(path, "PNG")


def make(root, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            draw(root / name / f"{index}.png")
    return root


def test_the_split_is_by_class_and_does_not_depend_on_the_location(tmp_path, read):
    data = read(make(tmp_path / "a", cat=20, dog=3, eel=1))
    assert (data.task, data.classes) == (Task.IMAGES, ("cat", "dog", "eel"))
    assert [picture.label for picture in data.validation] == [0, 0, 1]
    assert len({picture.path for picture in [*data.train, *data.validation, *data.test]}) == 24
    assert read(shutil.copytree(tmp_path / "a", tmp_path / "b")).digest == data.digest
    Image.new("RGB", (8, 8)).save(tmp_path / "b/eel/0.png")
    assert read(tmp_path / "b").digest != data.digest


def test_clutter_links_and_odd_names(tmp_path, read):
    make(tmp_path, cat=2, __MACOSX=1, **{".git": 1, os.fsdecode(b"caf\xe9"): 2, "cat/more": 1})
    draw(tmp_path / "cat/Noël.JPG")
    for name in ("cat/._0.png", "cat/Thumbs.db", "cat/.DS_Store", "cat/notes.txt", "README"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    data = read(tmp_path)
    assert data.classes == ("caf\\xe9", "cat")
    assert (len(data.train) + len(data.validation) + len(data.test), data.skipped) == (6, ())
    assert data.notes == (
        f"Files ignored, since they are not images: 1. The one: {tmp_path}/cat/notes.txt.",
    )


def test_relative_paths(tmp_path, read, monkeypatch):
    monkeypatch.chdir(make(tmp_path / "pets", cat=2, dog=2))
    for path in (".", "../pets"):
        assert all(picture.path.is_file() for picture in read(type(tmp_path)(path)).train)


def test_train_val_and_test_folders_are_not_classes(tmp_path, read):
    make(tmp_path / "Train", cat=3, dog=3)
    make(tmp_path, unlabelled=2)
    assert read(tmp_path).classes == ("cat", "dog")
    make(tmp_path / "test", cat=1)
    data = read(tmp_path)
    assert (len(data.train), len(data.validation), len(data.test)) == (4, 2, 1)
    make(tmp_path / "val", dog=2)
    data = read(tmp_path)
    assert [[picture.label for picture in s] for s in (data.validation, data.test)] == [[1, 1], [0]]
    make(tmp_path / "val", eel=1)
    with pytest.raises(DataError, match=r"eel/0\.png has the label 'eel'"):
        read(tmp_path)


def test_train_can_be_a_class(tmp_path, read):
    assert read(make(tmp_path, bus=2, train=2)).classes == ("bus", "train")


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({}, "It holds nothing"),
        ({"a": 5}, "two classes"),
        ({"a": 2, "b": 0}, "no images"),
        ({"a": 1, "b": 1}, "held out"),
        ({"test/a": 2, "test/b": 2}, "nothing called train"),
    ],
)
def test_bad_layouts(tmp_path, read, counts, cause):
    with pytest.raises(DataError, match=cause):
        read(make(tmp_path, **counts))


def test_broken_images_are_skipped_and_listed(tmp_path, read):
    make(tmp_path, a=2, b=2)
    for kept_bytes in (0, 10, 400):
        Image.effect_noise((64, 64), 50).save(tmp_path / f"b/cut{kept_bytes}.png")
        os.truncate(tmp_path / f"b/cut{kept_bytes}.png", kept_bytes)
    os.mkfifo(tmp_path / "a/pipe.jpg")
    (tmp_path / "a/link.jpg").symlink_to("nowhere")
    data = read(tmp_path)
    assert len(data.train) + len(data.validation) + len(data.test) == 4
    names = [os.path.basename(entry.split()[0]) for entry in data.skipped]
    assert names == ["link.jpg", "pipe.jpg", "cut0.png", "cut10.png", "cut400.png"]
    assert "cannot be read: 5." in data.notes[0]


def test_an_image_that_changes_is_noticed_and_one_that_is_touched_is_not(tmp_path, read):
    train = read(make(tmp_path, a=2, b=2)).train
    path = train[0].path
    path.touch()
    assert train[0].path == path
    Image.new("RGB", (9, 9)).save(path)
    with pytest.raises(DataError, match="has changed"):
        train[0]


def test_a_table_of_names_and_labels(tmp_path, read, write):
    for name in ("1.png", "2.png", "3.png", unicodedata.normalize("NFD", "é.png")):
        draw(tmp_path / "images" / name)
    rows = "File Name,Breed\nimages/1.png,x\nimages\\2.png,x\n3,y\né.png,y\ngone.png,z\n,y\n"
    data = read(write("metadata.csv", rows))
    assert (data.task, data.classes, len(data.train)) == (Task.IMAGES, ("x", "y"), 2)
    assert "line 6" in data.skipped[0]
    assert "line 7 has no file name" in data.skipped[1]
    assert read(tmp_path).digest == data.digest


def test_a_table_in_each_split_folder(tmp_path, read, write):
    for split in ("train", "test"):
        make(tmp_path, **{split: 2})
        rows = (f'{{"file_name": "{index}.png", "label": {index}}}\n' for index in range(2))
        write(f"{split}/metadata.jsonl", "".join(rows))
    data = read(tmp_path)
    assert [picture.path.parent.name for picture in data.test] == ["test", "test"]


def test_a_table_beside_class_folders(tmp_path, read, write):
    make(tmp_path, a=2, b=2)
    write("counts.csv", "class,count\na,2\nb,2\n")
    assert read(tmp_path).classes == ("a", "b")
    write("train.csv", "text,label\nx,1\ny,2\n")
    with pytest.raises(DataError, match="--task"):
        read(tmp_path)
    assert read(tmp_path, Task.IMAGES).classes == ("a", "b")


def test_evaluating_one_class_and_predicting(tmp_path, write):
    make(tmp_path, dog=2, **{"dog/deep": 1})
    data = open_for_evaluation(tmp_path, Task.IMAGES, Hints(), ("cat", "dog"))
    assert ([picture.label for picture in data.test], len(data.train)) == ([1, 1, 1], 0)
    assert len(open_inputs(tmp_path / "dog/0.png", Task.IMAGES, Hints())) == 1
    names = write("list.txt", "dog/0.png\ndog/1.png")
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the only column is no guess
        assert len(open_inputs(names, Task.IMAGES, Hints())) == 2
    names.unlink()
    write("broken.png", "no")
    with pytest.warns(SnugfitWarning, match="broken.png"):
        inputs = open_inputs(tmp_path, Task.IMAGES, Hints())
    assert [picture.label for picture in inputs] == [None] * 3


@pytest.mark.parametrize("names", [("training_set", "test_set"), ("train", "test_images")])
def test_split_folders_with_more_to_their_names(tmp_path, read, names):
    for name, count in zip(names, (3, 1), strict=True):
        make(tmp_path / name, cat=count, dog=count)
    data = read(tmp_path)
    assert (data.classes, len(data.train), len(data.test)) == (("cat", "dog"), 4, 2)


def test_classes_that_only_sound_like_splits(tmp_path, read):
    data = read(make(tmp_path, freight_train=3, test_tube=3))
    assert data.classes == ("freight_train", "test_tube")
