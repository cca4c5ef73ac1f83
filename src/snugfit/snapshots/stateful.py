"""Objects whose state is saved in their place, and the random state of the process."""

import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch


class Stateful(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object] | None


def stateful(value: Any) -> Stateful | None:
    if isinstance(value, type):
        return None
    # Some mappings answer for any attribute.
    if callable(getattr(type(value) if isinstance(value, Mapping) else value, "state_dict", None)):
        return Stateful(value.state_dict, getattr(value, "load_state_dict", None))
    if isinstance(value, torch.Generator):
        return Stateful(value.get_state, value.set_state)
    if isinstance(value, np.random.RandomState):
        return Stateful(lambda: value.get_state(legacy=False), value.set_state)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return Stateful(lambda: bits.state, lambda state: setattr(bits, "state", state))
    if isinstance(value, random.Random):
        return Stateful(value.getstate, value.setstate)
    return None


def get_random_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "python": (version, np.array(words, np.uint32), gauss),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
        # Asking must not start the driver.
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def set_random_state(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"]:
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
