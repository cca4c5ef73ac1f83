import io
import json
import os
import subprocess
import sys

import pytest

from support.processes import in_lean_child


def run_in_fork(arguments, typed):
    """Saves the seconds that a new process spends on imports."""
    import peft
    import transformers

    import snugfit.recipes.models.images
    import snugfit.recipes.models.language
    import snugfit.recipes.training  # noqa: F401
    from snugfit.cli import main

    assert transformers.AutoImageProcessor
    assert peft.PeftModel

    def run():
        sys.argv = ["snugfit", *arguments]
        sys.stdin = io.TextIOWrapper(io.BytesIO(typed), "utf-8")
        sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
        with pytest.raises(SystemExit) as ended:
            main()
        output = sys.stdout.getvalue(), sys.stderr.getvalue()
        return subprocess.CompletedProcess(arguments, ended.value.code, *output)

    return in_lean_child(run)


@pytest.fixture(scope="session")
def snugfit():
    """Runs the command. With `--json`, its output is parsed into `.fields`.

    Given a program or an environment, it runs in a new process.
    """

    def run(*arguments, program=(), cwd=None, typed=b"", **environment):
        arguments = list(map(str, arguments))
        if program or environment:
            command = [*(program or (sys.executable, "-m", "snugfit")), *arguments]
            result = subprocess.run(
                command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True
            )
        else:
            result = run_in_fork(arguments, typed)
        assert "Traceback" not in result.stderr, result.stderr
        result.fields = json.loads(result.stdout) if "--json" in arguments else None
        return result

    return run


@pytest.fixture(scope="session")
def tiny_model(tiny):
    return tiny / "resnet"
