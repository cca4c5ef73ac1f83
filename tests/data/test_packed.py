"""Workbooks, Parquet, Arrow, gzip and legacy encodings read like the same table in UTF-8."""

import datetime
import gzip
import io
import json
import zipfile

import openpyxl
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import feather, ipc, parquet

from snugfit.data import files, spill
from snugfit.data.images import load_image
from snugfit.data.opening import open_dataset
from snugfit.data.records import Resources
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError, OptionError, StorageError

ROWS = [(f"Où est ma carte n° {number}?", ("lost", "late")[number % 2]) for number in range(12)]
CSV = "text,label\n" + "".join(f"{text},{label}\n" for text, label in ROWS)


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def columnar(kind, features=None, **columns):
    table, file = pyarrow.table(columns), io.BytesIO()
    if features:
        info = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": info})
    if kind == "stream":
        with ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table, max_chunksize=5)
    elif kind == "parquet":
        parquet.write_table(table, file, row_group_size=5)
    else:
        feather.write_feather(table, file)
    return file.getvalue()


def everything(data):
    return [*data.train, *data.validation, *data.test]


TEXTS, LABELS = map(list, zip(*ROWS, strict=True))
NAMED = {"label": {"_type": "ClassLabel", "names": ["lost", "late"]}}
SAME = {
    "a.xlsx": workbook(Data=[("text", "label"), *ROWS]),
    "title.xlsx": workbook(
        Notes=[("Made by the team",)],
        Data=[("March",), (), (None, "Text", "Label"), *((None, *row) for row in ROWS), ()],
    ),
    "misnamed.csv": workbook(Data=[("text", "label"), *ROWS]),
    "a.parquet": columnar("parquet", text=TEXTS, label=LABELS),
    "bytes.parquet": columnar(
        "parquet",
        text=[text.encode() for text in TEXTS],
        label=LABELS,
        at=pyarrow.array(range(12), pyarrow.timestamp("ns")),
    ),
    "hub.parquet": columnar("parquet", NAMED, text=TEXTS, label=[0, 1] * 6),
    "a.arrow": columnar("stream", NAMED, text=TEXTS, label=[0, 1] * 6),
    "a.feather": columnar("feather", text=TEXTS, label=LABELS),
    "a.csv.gz": gzip.compress(CSV.encode("utf-8-sig")),
    "legacy.csv.gz": gzip.compress(CSV.encode("cp1252")),
    "a.jsonl.gz": b"".join(
        gzip.compress(json.dumps({"text": text, "label": label}).encode()) for text, label in ROWS
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_examples(read, write, name):
    data, clean = read(write(name, SAME[name])), read(write("clean.csv", CSV))
    assert (everything(data), data.digest) == (everything(clean), clean.digest)


@settings(max_examples=150)
@given(name=st.sampled_from(sorted(SAME)), at=st.integers(0, 6000), new=st.binary(max_size=3))
def test_damage_gives_examples_or_a_data_error(read, write, name, at, new):
    at %= len(sound := SAME[name])
    try:
        data = read(write(name, sound[:at] + new + sound[at + 1 :]))
    except DataError:
        return
    assert len(everything(data)) >= 2


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz"])
def test_a_download_that_was_cut_short(read, write, name):
    with pytest.raises(DataError, match=f"{name} is cut short"):
        read(write(name, SAME[name][:-30]))


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1251", ("Где моя карта", "Платёж не прошёл", "Спасибо за помощь")),
        ("koi8-r", ("Где моя карта", "Деньги не пришли", "Спасибо за помощь")),
        ("cp1253", ("Πού είναι η κάρτα μου", "Δεν έγινε η πληρωμή", "Ευχαριστώ πολύ")),
        ("gbk", ("我的卡在哪里", "付款没有成功", "谢谢你的帮助")),
        ("big5", ("我的卡在哪裡", "付款沒有成功", "謝謝你的幫助")),
        ("cp932", ("カードはどこですか", "支払いに失敗しました", "ありがとう①")),
        ("euc-kr", ("내 카드는 어디에 있나요", "결제에 실패했습니다", "도와주셔서 감사합니다")),
    ],
)
def test_legacy_encodings(read, write, encoding, texts):
    rows = ["text,label", *(f"Plain {number},a" for number in range(9000))]
    rows += (f"{text},b" for text in texts)
    data = read(write("a.csv", "\r\n".join(rows).encode(encoding)))
    assert {text.text for text in everything(data) if text.label} == set(texts)
    assert "--encoding" in data.notes[0]


@pytest.mark.parametrize("text", ["très bien", "mañana", "è buono", "naïve", "½ price", "café"])
def test_a_few_accents_are_read_rightly_or_not_at_all(read, write, text):
    path = write("a.csv", f"text,label\n{text},a\nb,a\nc,b\nd,b\n".encode("cp1252"))
    try:
        outcome = " ".join(each.text for each in everything(read(path)))
    except DataError as error:
        outcome = str(error).partition("in cp1252")[2]
    assert text in outcome


def test_a_given_encoding_is_not_questioned(read, write):
    path = write("a.csv", CSV.encode("cp850"))
    assert everything(read(path, encoding="cp850")) == everything(read(write("b.csv", CSV)))
    with pytest.raises(DataError, match="line 2 is not valid UTF-8"):
        read(path, encoding="UTF8")
    for name in ("klingon", "base64"):
        with pytest.raises(OptionError, match="no encoding"):
            read(path, encoding=name)


