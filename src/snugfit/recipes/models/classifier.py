"""What the classifiers of images and of texts share: a head, and its objective."""

import math
from typing import Any

import torch

from snugfit.data.records import Dataset
from snugfit.data.tasks import Labelling
from snugfit.recipes.job import Source
from snugfit.recipes.models.base import Batch, Model, Outcome
from snugfit.recipes.models.loading import head_settings, load_network, output_keys
from snugfit.recipes.models.objectives import OBJECTIVES, Regression, objective_of


def load_classifier(
    kind: Any, source: Source, dataset: Dataset | None
) -> tuple[Any, frozenset[str]]:
    """With a data set, it gets a head for that."""
    if not (dataset and dataset.labelling):
        return load_network(kind, source)
    problem_type = OBJECTIVES[dataset.labelling].problem_type
    return load_network(kind, source, head_settings(dataset.classes or ["score"], problem_type))


class Classifier(Model):
    def __init__(
        self, network: Any, processor: Any, fresh_keys: frozenset[str], dataset: Dataset | None
    ) -> None:
        super().__init__(network, processor, fresh_keys)
        self.objective = objective_of(network.config)
        self._output_keys = output_keys(network, len(network.config.id2label))
        if dataset:
            with torch.no_grad():
                self._start_from(dataset)

    @property
    def classes(self) -> tuple[str, ...]:
        names = {} if isinstance(self.objective, Regression) else self.network.config.id2label
        return tuple(str(names[index]) for index in range(len(names)))

    @property
    def description(self) -> str:
        return self.task.describe(self.objective.labelling)

    def run(self, batch: Batch, scale: float | None = None) -> Outcome:
        losses = self.objective.losses(logits := self.logits(batch), batch.targets)
        if scale is not None:
            (losses.sum() * (scale / self.objective.loss_unit)).backward()
        return Outcome(losses.tolist(), logits.detach())

    def as_saved(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Its last layer gives scores in their own units, as any other program will take them."""
        if not isinstance(objective := self.objective, Regression):
            return state
        shifts = {key: objective.mean * key.endswith("bias") for key in self._output_keys}
        return state | {key: state[key] * objective.deviation + by for key, by in shifts.items()}

    def _start_from(self, dataset: Dataset) -> None:
        """A new head begins at the mean score, or at how common each of several classes is."""
        weights = {key: self.network.get_parameter(key) for key in self._output_keys}
        biases = [key for key in weights if key.endswith("bias")]
        if dataset.labelling is Labelling.SEVERAL:
            shares = (torch.tensor(dataset.class_counts) + 1) / (len(dataset.train) + 2)
            for key in self.fresh_keys.intersection(biases):
                weights[key].copy_(shares.logit())
        elif isinstance(self.objective, Regression) and (spread := dataset.spread):
            mean = spread.mean if biases else 0
            deviation = math.hypot(spread.deviation, spread.mean - mean) or 1
            self.objective.standardize(mean, deviation)
            for key in weights.keys() - self.fresh_keys:
                weights[key].sub_(mean * (key in biases)).div_(deviation)
