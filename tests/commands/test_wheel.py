import shutil
import subprocess
import sys

from support.processes import ROOT


def test_a_wheel_builds_without_torch_and_trains_without_a_compiler(
    snugfit, tiny_model, colours, tmp_path
):
    source, site = tmp_path / "source", tmp_path / "site"
    clutter = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "runs")
    shutil.copytree(ROOT, source, ignore=clutter)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("snugfit-*-abi3-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "PYTHONPATH": str(site), "PATH": "/nonexistent"}
    locate = "from importlib.util import find_spec; print(find_spec('snugfit.memory._core').origin)"
    assert snugfit(program=(sys.executable, "-c", locate), **elsewhere).stdout.startswith(str(site))
    options = ("--model", tiny_model, "--data", colours, "--out", "run", "--max-steps", 2, "--json")
    result = snugfit("train", *options, program=(site / "bin/snugfit",), **elsewhere)
    assert result.fields["steps"] == 2
    assert list(tmp_path.glob("run/snapshots/*.snapshot"))
    assert "warning" not in result.stderr
    assert (site / "snugfit/py.typed").exists()
    assert (site / "snugfit/weights/_kernels.abi3.so").exists()
    assert (site / "snugfit/compute/opencl/gpu.cl").exists()
