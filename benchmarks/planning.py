"""How long the planner takes on very long steps."""

import math
import random
import time

from snugfit.plan.planner import Planner, make_plan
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


def recomputable_trace(depth: int, seed: int = 0) -> Trace:
    """A chain of blocks, of 4 operators each: a product and an activation, forward and back.

    Autograd saves each activation. The product's result is freed at once, as the gradients are.
    """
    rng = random.Random(seed)
    storages = [Storage(MIB)]  # the weight that every block uses
    forward, backward = [], []
    for block in range(depth):
        first, back = 2 * block, 4 * depth - 2 * block - 2
        product, output, products_gradient, inputs_gradient = range(4 * block + 1, 4 * block + 5)
        is_last = block == depth - 1
        storages += [
            Storage(MIB, first, first + 1),
            Storage(MIB, first + 1, back, saved_only_from=first + 3),
            Storage(MIB, back, back + 1),
            Storage(MIB, back + 1, back + 1 + bool(block)),
        ]
        inputs = (0, output - 4) if block else (0,)
        incoming = () if is_last else (inputs_gradient + 4,)
        forward += [
            Operator("product", rng.uniform(0.001, 0.003), inputs, (product,), 0, (product,)),
            Operator("activation", rng.uniform(2e-4, 4e-4), (product,), (output,), 0, (output,)),
        ]
        backward += [
            Operator("product_backward", 0.004, (0, products_gradient), (inputs_gradient,)),
            Operator("activation_backward", 3e-4, (output, *incoming), (products_gradient,)),
        ]
    update = Operator("update", 0.001, (), (0,))
    return Trace((*forward, *reversed(backward), update), tuple(storages))


def planning_seconds(operators: int, *, recomputing: bool = False) -> float:
    """At a quarter of the peak, on a slow drive, which gives reads the longest lead.

    With `recomputing` the activations can be recomputed and nothing may be written. Without, they
    can only be swapped.
    """
    trace = recomputable_trace(operators // 4) if recomputing else training_trace(operators // 3)
    machine = Machine(
        Planner(trace).peak_bytes // 4,
        250e6,
        250e6,
        reservation_bytes=8 * MIB,
        allowed_bytes_per_second=0 if recomputing else math.inf,
    )
    started = time.perf_counter()
    make_plan(trace, machine)
    return time.perf_counter() - started
