"""Runs `torch.compile`d code eagerly.

Generated kernels are not intercepted, so nothing brings in their operands, and nothing that they
save for backward can be recomputed.
"""

import contextlib
from collections.abc import Iterator

from snugfit.errors import warn
from snugfit.system.imports import after_import
from snugfit.torch_internals import COMPILER_MODULE, problem_with_compiler, skipping_compiled_code


class Uncompiled:
    def __init__(self) -> None:
        self.exact = True  # compiled code rounds in its own way, and draws its own random numbers

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The compiler is large, so it is left to the program to import."""
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                if problem := problem_with_compiler():
                    warn(f"Do not use torch.compile here. snugfit cannot turn it off: {problem}.")
                else:
                    stack.enter_context(skipping_compiled_code(self._note))

            with after_import(COMPILER_MODULE, begin):
                yield

    def _note(self) -> None:
        if self.exact:
            self.exact = False
            warn(
                "torch.compile is off under a memory budget, since snugfit cannot plan for "
                "compiled kernels. The code runs eagerly, with the bits that it has in plain "
                "PyTorch without torch.compile."
            )
