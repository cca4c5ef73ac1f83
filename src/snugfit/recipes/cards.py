"""What a model's folder says of its training: a card, and the examples that it has seen."""

import dataclasses
import json
import zipfile
from pathlib import Path

import numpy as np

from snugfit.data.seen import Seen
from snugfit.data.tasks import PixelRange
from snugfit.errors import warn
from snugfit.recipes.scores import TABLES, Score

CARD_FILE, SEEN_FILE = "snugfit.json", "snugfit-seen.npz"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """All of it is optional, since any model of transformers can be used."""

    max_tokens: int | None = None
    is_chat: bool | None = None
    has_pairs: bool | None = None
    pixel_range: PixelRange | None = None  # of images with more than 8 bits
    precision: str | None = None  # of the products with its frozen weights, in training
    run: str | None = None  # a digest of all that its training depended on
    step: int | None = None
    score: Score | None = None  # on the validation examples

    def dump(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def parse(cls, text: str | bytes) -> "Card":
        fields = json.loads(text)
        known = {f.name: fields[f.name] for f in dataclasses.fields(cls) if f.name in fields}
        if score := known.get("score"):
            tables = {name: tuple(map(tuple, score.get(name, ()))) for name in TABLES}
            known["score"] = Score(**score | tables)
        if ends := known.get("pixel_range"):
            low, high = map(float, ends)
            known["pixel_range"] = (low, high) if low < high else None
        return cls(**known)


def read_card(folder: Path) -> Card:
    try:
        card = Card.parse((folder / CARD_FILE).read_bytes())
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        return Card()
    return card if isinstance(card.max_tokens, int | None) else Card()


def read_seen(folder: Path) -> Seen | None:
    """None for a model that snugfit has not written."""
    path = folder / SEEN_FILE
    if not path.exists():
        return Seen(is_complete=False) if (folder / CARD_FILE).exists() else None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            trained, validation = (
                arrays[name].astype(np.uint64, casting="equiv", copy=False).ravel()
                for name in ("trained", "validation")
            )
            is_complete = bool(arrays["is_complete"])
    except (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        warn(f"{path} is damaged, so what the model was trained on is unknown.")
        return Seen(is_complete=False)
    return Seen(trained=trained, validation=validation, is_complete=is_complete)


def write_card(folder: Path, card: Card, seen: Seen) -> None:
    (folder / CARD_FILE).write_text(card.dump())
    np.savez(folder / SEEN_FILE, **vars(seen))
