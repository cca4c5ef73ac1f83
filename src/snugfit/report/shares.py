"""The section on how the CPU and an OpenCL device shared the work."""

from snugfit.report.markup import Html, facts, join, legend, percent, remark, section, tag
from snugfit.report.run import Run
from snugfit.units import format_size


def shares_section(run: Run) -> Html:
    stats = run.stats
    if not stats.device:
        picture = tag("p", "No OpenCL device was in use, so no operator was shared.")
    elif not run.shareable_flops:
        picture = tag("p", "No operator was heavy enough to share with the OpenCL device.")
    else:
        picture = _bar(run.device_flops / run.shareable_flops, run.shareable_flops)
    energy = "not measured"
    if stats.joules and stats.joules_per_step:
        energy = f"{stats.joules:,.0f} J, or {stats.joules_per_step:.3g} J a step"
    measured = {
        "OpenCL device": stats.device,
        "Operators shared": stats.device and f"{stats.device_ops:,}",
        "Copied to it and back": stats.device and format_size(stats.device_copied_bytes),
        "Energy": energy,
        "Results": "bit-identical to plain PyTorch"
        if stats.exact
        else f"not bit-identical to plain PyTorch: {stats.inexact_cause}",
    }
    return section("CPU and GPU", picture, facts(measured))


def _bar(device_share: float, flops: int) -> Html:
    parts = ("blue", "CPU", 1 - device_share), ("green", "OpenCL device", device_share)
    entries = [(colour, f"{name}, {percent(share)}") for colour, name, share in parts]
    fills = (tag("i", class_=colour, style=f"width:{share:.1%}") for colour, _, share in parts)
    basis = remark(
        f"Of the {flops / 1e9:,.1f} GFLOP in the products and convolutions that were heavy enough "
        "to share. The device has no part in other operators."
    )
    return join([tag("div", *fills, class_="bar", aria_hidden="true"), legend(entries), basis])
