"""A copy of the examples that cannot be read again where they lie, as in a packed file."""

import contextlib
import functools
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO

from snugfit.errors import storage_errors
from snugfit.system.drive import choose_swap_directory
from snugfit.system.wear import ledger
from snugfit.units import MIB

_HELD_BYTES = 4 * MIB  # of the latest, so that small data is never written


class Spill:
    """Its file has no name, and goes with the process."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._held, self._written_bytes = bytearray(), 0

    def append(self, data: bytes) -> int:
        """Returns its offset."""
        if len(self._held) > _HELD_BYTES:
            self._write()
        self._held += data
        return self._written_bytes + len(self._held) - len(data)

    def read(self, offset_bytes: int, size_bytes: int) -> bytes:
        if (at := offset_bytes - self._written_bytes) >= 0:
            return bytes(self._held[at : at + size_bytes])
        with self._explaining():
            return os.pread(self._file.fileno(), size_bytes, offset_bytes)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        self._directory = choose_swap_directory(self._directory)
        with self._explaining():
            file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _write(self) -> None:
        file = self._file
        assert self._directory
        with self._explaining():
            ledger.charge(self._directory, len(self._held))
            while self._held:
                self._written_bytes += (count := file.write(self._held))
                del self._held[:count]

    def _explaining(self) -> contextlib.AbstractContextManager[None]:
        problem = f"The unpacked examples cannot be kept in {self._directory}"
        return storage_errors(problem, "Free some space, or set --swap-dir.")
