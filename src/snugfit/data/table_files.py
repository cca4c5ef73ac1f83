"""Which of a folder's tables are read, and for which split."""

import os
import re
from pathlib import Path

from snugfit.data import files
from snugfit.data.files import shown
from snugfit.data.findings import Findings, listing
from snugfit.data.folders import Parts, Split, by_split, note_unused, split_named, split_of
from snugfit.data.tasks import Hints
from snugfit.errors import DataError


def find_tables(root: Path, folders: Parts, hints: Hints, findings: Findings) -> list[Path]:
    """Those in the root, or else those in the splits' folders."""
    for places in ([root], [folder for part in folders.values() for folder in part]):
        found = [e for at in places for e in files.entries(at) if files.is_table(e)]
        found = [entry for entry in found if not os.path.isdir(entry)]
        # People keep the workbook from which they saved a table.
        plain = {(t.parent, split_of(t)) for t in found if not files.is_packed(t)}
        copies = [t for t in found if files.is_packed(t) and (t.parent, split_of(t)) in plain]
        for copy in copies:
            findings.count("Ignored, beside a plain table", f"{shown(copy)}.")
        copies += filter(files.is_packed, found if hints.is_format_1 else ())
        if found := [table for table in found if table not in copies]:
            return found
    return []


def table_parts(root: Path, tables: list[Path], hints: Hints, findings: Findings) -> Parts:
    parts: Parts = {}
    if tables[0].parent != root:
        for split, folders in by_split(dict.fromkeys(t.parent for t in tables)).items():
            parts[split] = [table for table in tables if table.parent in folders]
    else:
        parts = by_split(tables)
        rest = [table for table in tables if not split_of(table)]
        rest = [table for table in rest if files.stem_of(table) == "metadata"] or rest
        if Split.TRAIN not in parts and (len(rest) == 1 or _are_numbered_shards(rest)):
            parts[Split.TRAIN] = rest
        for folder in () if hints.is_format_1 else files.subfolders(root):
            inside = [entry for entry in files.entries(folder) if files.is_table(entry)]
            if inside and (held_out := split_named(folder.name)):
                parts.setdefault(held_out, inside)
    # The files of a split must be shards: train.csv and train_small.csv may hold the same rows.
    unclear = [part for part in parts.values() if not _are_shards(part, hints)]
    if unclear or not parts:
        names = listing((shown(table.name) for table in (unclear or [tables])[0]), most=6)
        raise DataError(
            f"{shown(root)} holds several tables: {names}. Name the one to use, or keep one "
            "called train, and at most one each called val and test."
        )
    for part in parts.values():
        if len(part) > 1 and not _are_numbered_shards(part):
            names = listing(shown(table.name) for table in part)
            findings.note(f"These are read together, as parts of one table: {names}.")
    used = {table for part in parts.values() for table in part}
    note_unused((table for table in tables if table not in used), findings)
    return parts


def _are_shards(tables: list[Path], hints: Hints) -> bool:
    number = r"\d+" if hints.is_format_1 else r"\b[0-9a-f]{16,}\b|(?<![v\d])\d+"  # not a version
    return len({re.sub(number, "0", table.name.lower()) for table in tables}) == 1


def _are_numbered_shards(tables: list[Path]) -> bool:
    """As programs number them."""
    return all(re.search(r"(?<!\d)00\d\d", table.name) for table in tables)
