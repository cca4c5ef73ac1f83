"""The native core, the codec and the products under the address and thread sanitizers."""

import mmap
import os
import platform
import subprocess

import pytest

from snugfit.system.drive import choose_swap_directory
from support.processes import ROOT

# Both would otherwise handle the faults that the core expects. Its handler may allocate, since it
# runs only for an access to a tensor, and so never interrupts the allocator.
OPTIONS = {
    "ASAN_OPTIONS": "handle_segv=0",
    "UBSAN_OPTIONS": "halt_on_error=1",
    "TSAN_OPTIONS": "handle_segv=0 halt_on_error=1 report_signal_unsafe=0",
}


def build_and_run(sanitizer, sources, program, *runs):
    flags = ["-std=c++17", "-O1", "-g1", "-pthread", "-Wall", "-Wextra", "-Werror"]
    flags.append("-DSNUGFIT_BASELINE_CPU")  # the other tests run the codec's AVX2 build
    unit = "".join(f'#include "{source}"\n' for source in sources)  # one unit compiles faster
    command = [
        "c++",
        *flags,
        f"-fsanitize={sanitizer}",
        "-I",
        ROOT / "native",
        "-xc++",
        "-",
        "-o",
        program,
    ]
    results = [subprocess.run(command, input=unit, capture_output=True, text=True)]
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    launch = ["setarch", platform.machine(), "-R", program]
    for arguments in runs if program.exists() else ():
        results.append(
            subprocess.run(
                [*launch, *arguments], env=os.environ | OPTIONS, capture_output=True, text=True
            )
        )
    return results


def assert_passes(sanitizer, folder, driver, tmp_path, *runs):
    (tmp_path / "empty.cpp").write_text("int main() {}")
    trial = build_and_run(sanitizer, [tmp_path / "empty.cpp"], tmp_path / "empty", [])[-1]
    if trial.returncode and not os.environ.get("CI"):
        pytest.skip(f"the {sanitizer} sanitizer does not work here: {trial.stderr}")

    sources = [*sorted((ROOT / "native" / folder).glob("*.cpp")), ROOT / "tests/native" / driver]
    sources = [source for source in sources if source.stem not in ("api", "torch_allocator")]
    built, *results = build_and_run(sanitizer, sources, tmp_path / "driver", *runs)
    assert built.returncode == 0, built.stderr
    for result in results:
        assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_stress(sanitizer, tmp_path):
    runs = [[choose_swap_directory(None), str(page)] for page in (mmap.PAGESIZE, 65536)]
    assert_passes(sanitizer, "core", "stress.cpp", tmp_path, *runs)


def test_fuzzing_the_codec(tmp_path):
    assert_passes("address,undefined", "codec", "fuzz_codec.cpp", tmp_path, ["1500"])


def test_products_stay_inside_their_memory(tmp_path):
    assert_passes("address", "kernels", "sweep_kernels.cpp", tmp_path, [])
