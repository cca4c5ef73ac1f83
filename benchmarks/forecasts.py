"""`snugfit plan` against the runs that it predicts."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

_BATCH, _WARM_UP_STEPS = 32, 2
_IMAGES = {"train": 2 * _BATCH, "val": 8, "test": 2}


def forecast_errors(model: str, turns: int) -> list[dict]:
    """Trains in its smallest budget, its smallest with no writes, and a larger one."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        _write_images(data := Path(folder, "data"))
        job = "--model", model, "--data", data, "--batch-size", _BATCH, "--json"
        plan = _run("-m", "snugfit", "plan", *job)
        named = plan["smallest_budget_bytes"], plan["smallest_no_write_budget_bytes"]
        larger = [p["budget_bytes"] for p in plan["budgets"] if p["budget_bytes"] > named[1]][1]
        return [
            prospect
            | _run("-m", __name__, model, data, Path(folder, str(budget)), budget, turns)
            | {"plan_peak_bytes": plan["peak_bytes"]}
            for prospect in plan["budgets"]
            if (budget := prospect["budget_bytes"]) in (*named, larger)
        ]


def _run(*arguments: object) -> dict:
    command = [sys.executable, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _write_images(folder: Path) -> None:
    import numpy as np
    from PIL import Image

    rng = np.random.default_rng(0)
    for split, count in _IMAGES.items():
        for index in range(count):
            (place := folder / split / str(index % 2)).mkdir(parents=True, exist_ok=True)
            pixels = rng.integers(0, 256, (256, 256, 3), np.uint8)
            Image.fromarray(pixels).save(place / f"{index}.jpg")


def _train(model: str, data: str, out: str, budget_bytes: str, turns: str) -> dict:
    """What `snugfit train` does, with the time of each step."""
    from snugfit import Runtime
    from snugfit.cli.output import prepare_recipes
    from snugfit.recipes.job import Job, Observer, Source

    prepare_recipes()
    from snugfit.recipes.host import Host
    from snugfit.recipes.training import train

    steps = _WARM_UP_STEPS + int(turns)
    job = Job(
        model=Source(model), data=Path(data), out=Path(out), batch_size=_BATCH, max_steps=steps
    )
    progress, observer = [], Observer()
    observer.stepped = progress.append
    with Runtime(int(budget_bytes)) as runtime:
        train(job, Host(runtime), observer)
    speed = statistics.median(step.examples_per_second for step in progress[1 + _WARM_UP_STEPS :])
    return {"measured_seconds": _BATCH / speed, "peak_bytes": runtime.stats().peak_bytes}


if __name__ == "__main__":
    print(json.dumps(_train(*sys.argv[1:])))
