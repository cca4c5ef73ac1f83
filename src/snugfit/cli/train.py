"""`snugfit train`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli.hosting import hosting, memory_rows
from snugfit.cli.job_options import JobOptions
from snugfit.cli.options import BudgetOptions, FileOptions, MeaningOptions, ModelOptions, grouped
from snugfit.cli.output import JsonFlag, prepare_recipes, reporting_problems, say, show
from snugfit.cli.progress import progress_display
from snugfit.errors import BudgetError
from snugfit.recipes.job import Job, Stopped
from snugfit.recipes.scores import score_fields
from snugfit.system import torchrun
from snugfit.units import format_duration, format_size

_ENERGY = "{joules_per_step:.4g} J a step, {joules_per_example:.3g} J an example"
_RANK_FIELDS = "peak_bytes", "budget_bytes", "swap_written_bytes", "exact"


@grouped
def train(
    model: ModelOptions,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the model and the report.")],
    options: JobOptions,
    meaning: MeaningOptions,
    files: FileOptions,
    budget: BudgetOptions,
    as_json: JsonFlag = False,
) -> None:
    """Fine-tune a model on your images or texts, under a memory budget.

    The best model is kept in DIR/model, and DIR/report.html shows how the run went. Ctrl-C and
    SIGTERM save a snapshot and stop. The same command then goes on from there. Started by
    torchrun, it trains on several machines at once.

    \b
    Examples:
      snugfit train --model model.gguf --data chats.jsonl --out run --memory 1GiB
      snugfit train --model microsoft/resnet-50 --data pets --out run --freeze
      snugfit train --model sentence-transformers/all-MiniLM-L6-v2 \\
          --data tickets.csv --out run --memory 700MiB
    """
    is_first = not torchrun.rank()
    with reporting_problems(as_json and is_first):
        prepare_recipes()
        try:
            fields, rows = run_job(options.job(model, files, meaning, out), budget)
        except Stopped as stop:
            command = "the command without --restart" if options.restart else "the same command"
            when = f"after step {stop.step}, which is saved" if stop.step else "before any step"
            rows = {"stopped": f"{when}. Run {command} to go on."}
            left = (
                {"model_dir": out / "model", "report": out / "report.html"} if stop.result else {}
            )
            paths = {name: str(path) for name, path in left.items() if path.exists()}
            if stop.result and not stop.result.best_step:
                paths.pop("model_dir", None)  # it is an earlier run's
            rows |= {name.removesuffix("_dir"): path for name, path in paths.items()}
            if is_first:
                show(as_json, {"steps": stop.step, "stopped": True} | paths, rows)
            raise typer.Exit(128 + stop.signal) from None
        except BudgetError as error:  # it knows only of the operator that has met it
            advice = (
                "For a budget that holds all of the job, run `snugfit plan` with these options."
            )
            raise BudgetError(f"{error} {advice}", error.minimum_bytes) from error
        if is_first:
            show(as_json, fields, rows)
        else:
            say(f"Rank {torchrun.rank()} is done: {rows['memory']}. Rank 0 has the model.")


def run_job(job: Job, budget: BudgetOptions) -> tuple[dict[str, Any], dict[str, str]]:
    """Trains with a progress display. Returns the outcome as `show` takes it."""
    from snugfit.ranks import launched_ranks

    with launched_ranks() as ranks, hosting(budget, ranks) as (runtime, host):
        from snugfit.recipes import reporting, training

        try:
            with progress_display(runtime.stats) as display:
                result = training.train(job, host, display)
        except Stopped as stop:
            if stop.result and ranks.is_first:
                reporting.write_page(job, stop.result, runtime, is_stopped=True)
            raise
        so_far = runtime.stats()
        peaks = ranks.share({name: getattr(so_far, name) for name in _RANK_FIELDS})
        page = reporting.write_page(job, result, runtime) if ranks.is_first else ""
    stats, energy = runtime.stats(), display.energy
    speed = f", {result.tokens_per_second:.0f} tokens a second" if result.tokens_per_second else ""
    rows = reporting.describe(result) | {
        "time": f"{format_duration(result.train_seconds)} of training steps{speed}",
        "model": result.model_dir,
        "report": page,
        "energy": _ENERGY.format_map(energy) if energy["joules_per_example"] else "unavailable",
        "swap": stats.describe_swap(),
        **memory_rows(stats),
    }
    for rank, theirs in enumerate(peaks[1:], start=1):
        peak, size = (format_size(theirs[name]) for name in ("peak_bytes", "budget_bytes"))
        rows[f"rank {rank}"] = f"peak {peak}, budget {size}"
    fields: dict[str, Any] = dataclasses.asdict(stats) | vars(result) | energy
    fields |= {"report": page, "ranks": peaks, "samples": [s._asdict() for s in result.samples]}
    del fields["validation"], fields["test_split"]
    fields |= score_fields(result.validation, "eval") | score_fields(result.test, "test")
    offered = result.test_split.overall.examples if result.test_split else 0
    return fields | {"test_left_out_examples": offered - fields["test_examples"]}, rows
