"""The sections on memory over a step, against the budget."""

import bisect
from collections.abc import Iterator, Sequence

from snugfit.plan.records import TracedStep
from snugfit.plan.timeline import Holdings, Timeline, play_through
from snugfit.report.charts import Chart, linear_axis
from snugfit.report.markup import Html, counted, duration, facts, join, remark, section, tag
from snugfit.report.run import Run
from snugfit.units import GIB, MIB, format_size

_COLUMNS = 400

# For each field of `Holdings`, from the bottom of the chart up: its colour and its meaning.
_BANDS = (
    ("blue", "kept"),
    ("navy", "workspace"),
    ("green away", "read again"),
    ("orange away", "swapped"),
    ("purple away", "recomputed"),
)


def memory_section(run: Run) -> Html:
    stats = run.stats
    peak_bytes = max(stats.peak_bytes, stats.job_peak_bytes)
    measured = {
        "Peak": f"{format_size(peak_bytes)} of {format_size(stats.budget_bytes)}",
        "Worker processes": stats.worker_bytes and f"up to {format_size(stats.worker_bytes)}",
        "Swapped": f"{format_size(stats.swap_written_bytes)} out, "
        f"{format_size(stats.swap_read_bytes)} back",
        "Read again": f"{format_size(stats.reread_bytes)} from model files",
        "Recomputed": counted(stats.recomputed_ops, "operator"),
        "Tiled": stats.tiled_ops and counted(stats.tiled_ops, "operator"),
        "Waiting for transfers": duration(stats.stall_seconds),
        "Plans made": str(stats.plans),
        "What would help": stats.advice,
    }
    if run.step:
        picture = _picture(run.step, stats.budget_bytes)
    elif stats.steps:
        picture = tag("p", "No step was traced on the CPU, so only the totals are known.")
    else:
        picture = tag("p", "No step has ended, so only the totals are known.")
    if not run.step:
        picture = join([picture, _gauge(peak_bytes, stats.budget_bytes)])
    alert = Html()
    if stats.overrun_bytes:
        over = f"The peak was {format_size(stats.overrun_bytes)} over the budget."
        alert = tag("p", over, class_="alert")
    totals = facts({name: value or "" for name, value in measured.items()})
    return section("Memory", alert, picture, tag("h3", "Measured over the run"), totals)


def gpu_section(run: Run) -> Html:
    stats = run.stats
    if not stats.gpu:
        return Html()
    if run.gpu_step:
        picture = _picture(run.gpu_step, stats.gpu_budget_bytes)
    else:
        reason = "No step was planned" if stats.gpu_moved_bytes else "Memory was ample"
        words = tag("p", f"{reason}, so only the totals are known.")
        picture = join([words, _gauge(stats.gpu_peak_bytes, stats.gpu_budget_bytes)])
    peak, budget = format_size(stats.gpu_peak_bytes), format_size(stats.gpu_budget_bytes)
    measured = {
        "GPU": stats.gpu,
        "Peak reserved": f"{peak} of {budget}",
        "Moved": f"{format_size(stats.gpu_moved_bytes)}, out and back",
    }
    return section("GPU memory", picture, tag("h3", "Measured over the run"), facts(measured))


def _gauge(peak_bytes: int, budget_bytes: int) -> Html:
    fill = tag("i", class_="blue", style=f"width:{min(peak_bytes / max(budget_bytes, 1), 1):.1%}")
    label = f"The peak is {format_size(peak_bytes)} of {format_size(budget_bytes)}"
    return tag("div", fill, class_="bar", role="img", aria_label=label)


def _picture(step: TracedStep, budget_bytes: int) -> Html:
    timeline = play_through(step)
    holdings = [moment.holdings for moment in timeline.moments]
    need_bytes = step.fixed_bytes + max(map(sum, holdings))
    held_bytes = step.fixed_bytes + max(one.resident_bytes for one in holdings)
    kind = "training step" if step.trains else "step with no backward pass"
    operators = counted(len(step.recording.events), "operator")
    if step.plan:
        summary = (
            f"The largest planned {kind} has {format_size(need_bytes)} live at its fullest. "
            f"{_outcome(timeline, held_bytes)}"
        )
        source = (
            f"The sizes and times of its {operators} were measured. Where the bytes are is the "
            "plan, as the simulator plays it. Faded bands are not in memory."
        )
    else:
        summary = (
            f"Memory was ample: this {kind} needed {format_size(need_bytes)}, so it got no plan. "
            "Steps are not traced while that lasts."
        )
        source = f"The sizes and times of its {operators} were measured. A first step is slow."
    if not step.fixed_bytes:
        source += " Small tensors and the allocator's slack take the rest of the budget."
    figure = _figure(timeline, step.fixed_bytes, budget_bytes, need_bytes, summary)
    return join([tag("p", summary), figure, remark(source)])


