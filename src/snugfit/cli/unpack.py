"""`snugfit unpack`."""

import pickle
from pathlib import Path
from typing import Annotated

import typer

from snugfit.cli.output import JsonFlag, reporting_problems, show
from snugfit.errors import SnapshotError
from snugfit.units import format_size


def unpack(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="CHECKPOINT...",
            help="A Trainer's checkpoint-N, a Lightning .ckpt file, or a folder that holds them.",
        ),
    ],
    allow_pickle: Annotated[
        bool,
        typer.Option(
            "--allow-pickle", help="Trust a Lightning checkpoint to run code as it loads."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make an attached trainer's checkpoints plain files, in place.

    \b
    Example:
      snugfit unpack run/checkpoint-500
    """
    from snugfit.integrations.frameworks.unpacking import checkpoints_at, unpack_files

    with reporting_problems(as_json):
        unpacked: list[Path] = []
        for checkpoint in [found for path in paths for found in checkpoints_at(path)]:
            try:
                unpacked += unpack_files(checkpoint, weights_only=not allow_pickle)
            except pickle.UnpicklingError:
                raise SnapshotError(
                    f"{checkpoint} holds objects that only pickle can load, which can run any "
                    "code. If you trust it, pass --allow-pickle."
                ) from None
        sizes = {str(path): path.stat().st_size for path in unpacked}
        fields = {"unpacked": [{"file": path, "file_bytes": size} for path, size in sizes.items()]}
        rows = {
            f"file {number}": f"{path}, {format_size(size)}"
            for number, (path, size) in enumerate(sizes.items(), start=1)
        }
        show(as_json, fields, rows or {"unpacked": "nothing, since no file is a pointer"})
