"""Tables and a plot, from the records of the races."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, mean, median

from benchmarks.cards import OFFLOADER
from benchmarks.gpu import SWAPPING
from benchmarks.tables import header, row
from snugfit.units import MIB

Results = dict[tuple[str, str], list[dict]]  # by suite and case

_PEERS = "checkpointing", "offloading", "compiled"
_STYLES = {
    "snugfit, no writes": "C0o",
    "snugfit": "C9v",
    "snugfit, ample": "C0*",
    "plain": "C1s",
    "checkpointing": "C3^",
    "whole-tensor offload": "C4D",
    "torch.compile": "C2P",
}


def tables(results: Results) -> str:
    """Those that have a row."""
    sections = {
        "Large models": _large(results),
        "Small operators": _small_operators(results),
        "Other architectures": _breadth(results),
        "Against peers": _duels(results, *_PEERS),
        "At 250 MB/s": _duels(results, "slow-drive"),
        "snugfit's own time": _own_time(results),
        "Forecasts": _forecasts(results),
        "OpenCL kernels": _kernels(results),
        "With a device, one thread each": _shared(results, "together"),
        "With a device that does not help": _shared(results, "no-help"),
        "A GPU, simulated": _cards(results),
        "The host's time, on the mock of CUDA": _host_time(results),
        "CUDA": _cuda(results),
    }
    lines = {title: list(section) for title, section in sections.items()}
    return "\n".join(
        f"\n## {title}\n\n" + "\n".join(some) for title, some in lines.items() if len(some) > 2
    )


def plot(results: Results, path: Path) -> None:
    """Only where there is a headline record for each panel."""
    titles = {"R": "R: ResNet-50", "D": "D: DistilBERT", "S": "S: SmolLM2 with LoRA"}
    if not all(("headline", case) in results for case in titles):
        return
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    legend = {}
    for panel, (case, title) in zip(panels, titles.items(), strict=True):
        for suite in ("headline", "lean", "tight", *_PEERS):
            for record in (records := results.get((suite, case), [])):
                if style := _STYLES.get(record["label"]):
                    ratio = median(_ratios(record, _find(records, "tuned plain")))
                    [legend[record["label"]]] = panel.plot(record["peak_bytes"] / MIB, ratio, style)
        panel.axhline(1, color="0.8", zorder=0)
        panel.set(title=title, xlabel="peak memory (MiB)", xlim=(0, None))
    panels[0].set(ylabel="step time against tuned plain", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=7, frameon=False)
    figure.savefig(path, dpi=110)


def _large(results: Results) -> Iterator[str]:
    yield from header(
        "Workload", "Contender", "Budget (MiB)", "Peak (MiB)", "Step (s)", "Against tuned plain",
        "Against plain", "Written (MiB)", "Same bits",
    )  # fmt: skip
    for suite in ("headline", "lean", "tight"):
        for case, records in _cases(results, suite):
            plain, tuned = _find(records, "plain"), _find(records, "tuned plain")
            is_repeat = suite != "headline" and ("headline", case) in results
            for record in records:
                if record["budget_mib"] or not is_repeat:
                    yield row(
                        case, record["label"], record["budget_mib"] or "", _peak(record),
                        _step(record), _against(record, tuned), _against(record, plain),
                        _written(record), _same(record, tuned),
                    )  # fmt: skip


def _small_operators(results: Results) -> Iterator[str]:
    yield from header(
        "Network", "Operators", "Tensors (MiB)", "Plain's peak (MiB)", "Budget (MiB)", "Peak (MiB)",
        "Tuned plain's step (s)", "Against tuned plain", "Against plain", "Written (MiB)",
        "Same bits",
    )  # fmt: skip
    for case, (plain, ours, tuned) in _cases(results, "small-operators"):
        yield row(
            case, ours["operators"], round(ours["tensor_bytes"] / MIB), _peak(plain),
            ours["budget_mib"], _peak(ours), _step(tuned), _against(ours, tuned),
            _against(ours, plain), _written(ours), _same(ours, tuned),
        )  # fmt: skip


def _breadth(results: Results) -> Iterator[str]:
    """By total time, since a median would hide a step that stops to plan."""
    yield from header(
        "Architecture", "Length", "Plain's peak (MiB)", "Budget (MiB)", "Peak (MiB)",
        "Tuned plain's step (s)", "Against tuned plain", "Written (MiB)", "Plans (while timed)",
        "Same bits",
    )  # fmt: skip
    means = []
    for suite, length in {"breadth": "fixed", "growing": "growing"}.items():
        ratios = []
        for case, (tuned, ours) in _cases(results, suite):
            ratios.append(sum(ours["seconds"]) / sum(tuned["seconds"]))
            yield row(
                case, length, _peak(tuned), ours["budget_mib"], _peak(ours), _step(tuned),
                f"{ratios[-1]:.2f} {_range(_ratios(ours, tuned))}", _written(ours),
                f"{ours['total_plans']} ({sum(ours['plans'])})", _same(ours, tuned),
            )  # fmt: skip
        if ratios:
            means.append(_mean_line(f"with a {length} length", ratios))
    yield from means


def _duels(results: Results, *suites: str) -> Iterator[str]:
    """Where two cells are joined, the peer's is first."""
    yield from header(
        "Workload", "Peer", "Budget (MiB)", "Peaks (MiB)", "Peer against tuned plain",
        "snugfit against tuned plain", "Throughput against the peer", "Written (MiB)", "Same bits",
    )  # fmt: skip
    means = []
    for suite in suites:
        gains = []
        for case, (peer, ours, tuned) in _cases(results, suite):
            gains.append(median(_ratios(peer, ours)))
            yield row(
                case, peer["label"], ours["budget_mib"], f"{_peak(peer)}, {_peak(ours)}",
                _against(peer, tuned), _against(ours, tuned), _against(peer, ours),
                f"{_written(peer)}, {_written(ours)}",
                f"{_same(peer, tuned)}, {_same(ours, tuned)}",
            )  # fmt: skip
        if gains:
            means.append(_mean_line(f"of the throughput against {peer['label']}", gains))
    yield from means


