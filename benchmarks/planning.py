"""How long the planner takes on very long steps."""

import random
import time

from snugfit.plan.graph import build_graph
from snugfit.plan.planner import make_plan
from snugfit.plan.records import Machine
from snugfit.trace.records import Operator, Storage, Trace
from snugfit.units import KIB, MIB


def training_trace(depth: int, seed: int = 0) -> Trace:
    """A synthetic network of `depth` layers: 3 operators each, for forward, backward and update."""
    rng = random.Random(seed)
    storages: list[Storage] = []

    def new(size_bytes: int, first: int | None = None, last: int | None = None) -> int:
        storages.append(Storage(size_bytes, first, last))
        return len(storages) - 1

    forward, backward, update = [], [], []
    inputs, outputs_gradient = (), None
    for layer in range(depth):
        back, step = 2 * depth - 1 - layer, 2 * depth + layer
        weight_bytes, output_bytes = rng.randint(1, 64) * 64 * KIB, rng.randint(1, 96) * 256 * KIB
        weight, momentum = new(weight_bytes), new(weight_bytes)
        output, gradient = new(output_bytes, layer, back), new(weight_bytes, back, step)
        incoming = (new(output_bytes, back - 1, back),) if layer < depth - 1 else ()
        made = (gradient, *(outputs_gradient or ()))
        forward.append(Operator("forward", rng.uniform(0.001, 0.01), (weight, *inputs), (output,)))
        backward.append(
            Operator(
                "backward", rng.uniform(0.002, 0.02), (weight, output, *inputs, *incoming), made
            )
        )
        update.append(Operator("update", 0.001, (gradient,), (weight, momentum)))
        inputs, outputs_gradient = (output,), incoming
    return Trace((*forward, *reversed(backward), *update), tuple(storages))


def planning_seconds(operators: int) -> float:
    """At a quarter of the peak, on a slow drive, which gives reads the longest lead."""
    trace = training_trace(operators // 3)
    room_bytes = int(build_graph(trace).load_bytes.max()) // 4
    started = time.perf_counter()
    make_plan(trace, Machine(room_bytes, 250e6, 250e6, reservation_bytes=8 * MIB))
    return time.perf_counter() - started
