"""Memory, measured in fresh processes by the kernel's own peak."""

import json
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image

PRELUDE = """
import contextlib, json, sys
from pathlib import Path

def status(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))

def peak_growth(work):
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    work()
    return status("VmHWM") - before
"""


def run(program, *paths):
    command = [sys.executable, "-c", PRELUDE + program, *map(str, paths)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_memory_does_not_follow_the_data(write, name):
    count, words = 25_000, "word " * 100
    if name == "a.csv":
        rows = ["text,label\n", *(f"{i} {words},{i % 7}\n" for i in range(count))]
    else:
        rows = [
            "[",
            *(f'{{"instruction": "{i}", "output": "{words}"}},' for i in range(count)),
            "]",
        ]
    small = write("small/" + name, "".join(rows[:100]) + "]" * (name == "a.json"))
    program = """
from snugfit.data.opening import Hints, open_dataset
small, large = (lambda p=p: open_dataset(Path(p), None, Hints()) for p in sys.argv[1:])
small()
print(json.dumps([peak_growth(large), sorted({"torch", "PIL", "pandas"} & set(sys.modules))]))
"""
    growth_bytes, heavy_imports = run(program, small, write(name, "".join(rows)))
    assert growth_bytes < 100 * count + 2**20
    assert not heavy_imports


def test_a_decode_stays_within_the_room_that_it_asks_for(tmp_path):
    size = (2400, 1800)
    grey = Image.linear_gradient("L").resize(size)
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "progressive.jpg": (grey.convert("RGB"), {"progressive": True}),
        "alpha.png": (grey.convert("RGBA"), {"compress_level": 1, "exif": exif}),
        "deep.png": (Image.fromarray(np.asarray(grey, np.uint16) * 257), {"compress_level": 1}),
        "cmyk.tif": (grey.convert("CMYK"), {"compression": "tiff_lzw"}),
        "lossy.webp": (grey.convert("RGB"), {"method": 0, "exif": exif}),
        "lossless.webp": (grey.convert("RGB"), {"method": 0, "quality": 0, "lossless": True}),
    }
    pillow_heif.from_pillow(grey.convert("RGB")).save(
        tmp_path / "phone.heic", enc_params={"preset": "ultrafast"}
    )
    for name, (image, options) in files.items():
        image.save(tmp_path / name, **options)
    program = """
from PIL import Image
from snugfit.data.images import SMALL_BYTES, load_image
from snugfit.data.records import Picture
import pillow_heif
Image.init()
results = []
for path in sys.argv[1:]:
    needs = [SMALL_BYTES]
    room = lambda need_bytes: contextlib.nullcontext(needs.append(need_bytes))
    picture = Picture(Path(path), None)
    results.append([peak_growth(lambda: load_image(picture, 224, room)), max(needs)])
print(json.dumps(results))
"""
    names = [*files, "phone.heic"]
    results = run(program, *(tmp_path / name for name in names))
    for name, (growth_bytes, need_bytes) in zip(names, results, strict=True):
        pixel_bytes = 18 if name.endswith(("webp", "heic")) else 6.5
        assert growth_bytes <= need_bytes < pixel_bytes * size[0] * size[1] + 2**23, name
