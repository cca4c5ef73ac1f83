"""From a language model's examples to tokens, and to those of them that are learned."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.records import Completion, Conversation, Examples, Passage, Turn
from snugfit.errors import DataError
from snugfit.recipes.models import tokens
from snugfit.recipes.models.base import Batch, Indexes, Items
from snugfit.recipes.models.chat import Chat, Lesson
from snugfit.recipes.models.templates import ChatError

IGNORED = -100


class Encoded(NamedTuple):
    ids: list[int]
    learned: list[bool]  # the first token never is, since nothing predicts it
    is_cut: bool = False

    @property
    def targets(self) -> list[int]:
        """What each position should predict."""
        pairs = zip(self.ids[1:], self.learned[1:], strict=True)
        return [*(token if learned else IGNORED for token, learned in pairs), IGNORED]


class Encoder:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._tokenizer, self._chat = tokenizer, Chat(tokenizer)
        self.template = self._chat.template
        self._most_characters = max_tokens * tokens.CHARACTERS_PER_TOKEN
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # Some tokenizers put a token in front, and some one behind. Only the first is wanted.
        bare, full = self._ids("a"), tokenizer("a")["input_ids"]
        self.start: list[int] = full[: full.index(bare[0])] if bare and bare[0] in full else []

    def encode(self, example: Any, start: int = 0, stop: int | None = None) -> Encoded:
        """Of a passage, the characters from `start` to `stop`. Of a chat, the lesson at `stop`."""
        if isinstance(example, Passage):
            text, ends = (
                example.text[start:stop],
                example.is_whole and stop in (None, len(example.text)),
            )
            ids = self.prompt(text) + self._end_after(text) * ends
            return Encoded(ids, [True] * len(ids))
        if isinstance(example, Completion):
            return self._fitted(self._completion(example))
        return next(self.lessons(example, stop))[2]

    def items(self, example: Any) -> Iterator[tuple[int, int, Encoded]]:
        """Each with the `start` and `stop` that encode it."""
        if isinstance(example, Passage):
            return self.pieces(example, 0, len(example.text))
        if isinstance(example, Completion):
            return iter([(0, 0, self.encode(example))])
        return reversed(list(self.lessons(example)))

    def lessons(
        self, chat: Conversation, stop: int | None = None
    ) -> Iterator[tuple[int, int, Encoded]]:
        """From the last to the first."""
        stop = stop or len(chat.turns)
        if not (lesson := self._chat.lesson(chat, stop)):
            raise ChatError("it has no answer that the model's chat template takes")
        while lesson:
            yield 0, stop, self._fitted(self._lesson(lesson))
            lesson = self._chat.lesson(chat, stop := lesson.first_turn)

    def pieces(self, passage: Passage, start: int, stop: int) -> Iterator[tuple[int, int, Encoded]]:
        """Cuts it at spaces until each piece fits."""
        count = -(-(stop - start) // (self._most_characters // 4))
        if count <= 1:
            encoded = self.encode(passage, start, stop)
            if len(encoded.ids) <= self.max_tokens or stop - start == 1:
                yield start, stop, self._fitted(encoded)
                return
            count = min(len(encoded.ids) // self.max_tokens + 1, stop - start)
        size = (stop - start) // count
        for number in range(count - 1, -1, -1):
            end = stop - number * size
            if number and (space := passage.text.rfind(" ", end - size // 4, end)) > start:
                end = space
            yield from self.pieces(passage, start, end)
            start = end

    def prompt(self, text: str) -> list[int]:
        """It may have its start token already."""
        ids = self._ids(text)
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def question(self, turns: list[Turn]) -> list[int]:
        return self._ids(self.template.render(turns, prompting=True))

    def _end_after(self, text: str) -> list[int]:
        return [] if text.rstrip().endswith(self.template.stops) else self._end

    def _completion(self, example: Completion) -> Encoded:
        """The prompt keeps the tokens that it has alone, as it will when it is asked."""
        asked = example.prompt[-self._most_characters :]
        answered = example.completion[: self._most_characters]
        prompt, ids = self.prompt(asked), self.prompt(asked + answered)
        if ids[: len(prompt)] != prompt:
            ids = prompt + self._ids(answered)
        ids += self._end_after(answered) * (answered == example.completion)
        learned = [place >= len(prompt) for place in range(len(ids))]
        return Encoded(ids, learned, (asked, answered) != example)

    def _lesson(self, lesson: Lesson) -> Encoded:
        text, spans, _ = lesson
        first = max(spans[0][0] - self._most_characters, 0)
        last = min(spans[-1][1], spans[0][0] + self._most_characters)
        encoding = self._tokenizer(
            text[first:last], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if "offset_mapping" not in encoding:
            raise ChatError("the model's tokenizer cannot say where its tokens lie")
        learned = [
            any(first + begin < stop and first + end > start for start, stop in spans)
            for begin, end in encoding["offset_mapping"]
        ]
        ids, is_whole = encoding["input_ids"], last == len(text)
        if is_whole and self._tokenizer.convert_ids_to_tokens(ids[-1]) not in self.template.added:
            raise ChatError("the model's tokenizer does not keep the end of an answer as one token")
        return Encoded(ids, learned, first > 0 or not is_whole)

    def _fitted(self, encoded: Encoded) -> Encoded:
        """The end is cut off. If that would leave little of the answer, the start is too."""
        ids, learned, _ = encoded
        if len(ids) <= self.max_tokens:
            return encoded
        first = learned.index(True) if True in learned else 0
        start = max(min(first - self.max_tokens // 2, len(ids) - self.max_tokens), 0)
        kept = slice(start, start + self.max_tokens)
        return Encoded(ids[kept], learned[kept], True)

    def _ids(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return ids


@dataclass(kw_only=True)
class Sequences(Items):
    encoder: Encoder
    places: NDArray[np.uint32]  # of each item: its example, `start` and `stop`

    @property
    def owners(self) -> NDArray[np.uint32]:
        return self.places[:, 0]

    def batch(self, indexes: Indexes, variation: str | None = None) -> Batch:
        """No token looks ahead, so padding at the end needs no mask."""
        return self._batch([self._encoded([index]) for index in indexes])

    def packed(self, rows: Sequence[Indexes]) -> Batch:
        """transformers sees a new text wherever the positions do not go up by one."""
        encoded = [self._encoded(row) for row in rows]
        batch = self._batch(encoded)
        width = batch.targets.shape[1]
        positions = [[at for text in row for at in range(len(text.ids))] for row in encoded]
        batch.inputs["position_ids"] = torch.tensor(
            [[*p, *range(width - len(p))] for p in positions]
        )
        return batch

    def prompt_and_answer(self, index: int) -> tuple[list[int], list[int]]:
        """A passage is cut in the middle."""
        [(ids, learned, _)] = self._encoded([index])
        start = learned.index(True) or max(len(ids) // 2, 1)
        return ids[:start], ids[start : [*learned, False].index(False, start)]

    def _encoded(self, indexes: Indexes) -> list[Encoded]:
        return [
            self.encoder.encode(self.examples[example], start, stop)
            for example, start, stop in self.places[list(indexes)].tolist()
        ]

    def _batch(self, rows: list[list[Encoded]]) -> Batch:
        limit = self.encoder.max_tokens
        ids = [[token for text in row for token in text.ids][:limit] for row in rows]
        targets = [[token for text in row for token in text.targets][:limit] for row in rows]
        inputs = {"input_ids": tokens.padded(ids, 0, limit)}
        return Batch(inputs, tokens.padded(targets, IGNORED, limit))


def index_sequences(examples: Examples, encoder: Encoder) -> Sequences:
    """Encodes each example once, so that a bad one is named before training."""
    table, cut, divided = array("I"), array("I"), 0
    for index in range(len(examples)):
        example = examples[index]
        try:
            for start, stop, encoded in encoder.items(example):
                if targets := sum(encoded.learned[1:]):
                    table.extend((index, start, stop, len(encoded.ids), targets))
                if encoded.is_cut and index not in cut[-1:]:
                    cut.append(index)
        except ChatError as error:
            raise DataError(f"{examples.place(index)} cannot be learned: {error}.") from error
        divided += bool(start and example.is_whole)
    if not table:
        raise DataError(f"There is too little text to learn from at {examples.place(0)}.")
    notes = *encoder.template.notes, *tokens.truncation_note(cut, examples, encoder.max_tokens)
    if divided:
        notes += (
            f"{divided} of {len(examples)} texts are longer than {encoder.max_tokens} tokens "
            "(--max-length). They are learned in pieces, and are not truncated.",
        )
    rows = np.frombuffer(table, np.uint32).reshape(-1, 5)
    return Sequences(
        examples=examples,
        tokens=rows[:, 3],
        targets=rows[:, 4],
        truncated=len(cut),
        notes=notes,
        encoder=encoder,
        places=rows[:, :3],
    )
