"""Builds the native parts. They need a C++17 compiler, and neither torch nor Python's headers."""

import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildAsOneUnit(build_ext):
    """Parsing the standard library's headers once, not for each file, saves most of the time."""

    def build_extension(self, extension: Extension) -> None:
        sources = extension.sources
        unit = Path(self.build_temp, f"{extension.name}.cpp")
        unit.parent.mkdir(parents=True, exist_ok=True)
        unit.write_text("".join(f'#include "{Path(source).resolve()}"\n' for source in sources))
        extension.sources = [str(unit)]
        try:
            super().build_extension(extension)
        finally:
            extension.sources = sources


def library(name: str, folder: str, compile_flags: list[str], link_flags: list[str]) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob(f"{folder}/*.h") + glob(f"{folder}/*.inc")),
        language="c++",
        extra_compile_args=["-std=c++17", "-g0", "-fvisibility=hidden", *compile_flags],
        extra_link_args=link_flags,
        py_limited_api=True,  # it is loaded with ctypes, so one wheel serves every Python
    )


core = library("snugfit.memory._core", "native/core", ["-O2", "-pthread"], ["-pthread", "-ldl"])
codec = library("snugfit.snapshots._codec", "native/codec", ["-O3"], [])
# A product and a sum are fused only where the source says so, or decoders would lose ggml's bits.
kernels = library("snugfit.weights._kernels", "native/kernels", ["-O2", "-ffp-contract=off"], [])

setup(
    ext_modules=[core, codec, kernels] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildAsOneUnit},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
