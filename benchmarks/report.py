"""Tables and a plot, from the records of the races."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.cards import OFFLOADER
from snugfit.units import MIB

Results = dict[tuple[str, str], list[dict]]  # by suite and case

# By method and write limit.
_STYLES = {
    ("snugfit", "0"): ("snugfit, no writes", "C0o"),
    ("snugfit", "unlimited"): ("snugfit, unlimited writes", "C9v"),
    ("checkpoint", "unlimited"): ("checkpointing", "C3^"),
    ("plain", "unlimited"): ("plain", "C1s"),
}


def tables(results: Results) -> str:
    sections = {
        "Budgets": _races(results, "budgets", "plain"),
        "Against checkpointing": _speedups(
            results, "budgets", "snugfit at that peak", "checkpointing"
        ),
        "Other architectures": _breadth(results),
        "At 250 MB/s": _races(results, "throttled", "whole-tensor swapping"),
        "torch.compile": _compiled(results),
        "Forecasts": _forecasts(results),
        "OpenCL kernels": _kernels(results),
        "With a device, one thread each": _shared(results, "together"),
        "With a device that does not help": _shared(results, "no-help"),
        "A GPU, simulated": _cards(results),
        "CUDA": _cuda(results),
        "Swapping alone": _races(results, "peers", "plain"),
        "Against offloading": _races(results, "offloading", "whole-tensor offload"),
        "Against offloading, at 250 MB/s": _races(results, "slow-drive", "whole-tensor offload"),
        "Short steps": _races(results, "short-steps", "plain"),
        "Ample memory": _ample(results),
        "Writes": _writes(results),
        "Smallest budget": _smallest(results),
        "Planning time": _planning(results),
    }
    return "\n\n".join(f"## {title}\n\n" + "\n".join(lines) for title, lines in sections.items())


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    titles = {"R": "R: ResNet-50", "D": "D: DistilBERT", "S": "S: SmolLM2 with LoRA"}
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    legend = {}
    for panel, (case, title) in zip(panels, titles.items(), strict=True):
        records = results.get(("budgets", case), [])
        for record in records:
            point = record["peak_bytes"] / MIB, median(_ratios(record, _find(records, "plain")))
            kind = record["method"], record["write_limit"]
            [legend[_STYLES[kind][0]]] = panel.plot(*point, _STYLES[kind][1])
        panel.axhline(1, color="0.8", zorder=0)
        panel.set(title=title, xlabel="peak memory (MiB)", xlim=(0, None))
    panels[0].set(ylabel="step time against plain PyTorch", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _races(results: Results, suite: str, reference_label: str) -> Iterator[str]:
    yield from header(
        "Workload", "Contender", "Budget (MiB)", "Peak (MiB)", "Step (s)",
        f"Against {reference_label}", "Written (MiB)", "Same bits",
    )  # fmt: skip
    speedups = []
    for case, records in _cases(results, suite):
        reference = _find(records, reference_label)
        for record in records:
            if record["label"] == "snugfit":
                speedups.append(1 / median(_ratios(record, reference)))
            yield row(
                case,
                record["label"],
                record["budget_mib"] or "",
                round(record["peak_bytes"] / MIB),
                f"{median(record['seconds']):.3g}",
                "1" if record is reference else _spread(_ratios(record, reference)),
                round(median(record["written_bytes"]) / MIB),
                "yes" if record["digest"] == reference["digest"] else "no",
            )
    if speedups and reference_label != "plain":
        yield f"\nGeometric mean of the throughput ratios: {geometric_mean(speedups):.2f}x."


def _breadth(results: Results) -> Iterator[str]:
    yield from header(
        "Architecture", "Plain's peak (MiB)", "Share", "Budget (MiB)", "Peak (MiB)",
        "Plain's step (s)", "Against plain", "Written (MiB)",
        "Unlimited, against plain", "Unlimited, written (MiB)", "Same bits",
    )  # fmt: skip
    for case, (default, plain, unlimited) in _cases(results, "breadth"):
        both = default, unlimited
        yield row(
            case,
            round(plain["peak_bytes"] / MIB),
            default["label"],
            default["budget_mib"],
            round(max(record["peak_bytes"] for record in both) / MIB),
            f"{median(plain['seconds']):.3g}",
            _spread(_ratios(default, plain)),
            round(median(default["written_bytes"]) / MIB),
            _spread(_ratios(unlimited, plain)),
            round(median(unlimited["written_bytes"]) / MIB),
            "yes" if all(record["digest"] == plain["digest"] for record in both) else "no",
        )


def _speedups(results: Results, suite: str, label: str, reference_label: str) -> Iterator[str]:
    yield from header("Workload", f"Throughput against {reference_label}")
    speedups = []
    for case, records in _cases(results, suite):
        if any(record["label"] == label for record in records):
            ratios = _ratios(_find(records, reference_label), _find(records, label))
            speedups.append(median(ratios))
            yield row(case, _spread(ratios))
    if speedups:
        yield row("Geometric mean", f"{geometric_mean(speedups):.2f}")


def _compiled(results: Results) -> Iterator[str]:
    def error(records: list[dict]) -> str:
        plain, compiled = (record["gradients"] for record in records)
        return f"{math.dist(plain, compiled) / math.hypot(*plain):.0e}"

    yield from header(
        "Workload", "Peak (MiB)", "Step (s)", "Against plain", "Gradient error", "In evaluation"
    )  # fmt: skip
    for case, records in _cases(results, "compiled"):
        (plain, compiled), checked = records, results.get(("compiled-gradients", case))
        peak_mib, seconds = round(compiled["peak_bytes"] / MIB), median(compiled["seconds"])
        errors = error(records), error(checked) if checked else ""
        yield row(case, peak_mib, f"{seconds:.3g}", _spread(_ratios(compiled, plain)), *errors)


def _forecasts(results: Results) -> Iterator[str]:
    yield from header("Budget (MiB)", "Peak (MiB)", "Predicted (s)", "Measured (s)", "Error")
    for _, records in _cases(results, "forecast"):
        for record in records:
            predicted, measured = record["step_seconds"], record["measured_seconds"]
            sizes = (round(record[key] / MIB) for key in ("budget_bytes", "peak_bytes"))
            yield row(
                *sizes, f"{predicted:.3g}", f"{measured:.3g}", f"{predicted / measured - 1:+.0%}"
            )


def _cards(results: Results) -> Iterator[str]:
    names = "plain", OFFLOADER, "no recomputing", "whole tensors", "snugfit"
    titles = (f"Simulated: {name} (ms)" for name in names)
    yield from header("Workload", "Room", "Link", *titles, "Simulated gain")
    gains = {name: [] for name in names[2:]}
    for case, records in _cases(results, "cards"):
        for record in records:
            cells = [round(1000 * record[name]) if record[name] else "no fit" for name in names]
            is_comparable = record[OFFLOADER] and all(record[name] for name in gains)
            for name in gains if is_comparable else ():
                gains[name].append(record[OFFLOADER] / record[name])
            room = f"{record['share']}, {record['room_bytes'] / MIB:.0f} MiB"
            gain = f"{gains['snugfit'][-1]:.2f}" if is_comparable else ""
            yield row(case, room, record["link"], *cells, gain)
    if gains["snugfit"]:
        means = ", ".join(f"{name} {geometric_mean(some):.2f}x" for name, some in gains.items())
        yield f"\nGeometric means of the simulated gains: {means}."


def _cuda(results: Results) -> Iterator[str]:
    sizes = "Budget (MiB)", "Reserved (MiB)"
    yield from header("Workload", "Contender", *sizes, "Step (ms)", "Against plain", "Same bits")
    for case, records in _cases(results, "cuda"):
        for record in records:
            plain = _find(records, "plain")
            yield row(
                case,
                record["label"],
                record["gpu_mib"] or "",
                round(record["gpu_peak_bytes"] / MIB),
                round(1000 * median(record["seconds"])),
                _spread(_ratios(record, plain)),
                "yes" if record["digest"] == plain["digest"] else "no",
            )


def _kernels(results: Results) -> Iterator[str]:
    yield from header("Operator", "torch (GFLOP/s)", "Device alone", "Together", "Copied (bytes)")
    for _, records in _cases(results, "kernels"):
        for record in records:
            speeds = [
                _spread([a / b for a, b in zip(record["torch"], record[way], strict=True)])
                for way in ("device", "together")
            ]
            gigaflops = round(record["flops"] / median(record["torch"]) / 1e9)
            yield row(record["label"], gigaflops, *speeds, record["copied_bytes"])


def _shared(results: Results, suite: str) -> Iterator[str]:
    yield from header(
        "Workload", "Against", "Its step (s)", "With OpenCL", "Device's share", "Copied (bytes)"
    )  # fmt: skip
    for case, (*others, shared) in _cases(results, suite):
        for other in others:
            times = f"{median(other['seconds']):.3g}", _spread(_ratios(other, shared))
            share = f"{shared['device_share']:.0%}"
            yield row(case, other["label"], *times, share, shared["copied_bytes"])


def _ample(results: Results) -> Iterator[str]:
    yield from header("Workload", "Against tuned plain")
    for case, records in (*_cases(results, "peers"), *_cases(results, "short-steps")):
        for record in records:
            if record["label"] == "snugfit, ample":
                yield row(case, _spread(_ratios(record, _find(records, "tuned plain"))))


def _writes(results: Results) -> Iterator[str]:
    yield from header("Workload", "Contender", "Written (MiB)", "Lower bound (MiB)", "Ratio")
    for case, records in _cases(results, "peers"):
        for record in records:
            if record["label"] in ("snugfit", "snugfit, whole tensors"):
                written, least = median(record["written_bytes"]), record["least_written_bytes"]
                sizes = round(written / MIB), round(least / MIB)
                yield row(case, record["label"], *sizes, f"{written / least:.2f}")


def _smallest(results: Results) -> Iterator[str]:
    yield from header("Workload", "Contender", "Simulated (MiB)", "Ran in (MiB)", "Step (s)")
    for case, records in _cases(results, "smallest"):
        for record in records:
            budgets = record["simulated_mib"], record["budget_mib"]
            yield row(case, record["label"], *budgets, f"{median(record['seconds']):.3g}")


def _planning(results: Results) -> Iterator[str]:
    yield from header("Operators", "Seconds")
    for case, [record] in _cases(results, "planning"):
        yield row(f"{int(case):,}", _spread(record["seconds"]))


def _cases(results: Results, suite: str) -> list[tuple[str, list[dict]]]:
    return [(case, records) for (name, case), records in results.items() if name == suite]


def _find(records: list[dict], label: str) -> dict:
    return next(record for record in records if record["label"] == label)


def _ratios(record: dict, reference: dict) -> list[float]:
    return [a / b for a, b in zip(record["seconds"], reference["seconds"], strict=True)]


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def header(*names: str) -> list[str]:
    return [row(*names), row(*["---"] * len(names))]


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
