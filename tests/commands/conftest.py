import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support.processes import run_script


@pytest.fixture(scope="session")
def snugfit():
    """Runs the command. With `--json`, its output is parsed into `.fields`."""

    def run(*arguments, program=(sys.executable, "-m", "snugfit"), cwd=None, **environment):
        command = [*program, *map(str, arguments)]
        result = subprocess.run(
            command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True
        )
        assert "Traceback" not in result.stderr, result.stderr
        result.fields = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return run


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    made = run_script(f"""
        import torch, transformers
        torch.manual_seed(0)
        config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
        transformers.ResNetForImageClassification(config).save_pretrained({str(folder)!r})
    """)
    assert made.returncode == 0, made.stderr
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes of 20 noisy images, of many sizes."""
    folder = tmp_path_factory.mktemp("colours")
    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir()
        for index in range(20):
            pixels = rng.integers(0, 100, (30 + index, 40, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.{'png' if index % 2 else 'JPG'}")
    return folder
