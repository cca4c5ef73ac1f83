"""llama.cpp, as the oracle for GGUF files."""

import subprocess
from typing import NamedTuple

import numpy as np
import pytest

from support.processes import ROOT

PREFIX = ROOT / "build/llama"


class LlamaCpp(NamedTuple):
    program: object

    def run(self, text, model, *adapter):
        """Its tokens, and a row of logits for each."""
        command = [self.program, model, *adapter]
        result = subprocess.run(command, input=text.encode(), capture_output=True)
        assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
        words = np.frombuffer(result.stdout, np.int32)
        tokens, logits = np.split(words[1:], words[:1])
        return tokens.tolist(), logits.view(np.float32).reshape(len(tokens), -1).copy()

    def quantize(self, model, kind):
        command = [PREFIX / "bin/llama-quantize", model, to := model.with_stem(kind), kind, "1"]
        subprocess.run(command, check=True, capture_output=True)
        return to


@pytest.fixture(scope="session")
def llama_cpp(pytestconfig, tmp_path_factory):
    if not PREFIX.exists():
        missing = pytest.fail if pytestconfig.getoption("require_llama_cpp") else pytest.skip
        missing("llama.cpp is not installed. Run `make build/llama`, which needs micromamba.")
    program, libraries = tmp_path_factory.mktemp("llama") / "oracle", PREFIX / "lib"
    linking = f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml"
    source = ROOT / "tests/support/llama_oracle.c"
    command = ["cc", f"-I{PREFIX}/include", source, "-o", program, *linking]
    subprocess.run([*command, "-Wl,--allow-shlib-undefined"], check=True)
    return LlamaCpp(program)
