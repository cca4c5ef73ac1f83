"""`snugfit bench`."""

import contextlib
import dataclasses
import platform
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli.output import JsonFlag, reporting_problems, say, show
from snugfit.errors import SnugfitError, warn
from snugfit.system.energy import open_meter
from snugfit.units import format_size

if TYPE_CHECKING:
    from snugfit.compute.opencl.device import Device

_WAYS = {"cpu": "CPU alone", "device": "device alone", "together": "together"}
_HEADINGS = "Work", "Where", "Time (ms)", "Speed", "J a call", "J a sample", "Share", "Copied"


def bench(
    device: Annotated[
        str, typer.Option(metavar="NAME", help="A part of its name. [default: the best]")
    ] = "",
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="For each row.")] = 9,
    as_json: JsonFlag = False,
) -> None:
    """Measure speed and energy on the CPU, on the OpenCL device, and on both.

    It takes a few minutes, and prints a table in Markdown.
    """
    with reporting_problems(as_json), open_meter() or contextlib.nullcontext() as meter:
        import torch

        from snugfit.compute.opencl.driver import DeviceError
        from snugfit.compute.trials import WORKLOADS, race

        opened, described = _open(device)
        rows = []
        for name, make in WORKLOADS.items():
            say(f"Measuring the {name}.")
            work, samples = make()
            try:
                trials = race(work, opened, meter, seconds, list(_WAYS) if opened else ["cpu"])
            except DeviceError as error:
                raise SnugfitError(f"The device cannot be measured: {error}.") from None
            rows += [
                {
                    "work": name,
                    **dataclasses.asdict(trial),
                    "speedup": trials[0].seconds / trial.seconds,
                    "joules_per_sample": trial.joules and trial.joules / samples,
                }
                for trial in trials
            ]
    sensor = meter and f"{meter.sensor.name}, for {meter.sensor.covers}"
    cpu = f"{platform.machine()}, torch {torch.__version__} on {torch.get_num_threads()} thread(s)"
    summary = {"cpu": cpu, "device": described or "none", "energy": sensor or "unavailable"}
    show(as_json, {"cpu": cpu, "device": described, "sensor": sensor, "rows": rows}, summary)
    if not as_json:
        print()
        for cells in (_HEADINGS, ["---"] * len(_HEADINGS), *map(_cells, rows)):
            print("| " + " | ".join(cells) + " |")


def _open(name: str) -> "tuple[Device | None, str | None]":
    from snugfit.compute.choosing import Request, choose
    from snugfit.compute.opencl.driver import DeviceError

    try:
        profile = choose(Request("opencl", name))
        device, identity = profile.open(), profile.identity
    except DeviceError as error:
        warn(f"Measuring the CPU alone, since OpenCL cannot be used: {error}.")
        return None, None
    described = f"{identity.name} ({identity.driver}), {profile.sharing} memory"
    if identity.kind == "cpu":
        described += ". It runs on the CPU's own cores, so it shows the mechanism and no gain"
    return device, described


def _cells(row: dict[str, Any]) -> list[str]:
    energy = [row["joules"], row["joules_per_sample"]]
    return [
        row["work"],
        _WAYS[row["way"]],
        f"{row['seconds'] * 1000:.1f}",
        f"{row['speedup']:.2f}x",
        *(f"{joules:.3g}" if joules else "unavailable" for joules in energy),
        f"{row['device_share']:.0%}",
        format_size(row["copied_bytes"]),
    ]
