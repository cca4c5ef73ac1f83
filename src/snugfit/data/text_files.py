"""A text file in its encoding, read in pieces."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

from snugfit.data.files import open_file, require_modest, shown
from snugfit.data.findings import Findings, quoted
from snugfit.data.tasks import Hints
from snugfit.errors import DataError, OptionError

MAX_RECORD_CHARACTERS = 1_000_000
CHUNK_CHARACTERS = 1 << 16

_SAMPLE_BYTES = 1 << 16
_MIN_CONFIDENCE = 0.2  # below this, chardet has often been wrong between Latin alphabets
_FORMAT_1_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1252"
_BINARY = {
    rb"PK\x03\x04": "is a zip archive or an Office document. Unpack it, or save it as plain text",
    rb"\xd0\xcf\x11\xe0": "is an old or encrypted Office document. Save it as .xlsx or as text",
    rb"PAR1\x15|ARROW1\0": "is a Parquet or Arrow file inside gzip. Unpack it",
    rb"%PDF-": "is a PDF. Save it as plain text",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive. Unpack it",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh.1AY|7z\xbc\xaf|Rar!\x1a": "is compressed. Unpack it",
}
_UNDECODED = re.compile("[\0\ud800-\udfff]")


class Span(NamedTuple):
    """A piece of a file as it stands there, line ends included."""

    text: str
    offset_bytes: int  # if the file is plain
    line: int


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    start_bytes: int = 0  # past UTF-8's byte-order mark
    is_packed: bool = False

    @property
    def is_plain(self) -> bool:
        """Whether a span can be read again from its offset."""
        return self.encoding == "utf-8" and not self.is_packed

    def place(self, line: int) -> str:
        return f"{shown(self.path)}, line {line}"

    def size_bytes(self, text: str) -> int:
        return len(text.encode())

    @contextlib.contextmanager
    def reader(self, errors: str = "strict") -> Iterator[TextIO]:
        with _bytes_of(self.path, self.is_packed) as file:
            try:
                file.read(self.start_bytes)
                yield io.TextIOWrapper(file, self.encoding, errors, newline="")
            except UnicodeError as error:
                raise DataError(
                    f"{shown(self.path)} is cut short or damaged: it is not valid "
                    f"{self.encoding.upper()} ({getattr(error, 'reason', error)})."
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


def open_text(path: Path, hints: Hints, findings: Findings) -> TextFile:
    """Decodes the whole file once, since its only accent may be on its last line."""
    with open_file(path) as raw:
        is_packed = raw.read(2) == b"\x1f\x8b"
    with _bytes_of(path, is_packed) as stream:
        head = stream.read(512)
    for magic, cause in _BINARY.items():
        if re.match(magic, head):
            raise DataError(f"{shown(path)} {cause}.")
    sample = b"" if hints.encoding else _sample(path, is_packed)
    encoding = _codec(hints.encoding or _detect(path, sample, hints))
    is_marked = encoding == "utf-8" and head.startswith(codecs.BOM_UTF8)
    file = TextFile(path, encoding, len(codecs.BOM_UTF8) * is_marked, is_packed)
    if flaw := _first_flaw(file):
        if "\0" in flaw.text:
            cause = "has a zero byte: the file is binary or damaged"
        else:
            cause = (
                f"is not valid {encoding.upper()}, near {quoted(_UNDECODED.sub('?', flaw.text))}. "
                "Save the whole file as UTF-8, or name its encoding with --encoding"
            )
        raise DataError(f"{file.place(flaw.line)} {cause}.")
    if sample and not encoding.startswith("utf"):
        findings.count(
            f"Files read as {encoding}, since they are not UTF-8",
            f"{shown(path)} then has {_excerpt(sample, encoding)}. If that is wrong, pass "
            "--encoding.",
        )
    return file


def _detect(path: Path, sample: bytes, hints: Hints) -> str:
    import chardet

    among = _FORMAT_1_ENCODINGS.split() if hints.is_format_1 else None
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(sample, encoding_era=era, include_encodings=among, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # as which a binary file is refused
    if encoding.startswith("utf"):
        return encoding
    if _is_damaged_utf_8(sample):
        return "utf-8"
    reading, usual = (_excerpt(sample, name) for name in (encoding, "cp1252"))
    is_alike = sample.decode(encoding, "ignore") == sample.decode("cp1252", "ignore")
    if found["confidence"] < _MIN_CONFIDENCE and not is_alike:
        raise DataError(
            f"{shown(path)} is not UTF-8, and has too few letters that tell its encoding. In "
            f"{encoding} it has {reading}, and in cp1252 {usual}. Name it with --encoding."
        )
    return encoding


def _is_damaged_utf_8(sample: bytes) -> bool:
    """That must be refused, since any other encoding would garble all of it."""
    text = sample.decode(errors="ignore")
    valid_bytes, ascii_bytes = len(text.encode()), len(text.encode("ascii", "ignore"))
    return 2 * (len(sample) - valid_bytes) < valid_bytes - ascii_bytes


def _excerpt(sample: bytes, encoding: str) -> str:
    found = re.search(r"[^\r\n]{0,15}[^\0-\x7f][^\r\n]{0,30}", sample.decode(encoding, "ignore"))
    return quoted(found[0] if found else "")


def _codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise OptionError(f"{quoted(name)} is no encoding. Try utf-8, cp1252 or gbk.") from None
    name = codecs.lookup(name).name
    return "utf-8" if name in ("ascii", "utf-8-sig") else name


def _sample(path: Path, is_packed: bool) -> bytes:
    """The first lines that are more than ASCII."""

    def is_telling(data: bytes) -> bool:
        return not data.isascii() or b"\0" in data

    sample = b""
    with _bytes_of(path, is_packed) as file:
        while len(sample) < _SAMPLE_BYTES and (chunk := file.read(_SAMPLE_BYTES)):
            if is_telling(chunk := chunk + file.readline(_SAMPLE_BYTES)):
                lines = [chunk] if b"\0" in chunk else chunk.splitlines(keepends=True)
                sample += b"".join(line for line in lines if is_telling(line))
    return sample


@contextlib.contextmanager
def _bytes_of(path: Path, is_packed: bool) -> Iterator[BinaryIO]:
    with open_file(path) as file:
        try:
            yield io.BufferedReader(_Unpacked(path, file), _SAMPLE_BYTES) if is_packed else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise DataError(f"{shown(path)} is cut short or damaged: {error}.") from error
        except OSError as error:
            raise DataError(f"{shown(path)} cannot be read: {error.strerror}.") from error


class _Unpacked(io.RawIOBase):
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._stream = path, file, gzip.GzipFile(fileobj=file)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        require_modest(self._path, self._file.tell(), self._stream.tell())
        return self._stream.readinto(buffer)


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
