"""The names that people give to columns."""

import itertools
import re

from snugfit.data.language import DIALOGUE_KEYS
from snugfit.data.rows import column_key
from snugfit.data.tasks import Hints

# The first name wins over the others. Two of the others are ambiguous.
NAMES = {
    "text": (
        *("text", "sentence", "review", "content", "body", "message", "comment", "tweet"),
        *("utterance", "query", "question", "document", "description", "input", "texts"),
    ),
    "pair": ("text_pair",),
    "label": (
        *("label", "category", "class", "intent", "sentiment", "target", "topic", "labels"),
        *("label_text", "label_name", "class_name", "tag"),
    ),
    "image": (
        *("file_name", "filename", "image", "file", "path", "img", "image_path", "file_path"),
        *("filepath", "image_name", "image_id", "photo"),
    ),
}
# A corpus for a language model may have these too, so they count only where no other name does.
LESSER_LABELS = (
    *("score", "similarity", "similarity_score", "relatedness_score", "rating", "stars"),
    *("tags", "genres", "categories", "topics", "gold_label", "is_duplicate"),
    *(f"{name}_{end}" for name in NAMES["label"][:7] for end in ("id", "idx", "index")),
)
PAIRS = (
    *(("text", "text_pair"), ("premise", "hypothesis"), ("claim", "evidence")),
    *(
        (f"{stem}{first}", f"{stem}{second}")
        for stem in ("text", "sentence", "question", "sent", "s", "q")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
    *itertools.product(("question", "query"), ("sentence", "passage", "document")),
)
SPLIT_NAMES = "split", "set", "subset", "partition", "data_split"

_IDENTIFIER = re.compile(r"(?:.*[_.])?(?:id|idx|index|uuid|guid)|index_level_\d+")


def is_identifier(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name)) and name not in LESSER_LABELS


def known_names(hints: Hints) -> set[str]:
    """They tell a header from a title above it."""
    given = (column_key(part) for name in hints.columns for part in (name, *name.split(",")))
    pairs = (name for pair in PAIRS for name in pair if len(name) > 4)
    usual = itertools.chain(*NAMES.values(), DIALOGUE_KEYS, pairs, ["score"])
    return {*usual, *(name for name in given if not name.isdigit())}
