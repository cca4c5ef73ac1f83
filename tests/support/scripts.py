"""Running scripts, plainly and under `snugfit run`, in forks that have imported torch already."""

import atexit
import contextlib
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
import warnings

import pytest

from snugfit.cli import main
from snugfit.system.limits import resident_bytes
from snugfit.units import MIB
from support.budgets import kernel_peak_bytes, warm_up
from support.processes import in_lean_child


def write_script(folder, *sources):
    (path := folder / "script.py").write_text("\n".join(map(textwrap.dedent, sources)))
    return path


def plain_output(script, *arguments):
    def run():
        sys.argv = [str(script), *map(str, arguments)]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
        return output.getvalue()

    return in_lean_child(run)


def under_budget(*arguments, room_mib=160, write_limit="unlimited"):
    """`.stdout` is the script's, and `.fields` the summary. The kernel's peak is checked."""

    def run():
        atexit._clear()  # pytest's
        warnings.resetwarnings()
        warnings.showwarning = lambda message, *_: print("warning:", message, file=sys.stderr)
        warm_up()
        budget_bytes = resident_bytes() + room_mib * MIB
        options = ("--json", "--memory", budget_bytes, "--write-limit", write_limit)
        sys.argv = ["snugfit", "run", *map(str, (*options, *arguments))]
        sys.stdout, sys.stderr = io.StringIO(), io.StringIO()
        with tempfile.TemporaryFile() as summary:
            os.dup2(summary.fileno(), 1)
            with pytest.raises(SystemExit) as ended:
                main()
            summary.seek(0)
            fields = json.load(summary)
        output = sys.stdout.getvalue(), sys.stderr.getvalue()
        assert room_mib < 0 or kernel_peak_bytes() <= budget_bytes, output
        result = subprocess.CompletedProcess(arguments, ended.value.code or 0, *output)
        result.fields = fields
        return result

    return in_lean_child(run)
