"""A text file in its encoding, read in pieces whose byte offsets are known."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from snugfit.data.files import open_file, shown
from snugfit.data.findings import Findings, quoted
from snugfit.errors import DataError

MAX_RECORD_CHARACTERS = 1_000_000
CHUNK_CHARACTERS = 1 << 16

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_BINARY = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "is an Office document. Save it as CSV or as plain text",
    b"PAR1\x15": "is a Parquet file. Convert it to CSV or JSON Lines",
    b"%PDF-": "is a PDF. Save it as plain text",
    **dict.fromkeys((b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"), "is compressed. Unpack it"),
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")
_NON_ASCII_RUN = re.compile(r"([^\0-\x7f])(?!\1)[^\0-\x7f]{2,}")  # but not one sign repeated


class Span(NamedTuple):
    """A piece of a file as it stands there, line ends included."""

    text: str
    offset_bytes: int
    line: int


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str  # never one that writes a mark, so that pieces encode to their own bytes
    start_bytes: int  # past the byte-order mark

    def place(self, line: int) -> str:
        return f"{shown(self.path)}, line {line}"

    def size_bytes(self, text: str) -> int:
        return len(text.encode(self.encoding))

    @contextlib.contextmanager
    def reader(self, errors: str = "strict") -> Iterator[TextIO]:
        with open_file(self.path) as file:
            try:
                file.seek(self.start_bytes)
                yield io.TextIOWrapper(file, self.encoding, errors, newline="")
            except OSError as error:
                raise DataError(f"{shown(self.path)} cannot be read: {error.strerror}.") from error
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{shown(self.path)} is cut short or damaged: it is not valid "
                    f"{self.encoding.upper()} ({error.reason})."
                ) from error

    def lines(self) -> Iterator[Span]:
        offset_bytes, number = self.start_bytes, 1
        with self.reader() as reader:
            while line := reader.readline(MAX_RECORD_CHARACTERS + 1):
                if len(line) > MAX_RECORD_CHARACTERS:
                    raise DataError(
                        f"{self.place(number)} is longer than the limit of "
                        f"{MAX_RECORD_CHARACTERS:,} characters. Shorten or divide it."
                    )
                yield Span(line, offset_bytes, number)
                offset_bytes += self.size_bytes(line)
                number += 1


def count_line_ends(text: str) -> int:
    count = text.count("\n")
    return count + text.count("\r") - text.count("\r\n") if "\r" in text else count


def unix_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(path: Path, findings: Findings) -> TextFile:
    """Decodes the whole file once, since its only accent may be on its last line."""
    with open_file(path) as raw:
        head = raw.read(8)
    for magic, cause in _BINARY.items():
        if head.startswith(magic):
            raise DataError(f"{shown(path)} {cause}.")
    mark, encoding = next((pair for pair in _MARKS if head.startswith(pair[0])), (b"", "utf-8"))
    if not mark and re.fullmatch(rb"(?:[^\0]\0){4}|(?:\0[^\0]){4}", head):
        encoding = "utf-16-le" if head[0] else "utf-16-be"
    file = TextFile(path, encoding, len(mark))
    flaw = _first_flaw(file)
    if flaw and not mark and encoding == "utf-8" and "\0" not in flaw.text and _is_legacy(file):
        file = TextFile(path, "cp1252", 0)
        sample = flaw.text.encode(errors="surrogateescape").decode("cp1252", "replace")
        if _is_other_script(file):
            raise DataError(
                f"{file.place(flaw.line)} is neither UTF-8 nor Western European text, as which it "
                f"would have {quoted(sample)}. Save the whole file as UTF-8."
            )
        findings.count(
            "Files read as Windows-1252, since they are not UTF-8",
            f"{file.place(flaw.line)} then has {quoted(sample)}. If that is wrong, save as UTF-8.",
        )
        flaw = _first_flaw(file)
    if flaw and "\0" in flaw.text:
        raise DataError(f"{file.place(flaw.line)} has a zero byte: the file is binary or damaged.")
    if flaw:
        name = "UTF-8 or Windows-1252" if file.encoding == "cp1252" else file.encoding.upper()
        raise DataError(
            f"{file.place(flaw.line)} is not valid {name}, near "
            f"{quoted(_UNDECODED.sub('?', flaw.text))}. Save the whole file as UTF-8."
        )
    return file


class _Flaw(NamedTuple):
    text: str
    line: int


def _first_flaw(file: TextFile) -> _Flaw | None:
    wide = file.encoding.startswith(("utf-16", "utf-32"))
    line, after_return = 1, False
    with file.reader("surrogatepass" if wide else "surrogateescape") as reader:
        while chunk := reader.read(CHUNK_CHARACTERS):
            line -= after_return and chunk[0] == "\n"
            if ("\0" in chunk or not chunk.isascii()) and (found := _UNDECODED.search(chunk)):
                at = found.start()
                line += count_line_ends(chunk[:at])
                return _Flaw(chunk[max(at - 15, 0) : at + 15], line)
            line += count_line_ends(chunk)
            after_return = chunk[-1] == "\r"
    return None


def _is_legacy(file: TextFile) -> bool:
    """As against UTF-8 with some damage, which Windows-1252 would garble throughout."""
    invalid = valid = 0
    with file.reader("surrogateescape") as reader:
        while invalid < 1000 and (chunk := reader.read(CHUNK_CHARACTERS)):
            undecoded = len(_UNDECODED.findall(chunk))
            invalid += undecoded
            valid += len(chunk) - len(chunk.encode("ascii", "ignore")) - undecoded
    return valid * 4 <= invalid


def _is_other_script(file: TextFile) -> bool:
    """Western accents stand among ASCII letters. Cyrillic, Greek or Chinese bytes come in runs."""
    in_runs = non_ascii = 0
    with file.reader("replace") as reader:
        while non_ascii < 1000 and (chunk := reader.read(CHUNK_CHARACTERS)):
            in_runs += sum(len(run[0]) for run in _NON_ASCII_RUN.finditer(chunk))
            non_ascii += len(chunk) - len(chunk.encode("ascii", "ignore"))
    return in_runs * 2 > non_ascii
