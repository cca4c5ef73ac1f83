import os
import shutil

import numpy as np
import pytest
from PIL import Image

from snugfit import DataError
from snugfit.data.image_folder import read_image_folder
from snugfit.data.images import load_image


def make(root, **counts):
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8, 8)).save(root / name / f"{index}.png")
    return root


def test_the_split_is_by_class_and_does_not_depend_on_the_location(tmp_path):
    folder = read_image_folder(make(tmp_path / "a", cat=20, dog=3, eel=1))
    assert folder.classes == ("cat", "dog", "eel")
    assert [example.label for example in folder.held_out] == [0, 0, 1]
    assert len({example.path for example in folder.train + folder.held_out}) == 24
    moved = read_image_folder(shutil.copytree(tmp_path / "a", tmp_path / "b"))
    assert [e.path.name for e in moved.held_out] == [e.path.name for e in folder.held_out]


def test_clutter_links_and_odd_names(tmp_path):
    make(tmp_path, cat=2, __MACOSX=1, **{".git": 1, os.fsdecode(b"caf\xe9"): 2, "cat/more": 1})
    for name in ("cat/._0.png", "cat/Thumbs.db", "cat/notes.txt", "README"):
        (tmp_path / name).write_text("no image")
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    folder = read_image_folder(tmp_path)
    assert folder.classes == ("caf\\xe9", "cat")
    assert len(folder.train + folder.held_out) == 5
    assert sorted(path.name for path in folder.ignored) == ["README", "notes.txt"]


def test_train_and_val_folders_are_not_classes(tmp_path):
    make(tmp_path / "Train", cat=3, dog=3)
    make(tmp_path / "val", dog=2)
    folder = read_image_folder(tmp_path)
    assert (len(folder.train), [example.label for example in folder.held_out]) == (6, [1, 1])
    make(tmp_path / "val", eel=1)
    with pytest.raises(DataError, match="'eel' has held-out images"):
        read_image_folder(tmp_path)


def test_train_can_be_a_class(tmp_path):
    assert read_image_folder(make(tmp_path, bus=2, train=2)).classes == ("bus", "train")


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ({}, "two classes"),
        ({"a": 5}, "two classes"),
        ({"a": 2, "b": 0}, "no images"),
        ({"a": 1, "b": 1}, "held out"),
    ],
)
def test_bad_layouts(tmp_path, counts, cause):
    with pytest.raises(DataError, match=cause):
        read_image_folder(make(tmp_path, **counts))


@pytest.mark.parametrize("kept_bytes", [0, 10, 400])
def test_a_damaged_image_is_named_before_training(tmp_path, kept_bytes):
    path = make(tmp_path, a=2, b=2) / "b/cut.png"
    Image.effect_noise((64, 64), 50).save(path)
    os.truncate(path, kept_bytes)
    with pytest.raises(DataError, match=r"cut\.png"):
        read_image_folder(tmp_path)


@pytest.mark.parametrize(
    ("image", "suffix", "expected"),
    [
        (Image.new("L", (8, 8), 128), "png", (128, 128, 128)),
        (Image.fromarray(np.full((8, 8), 128 * 257, np.uint16)), "png", (128, 128, 128)),
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "png", (255, 255, 255)),
        (Image.new("RGB", (8, 8), "red").convert("P"), "gif", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "tiff", (0, 255, 255)),
        (Image.new("1", (8, 8), 1), "bmp", (255, 255, 255)),
    ],
)
def test_colour_modes(tmp_path, image, suffix, expected):
    image.save(tmp_path / f"image.{suffix}")
    assert load_image(tmp_path / f"image.{suffix}", 8).getpixel((4, 4)) == expected


def test_a_photo_is_turned_upright_and_shrunk(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    Image.new("RGB", (3200, 1600)).save(tmp_path / "photo.jpg", exif=exif)
    assert load_image(tmp_path / "photo.jpg", 100).size == (100, 200)
