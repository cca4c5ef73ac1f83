"""A resumed run must have the same bits, which CUDA's quickest kernels do not give."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from snugfit.errors import warn

_Result = TypeVar("_Result")

_REFUSAL = " does not have a deterministic implementation"


class Determinism:
    """Strict at first, since attention's gradient ignores the setting that only warns."""

    def __init__(self, device: torch.device) -> None:
        self._is_needed, self._is_strict = device.type == "cuda", True
        self.is_settled = not self._is_needed  # a pass has shown which kernels the model needs

    def run(self, work: Callable[[], _Result], undo: Callable[[], None]) -> _Result:
        if not self._is_needed:
            return work()
        was_on = torch.are_deterministic_algorithms_enabled()
        was_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        try:
            torch.use_deterministic_algorithms(True, warn_only=not self._is_strict)
            result, self.is_settled = work(), True
            return result
        except RuntimeError as error:
            kernel, is_refusal, _ = str(error).partition(_REFUSAL)
            if not (is_refusal and self._is_strict):
                raise
        finally:
            torch.use_deterministic_algorithms(was_on, warn_only=was_lenient)
        warn(
            f"This model needs {kernel}, whose last bits vary on a GPU. So two runs of this job, "
            "or a resumed one, may differ a little."
        )
        warnings.filterwarnings("ignore", f".*({_REFUSAL}|defaults to a non-deterministic)")
        self._is_strict = False
        undo()
        return self.run(work, undo)
