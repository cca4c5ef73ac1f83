"""Tables and a plot, from the records of the races."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median

from snugfit.units import MIB

Results = dict[tuple[str, str], list[dict]]  # by suite and case

_MARKERS = {"plain": "s", "tuned": "D", "checkpoint": "^", "offload": "v"}


def tables(results: Results) -> str:
    sections = {
        "Peers": _races(results, "peers", "plain"),
        "Against offloading": _races(results, "offloading", "offload"),
        "Against offloading, at 250 MB/s": _races(results, "slow-drive", "offload"),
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
        ours = []
        for suite in ("peers", "offloading"):
            records = results.get((suite, case), [])
            for record in records:
                point = record["peak_bytes"] / MIB, median(_ratios(record, _find(records, "plain")))
                if record["label"] in ("snugfit", "snugfit, ample"):
                    ours.append(point)
                elif record["method"] in _MARKERS and (suite, record["method"]) != (
                    "offloading",
                    "plain",
                ):
                    color = f"C{list(_MARKERS).index(record['method']) + 1}"
                    [legend[record["label"]]] = panel.plot(
                        *point, _MARKERS[record["method"]], color=color
                    )
        if ours:
            [legend["snugfit"]] = panel.plot(*zip(*sorted(ours), strict=True), "o-", color="C0")
        panel.axhline(1, color="0.8", zorder=0)
        panel.set(title=title, xlabel="peak memory (MiB)", xlim=(0, None))
    panels[0].set(ylabel="step time against plain PyTorch", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)


def _races(results: Results, suite: str, reference_method: str) -> Iterator[str]:
    yield from header(
        "Workload", "Contender", "Budget (MiB)", "Peak (MiB)", "Step (s)",
        f"Against {reference_method}", "Written (MiB)", "Same bits",
    )  # fmt: skip
    speedups = []
    for case, records in _cases(results, suite):
        reference = _find(records, reference_method)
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
    if speedups and reference_method == "offload":
        yield f"\nGeometric mean of the throughput ratios: {geometric_mean(speedups):.2f}x."


def _ample(results: Results) -> Iterator[str]:
    yield from header("Workload", "Against tuned plain")
    for case, records in (*_cases(results, "peers"), *_cases(results, "short-steps")):
        for record in records:
            if record["label"] == "snugfit, ample":
                yield row(case, _spread(_ratios(record, _find(records, "tuned"))))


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


def _find(records: list[dict], method: str) -> dict:
    return next(record for record in records if record["method"] == method)


def _ratios(record: dict, reference: dict) -> list[float]:
    return [a / b for a, b in zip(record["seconds"], reference["seconds"], strict=True)]


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} ({min(values):.2f}-{max(values):.2f})"


def header(*names: str) -> list[str]:
    return [row(*names), row(*["---"] * len(names))]


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"
