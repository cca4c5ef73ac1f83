"""Saves real training runs with snugfit and its peers, and prints the tables for the docs."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import torch

import snugfit
from benchmarks.snapshots import card, costs, flash, runs, savers
from benchmarks.tables import header, row
from snugfit.units import MIB

Part = Callable[[torch.nn.Module, torch.optim.Optimizer], dict]


def whole(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return {"model": model.state_dict()}


def bf16_weights(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> dict:
    return {"model": {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}}


class Contest:
    """One part of a run's state, saved by every contender."""

    def __init__(self, root: Path, part: Part, *, base: str | None = None, more: bool = False):
        root.mkdir()
        self._part, self._base, self._previous, self._raw_bytes = part, base, {}, 0
        self._savers = savers.peers(root, self._previous)
        self._savers["snugfit"] = savers.with_snugfit(root / "snugfit", base=base)
        self._on_card, self._speeds = {}, {}
        if more:
            self._savers["snugfit, bf16 moments"] = savers.with_snugfit(root / "m", moments="bf16")
            self._on_card = {
                "torch.save": savers.with_peer(root / "card", card.torch_save, chained=False),
                "snugfit": savers.with_snugfit(root / "snugfit on card"),
            }

    def save(self, step: int, moment: runs.Moment) -> None:
        self._state = state = self._part(*moment)
        for saver in self._savers.values():
            saver.save(step, state)
        with card.on_card():
            for label, saver in self._on_card.items():
                if label == "snugfit" or step < 2:  # every full save is alike
                    saver.save(step, state)
        tensors = savers.distinct_tensors(state)
        if step == runs.SAVES // 2 and not self._base:
            dense = {name: t for name, t in tensors.items() if "embeddings" not in name}
            dense = {name: t for name, t in dense.items() if name.startswith("model.")}
            self._speeds = {
                "all, by delta": costs.codec_speeds(tensors, self._previous),
                "dense weights, by delta": costs.codec_speeds(dense, self._previous),
                "dense weights, by value": costs.codec_speeds(dense, {}),
            }
        self._raw_bytes += sum(tensor.nbytes for tensor in tensors.values())
        self._previous.update({name: tensor.clone() for name, tensor in tensors.items()})

    def finish(self) -> dict:
        """Also restores the last save, which has the longest chain, and checks it."""
        tensors = savers.distinct_tensors(self._state)
        for tensor in tensors.values():
            tensor.zero_()
        started = time.perf_counter()
        snugfit.Snapshots(self._savers["snugfit"].folder).restore(self._state)
        restored = time.perf_counter()
        torch.load(self._savers["torch.save"].folder / str(runs.SAVES - 1))
        restore_seconds = {
            "snugfit": restored - started,
            "torch.save": time.perf_counter() - restored,
        }
        assert all(torch.equal(tensor, self._previous[name]) for name, tensor in tensors.items())
        contenders = {
            label: {
                "share": saver.written_bytes / self._raw_bytes,
                "seconds": saver.seconds,
                "disk": saver.max_disk_bytes * runs.SAVES / self._raw_bytes,
                "restore_seconds": restore_seconds.get(label),
                "card_seconds": self._on_card[label].seconds if label in self._on_card else None,
                "erases": flash.erases_per_run(saver.log) if self._on_card else None,
            }
            for label, saver in self._savers.items()
        }
        return {"raw_bytes": self._raw_bytes // runs.SAVES, "speeds": self._speeds, **contenders}


def measure(case: str, root: Path, data: Path) -> dict:
    torch.manual_seed(0)
    if case == "memory":
        return {str(mib): costs.extra_bytes(root, mib) for mib in (260, 2600)}
    if case == "minilm":
        run = runs.minilm(data)
        contests = {
            "MiniLM": Contest(root / "a", whole, more=True),
            "MiniLM, bf16 weights": Contest(root / "b", bf16_weights),
        }
    elif case == "cnn":
        run = runs.cnn()
        contests = {"CNN": Contest(root / "a", whole), "CNN, weights": Contest(root / "b", weights)}
    else:
        run, contests = runs.lora(), {"S": Contest(root / "a", whole, base=runs.lora_base())}
    for step, moment in enumerate(run):
        for contest in contests.values():
            contest.save(step, moment)
    return {title: contest.finish() for title, contest in contests.items()}


def tables(results: dict[str, dict]) -> Iterator[str]:
    memory = results.pop("memory", {})
    found = {title: record for case in results.values() for title, record in case.items()}
    labels = [key for key in next(iter(found.values()), {}) if key not in ("raw_bytes", "speeds")]

    def spread(seconds: list[float] | None) -> str:
        return f"{median(seconds):.2f} ({min(seconds):.2f}-{max(seconds):.2f})" if seconds else ""

    yield from header("Written against raw", *found)
    yield row("raw, a save (MiB)", *(round(r["raw_bytes"] / MIB) for r in found.values()))
    for label in labels:
        yield row(
            label, *(f"{r[label]['share']:.3f}" if label in r else "" for r in found.values())
        )
    for title, record in found.items():
        yield ""
        yield from header(title, "Save (s)", "Restore (s)", "On a card (s)", "On disk", "Erases")
        for label, own in ((label, record[label]) for label in labels if label in record):
            restore, erases = own["restore_seconds"], own["erases"]
            times = spread(own["seconds"]), f"{restore:.2f}" if restore else ""
            disk = f"{own['disk']:.2f}"
            yield row(label, *times, spread(own["card_seconds"]), disk, round(erases or 0) or "")
    yield ""
    yield from header("Run", "Tensors", "Encode (MB/s)", "Decode (MB/s)")
    for title, record in found.items():
        for tensors, speeds in record["speeds"].items():
            yield row(title, tensors, *map(round, speeds.values()))
    yield ""
    yield from header("State (MiB)", "Extra memory (MiB)")
    yield from (row(mib, round(extra_bytes / MIB)) for mib, extra_bytes in memory.items())


def main() -> None:
    cases = ("minilm", "cnn", "lora", "memory")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.snapshots", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(cases)}. The default is all")
    parser.add_argument("--data", type=Path, help="a folder with Banking77's train.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--report-only", action="store_true", help="use the records in --out")
    options = parser.parse_args()
    chosen = () if options.report_only else options.cases or cases
    if unknown := set(chosen) - set(cases):
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if "minilm" in chosen and not options.data:
        parser.error("minilm needs --data")

    options.out.mkdir(parents=True, exist_ok=True)
    paths = {case: options.out / f"snapshots.{case}.json" for case in cases}
    for case in chosen:
        with tempfile.TemporaryDirectory(dir=options.out) as root:
            paths[case].write_text(json.dumps(measure(case, Path(root), options.data), indent=1))
    results = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
    print("\n".join(tables(results)))


if __name__ == "__main__":
    main()
