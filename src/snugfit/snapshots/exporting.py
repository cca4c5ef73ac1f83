"""Writes a snapshot, or a part of it, as a file that needs no snugfit."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.errors import SnapshotError, SnapshotStorageError, storage_errors
from snugfit.snapshots import files, tree
from snugfit.snapshots.bases import SAFETENSORS_TYPES, Bases
from snugfit.snapshots.codec import Buffer
from snugfit.snapshots.reader import Sink, Snapshot, use_snapshot
from snugfit.snapshots.records import Array
from snugfit.snapshots.survey import require_snapshots
from snugfit.snapshots.tree import Special
from snugfit.system.durable import NewFile
from snugfit.units import round_up


def export(directory: Path, bases: Bases, step: int | None, key: str, path: Path) -> int | None:
    """As safetensors if the path's suffix says so, or as `torch.save` does. Returns the step."""

    def write(snapshot: Snapshot) -> int:
        part, is_safetensors = _select(snapshot.state, key), path.suffix.lower() == ".safetensors"
        if is_safetensors and all(special.tag != "array" for _, special in tree.specials(part)):
            raise _cannot_hold(key or "The snapshot", "has only plain values")
        problem = f"{path} cannot be written"
        with storage_errors(problem, kind=SnapshotStorageError), NewFile(path) as file:
            (write_safetensors if is_safetensors else _write_torch)(snapshot, part, file)
            file.commit()
        return snapshot.manifest.step

    require_snapshots(directory, files.list_entries(directory))
    return use_snapshot(directory, step, bases, write)


def _select(data: Any, key: str) -> Any:
    """Keys are joined by dots, and may hold dots themselves."""
    if not key:
        return data
    if isinstance(data, Special) and data.tag == "object":
        data = data.value
    named = {str(name): item for name, item in tree.children(data)}
    for name in sorted(named, key=len, reverse=True):
        if key == name or key.startswith(f"{name}."):
            return _select(named[name], key[len(name) + 1 :])
    choices = ", ".join(list(named)[:12]) + (", ..." if len(named) > 12 else "")
    raise SnapshotError(f"The snapshot has no {key!r}. At that level it has: {choices}.")


def _write_torch(snapshot: Snapshot, part: Any, file: NewFile) -> None:
    from snugfit.snapshots.loading import load

    save_with_torch(load(snapshot, part), file)


def save_with_torch(data: Any, file: Any) -> None:
    import torch

    try:
        torch.save(data, file)
    except RuntimeError as error:  # torch wraps the drive's error in one of its own
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def write_safetensors(
    snapshot: Snapshot, part: Any, file: NewFile, *, with_step: bool = True
) -> None:
    """Arrays alone, under their dotted keys. Each key of tied weights gets its own copy."""
    for keys, special in tree.specials(part):
        if special.tag == "sparse":
            raise _cannot_hold(tree.dotted(keys) or "The tensor", "is sparse")
    named = [
        (tree.dotted(keys) or "tensor", snapshot.manifest.arrays[special.value])
        for keys, special in tree.specials(part)
        if special.tag == "array"
    ]
    named.sort(key=lambda pair: -pair[1].item_bytes)  # so that every one is aligned
    step = {"step": str(snapshot.manifest.step)} if with_step else {}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **step}}
    end = 0
    for name, array in named:
        if array.dtype not in SAFETENSORS_TYPES or name in header:
            raise _cannot_hold(name, "has two values" if name in header else f"is {array.dtype}")
        start, end = end, end + array.size_bytes
        dtype, _ = SAFETENSORS_TYPES[array.dtype]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), 8))
    file.write(len(text).to_bytes(8, "little") + text)
    snapshot.read((array, _row_by_row(array, file)) for _, array in named)


def _cannot_hold(name: str, problem: str) -> SnapshotError:
    return SnapshotError(f"{name} {problem}, which safetensors cannot hold. Export to .pt.")


def _row_by_row(array: Array, file: NewFile) -> Sink:
    """An array that was stored in another order is gathered whole, and turned."""
    turned = list(array.order) != sorted(array.order)
    whole = np.empty(array.size_bytes if turned else 0, np.uint8)

    def write(start: int, data: Buffer) -> None:
        if turned:
            whole[start : start + len(data)] = data
            if start + len(data) < len(whole):
                return
            items = whole.view(f"V{array.item_bytes}").reshape(
                [array.shape[a] for a in array.order]
            )
            data = items.transpose(np.argsort(array.order)).ravel().view(np.uint8)
        file.write(data)

    return write
