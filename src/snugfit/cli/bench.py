"""`snugfit bench`."""

import contextlib
import dataclasses
import mmap
import platform
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli.output import JsonFlag, reporting_problems, say, show
from snugfit.errors import warn
from snugfit.system import limits
from snugfit.system.energy import Meter, open_meter
from snugfit.system.machine import describe_machine
from snugfit.system.terminal import printable_line
from snugfit.units import format_size

if TYPE_CHECKING:
    from snugfit.compute.opencl.device import Device
    from snugfit.compute.trials import Work

_WAYS = {"cpu": "CPU alone", "device": "device alone", "together": "together"}
_MARKUP = re.compile(r"[\\|`*<\[]")
_Q4_0 = 2  # as in a GGUF file


def bench(
    device: Annotated[
        str, typer.Option(metavar="NAME", help="A part of its name. [default: the best]")
    ] = "",
    seconds: Annotated[float, typer.Option(min=0.01, max=3600, help="For each row.")] = 9,
    as_json: JsonFlag = False,
) -> None:
    """Check each OpenCL device, and measure speed and energy on the CPU, on the best, and on both.

    It takes a few minutes, and prints one table in Markdown, to paste into a report.
    """
    with reporting_problems(as_json), open_meter() or contextlib.nullcontext() as meter:
        import torch

        from snugfit.compute.survey import survey

        say("Checking the devices.")
        findings, problem = survey(races=False)
        opened, described = _open(device)
        rows, failures = _measure(opened, meter, seconds)
    memory = format_size(limits.read_limits().machine_bytes)
    fields = {
        "machine": f"{describe_machine()}, {memory}",
        "system": f"Linux {platform.release()}, pages of {format_size(mmap.PAGESIZE)}",
        "cpu": f"{platform.machine()}, torch {torch.__version__} on "
        f"{torch.get_num_threads()} thread(s)",
        "sensor": meter and f"{meter.sensor.name}, for {meter.sensor.covers}",
        "devices": [dataclasses.asdict(finding) for finding in findings],
        "opencl_problem": problem,
        "device": described,
        "longest_launch_seconds": opened and opened.longest_seconds,
        "rows": rows,
        "failures": failures,
    }
    if as_json:
        show(as_json, fields, {})
    else:
        print("| snugfit bench | |\n| --- | --- |")
        for cells in _table(fields):
            texts = (_MARKUP.sub(r"\\\g<0>", printable_line(cell)) for cell in cells)
            print("| {} | {} |".format(*texts))
    raise typer.Exit(1 if failures else 0)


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
    described += f", kernel {profile.kernels.wide.variant}"
    if identity.kind == "cpu":
        described += ". It runs on the CPU's own cores, so it shows the mechanism and no gain"
    return device, described


def _measure(
    device: "Device | None", meter: Meter | None, seconds: float
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Returns the rows, and why the device failed, by work. The CPU has its row all the same."""
    from snugfit.compute.opencl.driver import DeviceError
    from snugfit.compute.trials import WORKLOADS, race

    rows, failures = [], {}
    for name, make in (WORKLOADS | {"4-bit product": _quantized_product}).items():
        say(f"Measuring the {name}.")
        work, samples = make()
        try:
            trials = race(work, device, meter, seconds, list(_WAYS) if device else ["cpu"])
        except DeviceError as error:
            failures[name] = str(error)
            trials = race(work, None, meter, seconds, ["cpu"])
        rows += [
            {
                "work": name,
                **dataclasses.asdict(trial),
                "speedup": trials[0].seconds / trial.seconds,
                "joules_per_sample": trial.joules and trial.joules / samples,
            }
            for trial in trials
        ]
    return rows, failures


def _quantized_product() -> "tuple[Work, int]":
    """In the arithmetic that LoRA gets on this processor."""
    import torch

    from snugfit.weights import kernels
    from snugfit.weights.operators import product
    from snugfit.weights.precision import Precision

    inputs, layout = torch.randn(512, 1024), kernels.Layout(_Q4_0, 3072, 1024)
    size_bytes = kernels.available()[0].encodings[_Q4_0].size_bytes(layout.rows * layout.columns)
    stored = torch.randint(32, 64, [size_bytes], dtype=torch.uint8)  # so no scale is extreme
    precision = kernels.PRECISIONS.index(kernels.choose(Precision.AUTO))
    arguments = inputs, [stored], layout, precision, False, None, None, None, 1.0
    return lambda: product(*arguments), len(inputs)


def _table(fields: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield from (
        ("Machine", fields["machine"]),
        ("System", fields["system"]),
        ("CPU", fields["cpu"]),
    )
    yield "Energy", fields["sensor"] or "unavailable"
    if problem := fields["opencl_problem"]:
        yield "OpenCL", f"unavailable: {problem}"
    for number, found in enumerate(fields["devices"], 1):
        name, problem = f"Device {number}", found["problem"]
        yield name, "{name} ({kind}), driver {driver}".format_map(found)
        verdict = f"failed: {problem}" if problem else "right"
        yield f"{name}: products, convolutions, decoding and softmax", verdict
        yield from [] if problem else [(f"{name}: memory", found["sharing"])]
    yield "Measured device", fields["device"] or "none"
    if seconds := fields["longest_launch_seconds"]:
        yield "Longest launch", f"{1000 * seconds:.0f} ms"
    for row in fields["rows"]:
        figures = [f"{row['seconds'] * 1000:.1f} ms", f"{row['speedup']:.2f}x"]
        if row["way"] != "cpu":
            copied = format_size(row["copied_bytes"])
            figures += f"{row['device_share']:.0%} on the device", f"{copied} copied"
        if row["joules"]:
            figures.append(f"{row['joules']:.3g} J, or {row['joules_per_sample']:.3g} J a sample")
        yield f"{row['work'].capitalize()}, {_WAYS[row['way']]}", ", ".join(figures)
    for work, problem in fields["failures"].items():
        yield work.capitalize(), f"the device failed: {problem}"
