"""The `--out` folder, before any training."""

import contextlib
import json
import tempfile
from pathlib import Path

from snugfit.data.records import Dataset
from snugfit.errors import OptionError, storage_errors, warn
from snugfit.recipes.job import Job
from snugfit.system.terminal import printable_line


def require_apart_from_inputs(job: Job) -> None:
    """A run must neither replace what it reads, nor find its own files among the data."""
    out = job.out.resolve()
    if job.data.is_dir() and out.is_relative_to(job.data.resolve()):
        raise OptionError(
            f"The output folder {job.out} is inside the data, {job.data}. Choose one outside it."
        )
    for folder in _model_folders(job.model.name):
        if folder.parent == out and folder.stem == job.model_directory.name:
            raise OptionError(
                f"Training would replace {folder}, which it starts from. Choose another --out."
            )


def prepare_out(job: Job, dataset: Dataset | None) -> None:
    """With a data set, it lists what is left out of it."""
    with storage_errors(f"The output folder {job.out} cannot be written"):
        job.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=job.out).close()
        if dataset and dataset.skipped:
            lines = (printable_line(line) + "\n" for line in dataset.skipped)
            (job.out / "skipped.txt").write_text("".join(lines), encoding="utf-8")
            warn(f"What is left out is listed in {job.out / 'skipped.txt'}.")
        elif dataset:
            (job.out / "skipped.txt").unlink(missing_ok=True)


def _model_folders(name: str) -> list[Path]:
    """The model's own, and that of an adapter's base. A name on the hub has none."""
    folders = [Path(name)]
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # loading names these
        config = json.loads(Path(name, "adapter_config.json").read_bytes())
        folders.append(Path(config["base_model_name_or_path"]))
    return [folder.resolve() for folder in folders if folder.is_dir()]
