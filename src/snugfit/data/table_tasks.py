"""What a table teaches, where the user has not said."""

from snugfit.data.columns import Sheet
from snugfit.data.files import shown
from snugfit.data.findings import listing
from snugfit.data.tasks import Hints, Task
from snugfit.errors import DataError


def task_of(sheet: Sheet, given: Hints) -> Task:
    if not (given.label or given.image) and sheet.has_dialogues():
        return Task.LANGUAGE
    if given.image or (not given.text and sheet.has_images()):
        if not given.image and sheet.named("text"):
            raise _ambiguous(sheet, "both texts and images", "images or --task text")
        return Task.IMAGES
    if given.label or given.pair or given.labelling:
        return Task.TEXT
    if (exchange := sheet.exchange()) and (task := _of_exchange(sheet, exchange[1])):
        return task
    if sheet.named("label") or sheet.pair():
        return Task.TEXT
    if sheet.samples.keys() >= {"role", "content"}:
        raise DataError(
            f"{shown(sheet.table.path)} has a turn in each row. Give each chat one, as in "
            '{"messages": [{"role": "user", "content": "Hi"}, ...]}.'
        )
    text = sheet.column("text")
    labels = sheet.label_guesses([text])
    if sheet.table.names and labels:
        return Task.TEXT
    # Lists, and scores that do not repeat, are what a corpus notes of its texts.
    is_bare = len(sheet.unused([text])) <= 1
    if not sheet.table.names and not (labels if is_bare else sheet.guesses("label", [text])):
        return Task.LANGUAGE
    choices = "text with --label-column, or --task lm"
    raise _ambiguous(sheet, "no column that is clearly the label", choices)


def _of_exchange(sheet: Sheet, answer: str) -> Task | None:
    """None if its answers are more like labels."""
    samples, labels = sheet.samples, sheet.named("label")
    if labels == [answer]:
        return Task.LANGUAGE if samples.is_prose(answer) and not samples.repeats(answer) else None
    if labels and answer in ("summary", "highlights"):  # which reviews often have
        return None
    if labels:
        raise _ambiguous(sheet, "both answers and labels", "lm or --task text")
    if samples.repeats(answer) and samples.is_prose(answer):
        raise _ambiguous(sheet, "answers that repeat, as classes do", "lm or --task text")
    return None if samples.repeats(answer) else Task.LANGUAGE


def _ambiguous(sheet: Sheet, what: str, choices: str) -> DataError:
    names = listing(sheet.samples, most=12)
    return DataError(f"{shown(sheet.table.path)} has {what}: {names}. Pass --task {choices}.")
