"""Finding the images that a table names."""

import contextlib
import functools
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from snugfit.data import files
from snugfit.data.folders import Split, split_of


class Locator:
    def __init__(self, table: Path) -> None:
        self._table = table
        self._searches = False

    def knows(self, names: Sequence[str]) -> bool:
        """Whether most of a column's first values are images."""
        names = names[:20]
        for is_found in (self._beside, self._anywhere):
            if 2 * sum(bool(is_found(name)) for name in set(names)) > len(names):
                return True
        return False

    def follow(self, names: Sequence[str]) -> None:
        """Only a table whose images are not beside it has them searched for."""
        self._searches = not any(map(self._beside, names[:20]))

    def locate(self, name: str) -> Path:
        found = self._beside(name) or (self._anywhere(name) if self._searches else None)
        return found or self._table.parent / name.replace("\\", "/")

    def _beside(self, name: str) -> Path | None:
        """Or in the folders where data sets usually keep their images."""
        # Windows writes backslashes, and macOS stores an accent apart from its letter.
        slashed = name.replace("\\", "/")
        composed, decomposed = (unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))
        spellings = list(dict.fromkeys((name, slashed, composed, decomposed)))
        if not files.is_image(name):
            spellings = [slashed + suffix for suffix in ("", ".jpg", ".png", ".jpeg", ".tif")]
        stem = Path(self._table.name.removesuffix(".gz")).stem
        for folder in ("", stem, "images", f"{stem}_images"):
            for spelling in spellings:
                with contextlib.suppress(OSError, ValueError):
                    if (path := self._table.parent / folder / spelling).is_file():
                        return path
        return None

    def _anywhere(self, name: str) -> Path | None:
        found = self._by_stem.get(os.path.splitext(name)[0] if files.is_image(name) else name)
        return Path(found) if found else None

    @functools.cached_property
    def _by_stem(self) -> dict[str, str | None]:
        """Under the table's folder, and not in another split's. None where two have one name."""
        own, found = split_of(self._table) or Split.TRAIN, dict[str, str | None]()
        for folder in files.subfolders(self._table.parent):
            for path in files.walk(folder) if split_of(folder) in (None, own) else ():
                if files.is_image(path):
                    found[path.stem] = None if path.stem in found else str(path)
        return found