def _own_time(results: Results) -> Iterator[str]:
    yield from header("Work", "Time", "Conditions")
    for _, (_, ours, tuned) in _cases(results, "overhead"):
        pairs = zip(ours["seconds"], tuned["seconds"], strict=True)
        microseconds = [1e6 * (a - b) / ours["operators"] for a, b in pairs]
        conditions = (
            f"{ours['operators']} operators a step, {mean(ours['recomputed_ops']):.0f} recomputed, "
            f"{_written(ours)} MiB written. Plans: {ours['total_plans']}. "
            f"Same bits: {_same(ours, tuned)}"
        )
        yield row("An operator of a planned step (µs)", _spread(microseconds), conditions)
    for case, records in _cases(results, "planning"):
        for record in records:
            work = f"A plan for {int(case):,} operators (s)"
            kind = "recomputing, with no writes" if record["recomputing"] else "swapping alone"
            yield row(work, _spread(record["seconds"]), f"A synthetic trace, {kind}")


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
    yield from header(
        "Workload", "Contender", "Budget (MiB)", "Reserved (MiB)", "Step (ms)", "Against plain",
        "Throughput against swapping", "Moved (MiB)", "Recomputed", "Same bits",
    )  # fmt: skip
    for case, records in _cases(results, "cuda"):
        plain = _find(records, "plain")
        peers = {r["budget_mib"]: r for r in records if r["label"] == SWAPPING and "seconds" in r}
        for record in records:
            start = case, record["label"], record["budget_mib"] or ""
            if "failure" in record:
                yield row(*start, "no fit", *[""] * 6)
                continue
            peer = peers.get(record["budget_mib"])
            yield row(
                *start, _peak(record), round(1000 * median(record["seconds"])),
                _against(record, plain), _against(peer, record) if peer else "",
                round(record.get("gpu_moved_bytes", 0) / MIB),
                round(record.get("recomputed_ops", 0)), _same(record, plain),
            )  # fmt: skip
    for name in {records[0]["gpu"] for _, records in _cases(results, "cuda")}:
        yield f"\nThe GPU is {name}."


def _host_time(results: Results) -> Iterator[str]:
    yield from header("Workload", "Plain step (ms)", "With an ample gpu_memory")
    for case, (plain, ample) in _cases(results, "cuda-mock"):
        yield row(case, round(1000 * median(plain["seconds"])), _against(ample, plain))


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
        "Workload", "Against", "Its step (s)", "OpenCL's time against it", "Device's share",
        "Copied (bytes)",
    )  # fmt: skip
    for case, (*others, shared) in _cases(results, suite):
        for other in others:
            times = _step(other), _against(shared, other)
            share = f"{shared['device_share']:.0%}"
            yield row(case, other["label"], *times, share, shared["copied_bytes"])


def _cases(results: Results, suite: str) -> list[tuple[str, list[dict]]]:
    return [(case, records) for (name, case), records in results.items() if name == suite]


def _find(records: list[dict], label: str) -> dict:
    return next(record for record in records if record["label"] == label)


def _ratios(record: dict, reference: dict) -> list[float]:
    return [a / b for a, b in zip(record["seconds"], reference["seconds"], strict=True)]


def _against(record: dict, reference: dict) -> str:
    return "1" if record is reference else _spread(_ratios(record, reference))


def _peak(record: dict) -> int:
    return round(record["peak_bytes"] / MIB)


def _step(record: dict) -> str:
    return f"{median(record['seconds']):.3g}"


def _written(record: dict) -> int:
    """The mean, since a median would hide a write in one step."""
    return round(mean(record["written_bytes"]) / MIB)


def _same(record: dict, reference: dict) -> str:
    return "yes" if record["digest"] == reference["digest"] else "no"


def _mean_line(subject: str, values: list[float]) -> str:
    return f"\nGeometric mean {subject} (n = {len(values)}): {geometric_mean(values):.2f}x."


def _spread(values: list[float]) -> str:
    return f"{median(values):.2f} {_range(values)}"


def _range(values: list[float]) -> str:
    return f"({min(values):.2f}-{max(values):.2f})"
