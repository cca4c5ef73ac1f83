"""Optimizers that update each weight inside the backward pass, and compact weights for them."""

import torch

from snugfit.optim.adafactor import Adafactor
from snugfit.optim.compact import store_in_bfloat16
from snugfit.optim.in_backward import InBackward

__all__ = ["SGD", "Adafactor", "Adam", "AdamW", "store_in_bfloat16"]


class AdamW(InBackward, torch.optim.AdamW):
    """`torch.optim.AdamW`, with its arguments and its bits. Gradients do not pile up."""


class Adam(InBackward, torch.optim.Adam):
    """`torch.optim.Adam`, with its arguments and its bits. Gradients do not pile up."""


class SGD(InBackward, torch.optim.SGD):
    """`torch.optim.SGD`, with its arguments and its bits. Gradients do not pile up."""
