"""Builds the native parts. They need a C++17 compiler, and neither torch nor Python's headers."""

import sys
from glob import glob

from setuptools import Extension, setup


def library(name: str, folder: str, compile_flags: list[str], link_flags: list[str]) -> Extension:
    return Extension(
        name,
        sources=sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob(f"{folder}/*.h")),
        language="c++",
        extra_compile_args=["-std=c++17", "-g0", "-fvisibility=hidden", *compile_flags],
        extra_link_args=link_flags,
        py_limited_api=True,  # it is loaded with ctypes, so one wheel serves every Python
    )


core = library("snugfit.memory._core", "native/core", ["-O2", "-pthread"], ["-pthread", "-ldl"])
codec = library("snugfit.snapshots._codec", "native/codec", ["-O3"], [])

setup(
    ext_modules=[core, codec] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
