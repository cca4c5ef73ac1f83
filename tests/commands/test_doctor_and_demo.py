import mmap
import sys

from support.processes import run_script


def test_doctor(snugfit):
    fields = snugfit("doctor", "--json").fields
    assert fields["fast_path"] is True
    assert fields["page_bytes"] == mmap.PAGESIZE
    assert 0 < fields["available_bytes"] <= fields["machine_bytes"]
    assert min(fields["write_bytes_per_second"], fields["read_bytes_per_second"]) > 1e6


def test_doctor_names_an_unusable_swap_folder_and_the_untried_cuda_path(snugfit):
    output = snugfit("doctor", "--swap-dir", "/proc/swap").stdout
    assert "unusable. The swap folder /proc/swap" in output
    assert "CUDA path has not been run on hardware" in output


def test_help_does_not_import_torch():
    script = "import sys, snugfit.cli; print(sorted({'torch', 'numpy', 'rich'} & set(sys.modules)))"
    assert run_script(script).stdout == "[]\n"


def test_the_demo_with_no_hub_in_reach(snugfit, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    hurry = "from snugfit.recipes import demo; demo._PLANNED_SECONDS = 0"
    program = sys.executable, "-c", f"{hurry}; from snugfit.cli import main; main()"
    result = snugfit("demo", "--out", tmp_path, "--json", program=program, **offline)
    assert result.returncode == 0, result.stderr
    assert "offline mode forbids fetching it. So this trains a small built-in" in result.stderr
    assert result.fields["steps"] == 3
    assert (tmp_path / "model/model.safetensors").exists()
    assert result.fields["peak_bytes"] <= result.fields["plain_peak_bytes"] / 2
