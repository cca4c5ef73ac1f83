"""`snugfit snapshots`. Only an export to a `torch.save` file imports torch."""

import dataclasses
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from snugfit.cli.output import JsonFlag, reporting_problems, show
from snugfit.errors import OptionError
from snugfit.units import SECONDS_PER_DAY, format_size

if TYPE_CHECKING:
    from snugfit.snapshots.survey import Listed, Survey

app = typer.Typer(
    help="List, verify, export or prune a folder of snapshots.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder of snapshots.")]
BaseOption = Annotated[
    list[Path] | None,
    typer.Option("--base", metavar="PATH", help="Where a base file is now, if it has moved."),
]


@app.command("list")
def list_snapshots(folder: Folder, as_json: JsonFlag = False) -> None:
    """Show the snapshots, the bytes written against raw, and the drive life that this saves."""
    from snugfit.snapshots.survey import survey

    with reporting_problems(as_json):
        found = survey(folder)
        fields = dataclasses.asdict(found) | {"totals": found.totals and found.totals._asdict()}
        rows = {f"step {listed.step}": _describe(listed) for listed in found.snapshots}
        rows |= {f"base {number}": path for number, path in enumerate(found.bases, start=1)}
        rows |= {f"other run {n}": path for n, path in enumerate(found.other_runs, start=1)}
        show(as_json, fields, rows | {"on disk": format_size(found.disk_bytes)} | _wear(found))


@app.command()
def verify(
    folder: Folder,
    mend: Annotated[
        bool, typer.Option("--mend", help="First rewrite the files that parity can repair.")
    ] = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check every byte, and decode every snapshot. The exit status is 1 if any damage is left."""
    from snugfit.snapshots import verifying
    from snugfit.snapshots.bases import Bases

    with reporting_problems(as_json):
        bases = Bases(folder, base)
        mended = verifying.mend(folder) if mend else []
        verdict = verifying.verify(folder, bases)
    problems = verdict.problems.items()
    fields = {
        "whole": verdict.whole,
        "snapshots": [{"step": step, "problem": problem} for step, problem in problems],
        "other_damage": verdict.other_damage,
        "repairable": [{"file": name, "offsets": at} for name, at in verdict.repairable.items()],
        "mended": mended,
    }
    rows = {f"step {step}": f"DAMAGED: {why}" if why else "whole" for step, why in problems}
    rows |= {f"other {n}": f"DAMAGED: {why}" for n, why in enumerate(verdict.other_damage, start=1)}
    for number, (name, offsets) in enumerate(verdict.repairable.items(), start=1):
        rows[f"file {number}"] = (
            f"DAMAGED: {name}, from byte {offsets[0]}. Its parity makes up for that, and --mend "
            "rewrites it"
        )
    rows |= {f"mended {number}": name for number, name in enumerate(mended, start=1)}
    show(as_json, fields, rows)
    raise typer.Exit(0 if verdict.whole else 1)


@app.command()
def export(
    folder: Folder,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="FILE.safetensors, or any other for torch.save's form."
        ),
    ],
    step: Annotated[int | None, typer.Option(min=0, help="[default: the last saved]")] = None,
    key: Annotated[
        str, typer.Option("--key", metavar="KEY", help="Only this part, such as model.")
    ] = "",
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a snapshot as a file that needs no snugfit.

    \b
    Example:
      snugfit snapshots export run/snapshots model.safetensors --key model
    """
    from snugfit.snapshots import exporting
    from snugfit.snapshots.bases import Bases

    with reporting_problems(as_json):
        if file.is_dir():
            raise OptionError(f"{file} is a folder. Name a file, such as model.safetensors.")
        if file.exists() and not force:
            raise OptionError(f"{file} exists. Choose another name, or pass --force.")
        step = exporting.export(folder, Bases(folder, base), step, key, file)
        size_bytes = file.stat().st_size
        fields = {"step": step, "file": str(file), "file_bytes": size_bytes}
        show(as_json, fields, {f"step {step}": f"{file}, {format_size(size_bytes)}"})


@app.command()
def prune(
    folder: Folder,
    keep: Annotated[
        int | None,
        typer.Option(min=1, help="Keep the last so many, and pinned ones. [default: all]"),
    ] = None,
    unpin: Annotated[
        list[int] | None, typer.Option(metavar="STEP", help="Let --keep apply to this one too.")
    ] = None,
    self_contained: Annotated[
        bool, typer.Option("--self-contained", help="Copy in the bases of format 1's snapshots.")
    ] = False,
    base: BaseOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Remove older snapshots, and the files that no snapshot needs."""
    from snugfit.integrations.frameworks.pointers import STORE_NAME
    from snugfit.snapshots import files, pruning
    from snugfit.snapshots.bases import Bases

    with reporting_problems(as_json):
        if keep and folder.resolve().name == STORE_NAME:
            raise OptionError(
                f"Checkpoints point to the snapshots in {folder}. Delete those that you do not "
                "want, and leave --keep out."
            )
        before_bytes = files.disk_bytes(folder)
        removed = pruning.prune(
            folder, Bases(folder, base), keep=keep, unpin=unpin or (), self_contained=self_contained
        )
        after_bytes = files.disk_bytes(folder)
        rows = {
            "removed": f"steps {', '.join(map(str, removed))}" if removed else "no snapshot",
            "on disk": f"{format_size(after_bytes)}, from {format_size(before_bytes)}",
        }
        show(as_json, {"removed_steps": removed, "disk_bytes": after_bytes}, rows)


def _describe(listed: "Listed") -> str:
    if listed.written_bytes is None or listed.raw_bytes is None:
        return f"DAMAGED: {listed.problem}"
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(listed.saved_seconds))
    pinned = "  pinned" if listed.pinned else ""
    return f"{when}  {_against_raw(listed.written_bytes, listed.raw_bytes)}{pinned}"


def _wear(found: "Survey") -> dict[str, str]:
    if not found.totals:
        return {}
    saves, raw_bytes, written_bytes, since_seconds = found.totals
    life = f"{raw_bytes / written_bytes:.1f}x that with full checkpoints"
    seconds = max(listed.saved_seconds or 0 for listed in found.snapshots) - since_seconds
    if seconds > 0:
        pace = (saves - 1) / saves * SECONDS_PER_DAY / seconds
        life += f": {format_size(written_bytes * pace)} a day, not {format_size(raw_bytes * pace)}"
    return {"all saves": f"{saves}, {_against_raw(written_bytes, raw_bytes)}", "drive life": life}


def _against_raw(written_bytes: int, raw_bytes: int) -> str:
    share = f" ({written_bytes / raw_bytes:.1%})" if raw_bytes else ""
    return f"wrote {format_size(written_bytes)} for {format_size(raw_bytes)}{share}"