def _outcome(timeline: Timeline, held_bytes: int) -> str:
    simulation = timeline.simulation
    recomputes = sum(moment.is_recomputed for moment in timeline.moments)
    if not (recomputes or simulation.written_bytes or simulation.read_bytes):
        return f"It holds {format_size(held_bytes)} in memory, and moves and recomputes nothing."
    return (
        f"Its plan holds at most {format_size(held_bytes)} in memory. "
        f"Each time, it writes {_size(simulation.written_bytes)}, reads "
        f"{_size(simulation.read_bytes)} and recomputes {counted(recomputes, 'operator')}."
    )


def _size(size_bytes: int) -> str:
    return format_size(size_bytes) if size_bytes else "nothing"


def _figure(
    timeline: Timeline, fixed_bytes: int, budget_bytes: int, need_bytes: int, summary: str
) -> Html:
    seconds = max(timeline.simulation.step_seconds, 1e-6)
    # A budget far above the need would flatten the picture.
    is_budget_near = budget_bytes <= 3 * need_bytes
    top_bytes = 1.08 * max(need_bytes, budget_bytes if is_budget_near else 0, 1)
    unit, unit_name = (GIB, "GiB") if top_bytes >= 8 * GIB else (MIB, "MiB")
    tick, tick_name = (1, "seconds") if seconds >= 2 else (1e-3, "milliseconds")
    chart = Chart(
        linear_axis(0, seconds, "{:g}".format, unit=tick, widen=False),
        linear_axis(0, top_bytes, "{:g}".format, unit=unit, widen=False),
    )
    entries = []
    if fixed_bytes:
        chart.area([(0, 0), (seconds, 0)], [(0, fixed_bytes), (seconds, fixed_bytes)], "grey")
        entries.append(("grey", f"code and other data, {format_size(fixed_bytes)}"))
    columns = list(_columns(timeline, seconds))
    for index, (colour, meaning) in enumerate(_BANDS):
        if max_bytes := max(moment.holdings[index] for moment in timeline.moments):
            lower, upper = (_edge(columns, fixed_bytes, bands) for bands in (index, index + 1))
            chart.area(lower, upper, colour)
            entries.append((colour, f"{meaning}, up to {format_size(max_bytes)}"))
    title = f"Memory over a step, in {unit_name}"
    if is_budget_near:
        chart.rule(budget_bytes, "budget", "budget")
        entries.append(("dashed", f"budget, {format_size(budget_bytes)}"))
    else:
        title += f". The budget is far above, at {format_size(budget_bytes)}"
    return tag("div", chart.figure(title, summary, tick_name, entries), class_="large")


def _columns(timeline: Timeline, seconds: float) -> Iterator[tuple[float, Holdings]]:
    """Even slices of time. Each shows its fullest moment, so that no peak is thinned away."""
    times = [moment.issued_at for moment in timeline.moments]
    for column in range(_COLUMNS):
        start, stop = (seconds * edge / _COLUMNS for edge in (column, column + 1))
        first = max(bisect.bisect_right(times, start) - 1, 0)
        moments = timeline.moments[first : max(bisect.bisect_right(times, stop), first + 1)]
        fullest = max((m.holdings for m in moments), key=lambda h: (sum(h), h.resident_bytes))
        yield from ((start, fullest), (stop, fullest))


def _edge(
    columns: Sequence[tuple[float, Holdings]], fixed_bytes: int, bands: int
) -> list[tuple[float, float]]:
    """The top of the lowest bands, less the points that lie on a level stretch."""
    points = [(at, fixed_bytes + sum(holdings[:bands])) for at, holdings in columns]
    return [
        point
        for index, point in enumerate(points)
        if index in (0, len(points) - 1)
        or not points[index - 1][1] == point[1] == points[index + 1][1]
    ]
