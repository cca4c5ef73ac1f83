"""The time and memory that `snugfit data` takes, by format and number of rows."""

import argparse
import csv
import gzip
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import openpyxl
import pyarrow
from pyarrow import feather, parquet

from benchmarks.tables import header, row
from snugfit.units import MIB

FORMATS = "csv", "gbk.csv", "csv.gz", "jsonl", "chats.jsonl", "xlsx", "parquet", "arrow"

_MEASURED = """
import atexit, sys
from snugfit.cli import main
from snugfit.system.limits import peak_bytes
atexit.register(lambda: print(peak_bytes(), file=sys.stderr))
main()
"""


def _rows(count: int, ending: str) -> Iterator[tuple[str, str]]:
    """Twelve words of Python's language reference, in ten classes."""
    words = [word for word in " ".join(topics.values()).split() if word.isascii()]
    chance = random.Random(0)
    for number in range(count):
        yield " ".join(chance.choices(words, k=12)) + ending, f"class {number % 10}"


def _write(path: Path, count: int) -> None:
    is_gbk = "gbk" in path.name
    rows = _rows(count, " 谢谢你的帮助" * is_gbk)
    if path.suffix in (".parquet", ".arrow"):
        table = pyarrow.table(list(zip(*rows, strict=True)), ["text", "label"])
        (parquet.write_table if path.suffix == ".parquet" else feather.write_feather)(table, path)
    elif path.suffix == ".xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        sheet.append(("text", "label"))
        for text, label in rows:
            sheet.append((text.lstrip("= "), label))
        book.save(path)
    elif path.suffix == ".jsonl":
        with path.open("w") as file:
            for text, label in rows:
                turns = [{"role": "user", "content": text}, {"role": "assistant", "content": label}]
                fields = (
                    {"messages": turns} if "chats" in path.name else {"text": text, "label": label}
                )
                print(json.dumps(fields), file=file)
    else:
        opener = gzip.open if path.suffix == ".gz" else open
        with opener(path, "wt", encoding="gbk" if is_gbk else "utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])


def _measure(kind: str, count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        _write(path := Path(folder, f"data.{kind}"), count)
        started = time.perf_counter()
        command = [sys.executable, "-c", _MEASURED, "data", path, "--json"]
        done = subprocess.run(command, check=True, capture_output=True, text=True)
    seconds, fields = time.perf_counter() - started, json.loads(done.stdout)
    assert sum(fields[f"{split}_examples"] for split in ("train", "validation", "test")) == count
    return f"{seconds:.1f} s, {int(done.stderr.split()[-1]) // MIB} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--rows", nargs="+", type=int, default=[10_000, 100_000, 1_000_000])
    options = parser.parse_args()
    print(*header("", *(f"{count:,} rows" for count in options.rows)), sep="\n")
    for kind in options.only:
        print(row(kind, *(_measure(kind, count) for count in options.rows)), flush=True)


if __name__ == "__main__":
    main()
