"""Runs recipes in plain PyTorch."""

import os
import signal

import peft  # noqa: F401 (once, and not in each fork)
import torch
from safetensors.torch import load_file

from snugfit.data.tasks import Hints
from snugfit.recipes import using
from snugfit.recipes.host import Host
from snugfit.recipes.job import Job, Observer, Source
from snugfit.recipes.training import train


def run(model, data, out, observer=None, host=None, **settings):
    job = Job(model=Source(str(model)), data=data, out=out, resumable=True, **settings)
    return train(job, host or Host(), observer or Observer())


class Stopper(Observer):
    """Sends this process a signal after that step."""

    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def stepped(self, progress):
        if progress.step == self.step:
            os.kill(os.getpid(), self.number)


def weights(out):
    [path] = (out / "model").glob("*.safetensors")
    return load_file(path)


def assert_same_weights(first, second, tolerance=0):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=tolerance)


def score(model, data, batch_size=None):
    source = Source(str(model))
    trained = using.load_trained(source, Host())
    return using.score_on(trained, source, data, Hints(), batch_size, Host())
