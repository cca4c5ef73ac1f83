"""Finds out how a language model behaves by running it on a few tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from snugfit.errors import DataError
from snugfit.weights.loss import Finish

# Another token may change a logit by this share through rounding, as in a mixture of experts.
_ROUNDING = 1e-3


@contextlib.contextmanager
def feeding_head(network: Any, places: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """The head gets only these positions. Yields a list for what it would have got."""
    inputs: list[torch.Tensor] = []

    def select(head: Any, args: tuple[torch.Tensor]) -> torch.Tensor:
        inputs.append(args[0])
        return args[0].flatten(0, 1).index_select(0, places)[None]

    with network.get_output_embeddings().register_forward_pre_hook(select):
        yield inputs


class Probe:
    """Each run reads all of the weights, so there are few."""

    def __init__(self, network: Any, name: str, *, is_dry: bool = False) -> None:
        """In a dry run, tensors turn to zeros. So it takes the model's configuration on trust."""
        self._network, self._is_dry = network, is_dry
        # From the head's output to the logits, if that is known.
        self.finish: Finish | None = self._finishes()[0]
        if is_dry:
            return
        # These run apart, since the rows of one batch may be rounded differently.
        self._logits, _ = self._run([1, 2, 3], 1)
        logits, inputs = self._run([1, 2, 4], 1)
        if not (inputs and self._is_as_at_first(logits)):
            raise DataError(f"{name} is not a causal language model: it looks ahead in the text.")
        with torch.no_grad():
            outputs = network.get_output_embeddings()(inputs[0][:, 1:2].clone())
        fitting = (f for f in self._finishes() if torch.allclose(f(outputs), logits, 1e-6, 0))
        self.finish = next(fitting, None)

    def keeps_texts_apart(self) -> bool:
        """Whether a text whose positions start again does not see those before it in its row."""
        if self._is_dry:
            return True
        try:
            logits, _ = self._run([3, 4, 1, 2], 3, position_ids=[0, 1, 0, 1])
        except TypeError:  # it takes no positions
            return False
        return self._is_as_at_first(logits)

    def _finishes(self) -> list[Finish]:
        config = self._network.config.get_text_config()
        factor, divisor, cap = (
            getattr(config, name, None)
            for name in ("logit_scale", "logits_scaling", "final_logit_softcapping")
        )
        return [Finish((factor or 1) / (divisor or 1), cap), Finish()]

    def _is_as_at_first(self, logits: torch.Tensor) -> bool:
        return not (logits - self._logits).abs().max() > _ROUNDING * self._logits.abs().max()

    def _run(self, ids: list[int], place: int, **more: list[int]) -> tuple[Any, list[torch.Tensor]]:
        network, rows = self._network, more | {"input_ids": ids}
        tensors = {name: torch.tensor([row], device=network.device) for name, row in rows.items()}
        places = torch.tensor([place], device=network.device)
        with torch.no_grad(), feeding_head(network, places) as inputs:
            return network(**tensors, use_cache=False).logits, inputs