@pytest.mark.parametrize("text", ["<meta charset=koi8-r> é", "+AGE- ~{<:~} \x1b$B", "\x01\x02 é"])
def test_utf_8_is_never_taken_for_anything_else(read, write, text):
    data = read(write("a.csv", f"text,label\n{text},a\nb,a\nc,b\nd,b\n"))
    assert text in {each.text for each in everything(data)}


def test_a_workbooks_cells_are_read_as_they_show(read, write):
    cells = {"2.5": 2.5, "2024-03-01": datetime.datetime(2024, 3, 1), "a\nb": "a_x000D_\nb"}
    rows = [("text", "label"), *((cell, True) for cell in cells.values()), ("#N/A", True)]
    data = read(write("a.xlsx", workbook(Data=[*rows, ("x", 2.0), ("y", 2), ("z", "2")])))
    assert {text.text for text in everything(data)} == {*cells, *"xyz"}
    assert data.classes == ("2", "true")
    assert data.skipped[0].endswith("a.xlsx, row 5 has no text.")


def test_a_workbook_beside_its_own_export_is_passed_over(tmp_path, read, write):
    write("a.xlsx", SAME["a.xlsx"])
    path = write("a.csv", CSV)
    assert read(tmp_path).train.place(0).startswith(str(path))


def test_declared_classes_stay_classes(read, write):
    names = {"label": {"_type": "ClassLabel", "names": ["-1", "0", "1", "1.5"]}}
    data = read(write("a.parquet", columnar("parquet", names, text=TEXTS, label=[0, 1, 2, 3] * 3)))
    assert data.classes == ("-1", "0", "1", "1.5")


def test_several_sheets(read, write):
    header = ("text", "label")
    path = write("a.xlsx", workbook(train=[header, *ROWS[:8]], test=[header, *ROWS[8:]]))
    with pytest.raises(DataError, match=r"'train', 'test'.*--sheet"):
        read(path)
    assert len(everything(read(path, sheet="train"))) == 8
    with pytest.raises(DataError, match="nothing in a sheet 'x'"):
        read(path, sheet="x")


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [
        ("data/{}-0000{}-of-00002-a09b74b3ef9c3b5{}.parquet", "parquet"),
        ("{}/data-0000{}-of-00002.arrow", "stream"),
    ],
)
def test_a_data_set_as_the_hub_has_it(tmp_path, read, write, pattern, kind):
    write("README.md", "# A card")
    for split, shard, labels in (("train", 0, [0, 1]), ("train", 1, [1, 0]), ("test", 0, [-1, -1])):
        texts = [f"{split} {shard} {number}" for number in range(6)]
        content = columnar(kind, NAMED, text=texts, label=labels * 3, idx=list(range(6)))
        path = write(pattern.format(split, shard, "ef"[shard]), content)
        for name in ("state.json", "dataset_info.json") if kind == "stream" else ():
            path.with_name(name).write_text('{"split": null}')
    data = read(tmp_path)
    assert (data.classes, len(everything(data))) == (("late", "lost"), 12)
    assert [note.rpartition(", ")[2] for note in data.notes] == ["since it has no labels."]


def test_images_inside_a_table(read, write):
    def png(shade):
        Image.new("L", (8, 8), shade).save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}

    images = [*map(png, range(6)), {"bytes": b"broken", "path": "a.png"}]
    data = read(
        write("a.parquet", columnar("parquet", NAMED, image=images, label=[0, 1] * 3 + [0]))
    )
    assert data.task is Task.IMAGES
    shades = {load_image(p, 8).getpixel((0, 0))[0]: data.classes[p.label] for p in everything(data)}
    assert shades == dict(enumerate(["lost", "late"] * 3))
    assert "a.parquet, row 7 is not an image" in data.skipped[0]


def test_a_call_gets_no_nulls_from_the_other_rows(read, write):
    def chat(**arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return [{"role": "user", "content": str(arguments)}, {"role": "ai", "tool_calls": [call]}]

    data = read(write("a.parquet", columnar("parquet", messages=[chat(a=1), chat(b="x")])))
    found = {each.turns[1].calls[0].arguments for each in everything(data)}
    assert found == {'{"a": 1}', '{"b": "x"}'}


def test_what_expands_past_the_limit_is_refused(read, write, monkeypatch):
    monkeypatch.setattr(files, "_FREE_BYTES", 2**16)
    padded = io.BytesIO(SAME["a.xlsx"])
    with zipfile.ZipFile(padded, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/media/blank", bytes(2**24))
    bombs = {
        "a.csv.gz": gzip.compress(CSV.encode() + b"\n" * 2**26, 1),
        "a.xlsx": padded.getvalue(),
        "a.feather": columnar("feather", text=["x" * 30_000] * 300, label=["a", "b"] * 150),
    }
    parquet.write_table(pyarrow.table({"text": ["x"] * 10**6}), rows := io.BytesIO())
    for name, content in (bombs | {"a.parquet": rows.getvalue()}).items():
        monkeypatch.setattr(files, "_MAX_EXPANSION", 100)
        with pytest.raises(DataError, match=f"{name} expands past the limit"):
            read(write(name, content))


def test_a_large_copy_goes_to_the_swap_folder_and_has_no_name(tmp_path, write, monkeypatch):
    monkeypatch.setattr(spill, "_HELD_BYTES", 200)
    path, folder = write("a.csv.gz", SAME["a.csv.gz"]), tmp_path / "swap"
    data = open_dataset(path, None, Hints(), resources=Resources(swap_directory=folder))
    assert sorted(text.text for text in everything(data)) == sorted(TEXTS)
    assert not list(folder.iterdir())
    with pytest.raises(StorageError):
        open_dataset(path, None, Hints(), resources=Resources(swap_directory=path))
