"""Keeps a run's best model, and writes it as seldom as it can."""

from typing import Any

import torch

from snugfit.data.seen import Seen
from snugfit.ranks import Ranks
from snugfit.recipes.cards import Card, read_card
from snugfit.recipes.job import Job
from snugfit.recipes.model_card import describe_model
from snugfit.recipes.models.base import Model
from snugfit.recipes.saving import finish_saving, save_model
from snugfit.recipes.scores import Score
from snugfit.units import MIB

_MAX_HELD_BYTES = 16 * MIB


class Best:
    """A better model is written at once, unless little of it changes.

    That little is held in memory, and in the run's snapshots, until `flush`. What is in the folder
    is known from its own card, since a snapshot could be older than the model. Ranks other than the
    first only follow the card.
    """

    def __init__(
        self,
        model: Model,
        seen: Seen,
        changing: dict[str, torch.Tensor],
        job: Job,
        ranks: Ranks,
        facts: dict[str, Any],
    ) -> None:
        """`facts` say how the model is trained."""
        self._model, self._seen, self._ranks = model, seen, ranks
        self._folder, self._base, self._facts = job.model_directory, job.model.name, facts
        is_little = sum(tensor.nbytes for tensor in changing.values()) <= _MAX_HELD_BYTES
        self._changing = changing if is_little and ranks.is_first and not model.has_adapter else {}
        self._copies = {name: torch.zeros_like(tensor) for name, tensor in self._changing.items()}
        self.state: dict[str, Any] = {"copies": self._copies, "unwritten": None}
        self.card = self._written = Card()
        self.written_bytes = 0

    def begin(self, run: str, *, restart: bool) -> None:
        """Once `state` has been restored."""
        if self._ranks.is_first:
            self._find(run, restart)
        first_card = self._ranks.share(self.card.dump())[0]
        if not self._ranks.is_first:
            self.card = Card.parse(first_card)

    def offer(self, step: int, score: Score) -> None:
        if not self._is_best(score):
            return
        self.card = Card(**self._model.usage, run=self.card.run, step=step, score=score)
        if not self._ranks.is_first:
            return
        if not self._changing:
            self._write()
            return
        for name, tensor in self._changing.items():
            self._copies[name].copy_(tensor.detach())
        self.state["unwritten"] = self.card.dump()

    def flush(self) -> None:
        if self.state["unwritten"]:
            self._exchange()
            try:
                self._write()
            finally:
                self._exchange()
            self.state["unwritten"] = None

    def leave_usable(self, step: int) -> None:
        """When a run is stopped. An adapter is small, so one is written even with no score."""
        self.flush()
        if self._model.has_adapter and self._ranks.is_first and not self.card.score:
            self.card = Card(**self._model.usage, run=self.card.run, step=step)
            self._write()

    def _find(self, run: str, restart: bool) -> None:
        finish_saving(self._folder)
        found = read_card(self._folder)
        self.card = self._written = found if found.run == run and not restart else Card(run=run)
        if unwritten := self.state["unwritten"]:
            card = Card.parse(unwritten)
            is_better = card.score and self._is_best(card.score)
            self.card, self.state["unwritten"] = (card, unwritten) if is_better else (found, None)

    def _is_best(self, score: Score) -> bool:
        return not self.card.score or score.beats(self.card.score)

    def _write(self) -> None:
        """A model from another run stays, as `<folder>.previous`."""
        readme = describe_model(self._model, self._base, self.card, self._facts)
        self.written_bytes += save_model(
            self._model,
            self.card,
            self._seen,
            self._folder,
            readme,
            keep_old=not self._written.step,
        )
        self._written = self.card

    def _exchange(self) -> None:
        for name, tensor in self._changing.items():
            current = tensor.detach().clone()
            tensor.detach().copy_(self._copies[name])
            self._copies[name].copy_(current)
