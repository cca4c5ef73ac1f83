"""Builds the native core. It needs a C++17 compiler, and neither torch nor Python's headers."""

import sys
from glob import glob

from setuptools import Extension, setup

core = Extension(
    "snugfit.memory._core",
    sources=sorted(glob("native/*.cpp")),
    depends=sorted(glob("native/*.h")),
    language="c++",
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread", "-ldl"],
    py_limited_api=True,  # it is loaded with ctypes, so one wheel serves every Python
)

setup(
    ext_modules=[core] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
