"""The fields of a row that nothing has used. None is dropped in silence."""

import re

from snugfit.data.column_names import is_identifier
from snugfit.data.findings import Findings, MalformedError, UnusableError, listing, quoted
from snugfit.data.language import CONTEXT_NAMES, SYSTEM_NAMES, TOOL_NAMES
from snugfit.data.rows import Fields, is_empty
from snugfit.data.tasks import Task
from snugfit.data.turns import MEDIA_NAMES, weight_of

_WEIGHTS = "weight", "sample_weight", "loss_weight"
_MAX_NAMED = 100

# Without these, a model would learn something other than what was meant.
_DECISIVE = {
    Task.IMAGES: set[str](),
    Task.TEXT: {"context"},
    Task.LANGUAGE: {
        *(*CONTEXT_NAMES, *SYSTEM_NAMES, *TOOL_NAMES, *MEDIA_NAMES),
        *("contexts", "documents", "passages", "history", "verdict"),
        *("mask", "masked", "loss_mask", "train_detail", "channel"),
    },
}


class Leftovers:
    def __init__(self, task: Task, *, is_strict: bool) -> None:
        self._task, self._is_strict = task, is_strict
        self._names: dict[str, None] = {}

    def check(self, fields: Fields) -> None:
        for name, value in fields.items():
            if name in self._names or is_empty(value) or is_identifier(name):
                continue
            if name.startswith("unnamed") and str(value).isdigit():  # pandas numbers its rows
                continue
            own_name = name.rpartition(".")[2]  # of a turn's field
            if self._is_strict and name in _WEIGHTS:
                if not weight_of(value, name):
                    raise UnusableError(f"has a {name} of 0")
            elif self._is_strict and (
                own_name in _DECISIVE[self._task] or _is_choice(name, fields)
            ):
                raise MalformedError(
                    f"has the field {quoted(name)}, which changes what should be learned, and has "
                    "no place in a row of this shape. Put it in the text, or pass "
                    f"--ignore-columns {own_name}"
                )
            elif len(self._names) < _MAX_NAMED:
                self._names[name] = None

    def note(self, findings: Findings) -> None:
        if self._names:
            findings.note(f"These fields are not used: {listing(self._names, most=_MAX_NAMED)}.")


def _is_choice(name: str, fields: Fields) -> bool:
    """One of a question's answers to choose from."""
    if name in ("a", "b", "c", "d"):
        return fields.keys() >= {"b", "c"}
    return bool(
        re.fullmatch(r"choices|options|endings|(choice|option|ending)_?[\da-e]|op[a-d]", name)
    )
