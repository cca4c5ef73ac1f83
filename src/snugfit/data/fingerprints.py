"""Hashes by which an example is recognised in any file. Models store them, so none may change."""

import json
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit.data.records import Completion, Conversation, Text, Written

Hashes = NDArray[np.uint64]

# Plain text is cut wherever a passage is full, so the same words can lie across other cuts in
# another file. It is also recognised by shingles: runs of a fixed number of characters.
_SHINGLE_CHARACTERS = (32, 64, 128, 256)
_SHINGLES_PER_PASSAGE = 4  # at least, in a full passage that is long enough
_MULTIPLIER = 0x9E3779B97F4A7C15


class TextHashes(NamedTuple):
    """None of them covers a class label."""

    content: int  # of the exact text
    fingerprint: int  # whatever its case and spacing
    prompt: int  # the same, without the answers that a language model learns


def hash_text(record: Written) -> TextHashes:
    if isinstance(record, Conversation):
        parts = [part for turn in record.turns for part in turn[:2]]
        parts += (json.dumps(turn[2:]) for turn in record.turns if any(turn[2:]))
        parts += [record.tools] if record.tools else []
        asked = [turn.content for turn in record.turns if turn.role != "assistant"]
    elif isinstance(record, Completion):
        parts, asked = list(record), [record.prompt]
    elif isinstance(record, Text) and record.pair:
        parts = asked = [record.text, record.pair]
    else:
        parts = asked = [record.text]
    fingerprint = _hash(list(map(_plain, parts)))
    prompt = fingerprint if asked is parts else _hash(list(map(_plain, asked)))
    return TextHashes(_hash(parts), fingerprint, prompt)


def tiling_shingles(text: str, passage_characters: int) -> Hashes:
    """A few that lie end to end. Any copy that is twice their length contains one of them."""
    fitting = (n for n in _SHINGLE_CHARACTERS if n * _SHINGLES_PER_PASSAGE <= passage_characters)
    characters = max(fitting, default=_SHINGLE_CHARACTERS[0])
    return _shingles(text)[characters][::characters]


def all_shingles(text: str) -> Hashes:
    """Of every length, from every place."""
    return np.concatenate(list(_shingles(text).values()))


def is_among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """`np.isin` would sort a copy of both."""
    if not len(ordered):
        return np.zeros(len(hashes), np.bool_)
    found: NDArray[np.bool_] = ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes
    return found


def _shingles(text: str) -> dict[int, Hashes]:
    """Polynomial hashes modulo 2**64, by length. Two neighbours give one of twice the length."""
    hashes = np.frombuffer(_plain(text).encode("utf-32-le"), "<u4").astype(np.uint64)
    by_length, length = {}, 1
    while length < _SHINGLE_CHARACTERS[-1]:
        hashes = hashes[:-length] * np.uint64(pow(_MULTIPLIER, length, 2**64)) + hashes[length:]
        length *= 2
        if length in _SHINGLE_CHARACTERS:
            by_length[length] = hashes
    return by_length


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _hash(parts: list[str]) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode())
