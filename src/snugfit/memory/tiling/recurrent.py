"""Tiling a layer of `nn.LSTM`, which oneDNN runs over the whole sequence as one operator.

Its forward pass leaves an opaque workspace for the backward pass, laid out for that very call. So
workspaces are never cut or joined. The sequence is cut in time, and each piece is its own call:
- A forward pass is cut above autograd, so each piece gets its own node and its own workspace.
- A backward pass ignores the workspace that it is given, and makes one again for each piece.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from snugfit.memory.tiling.cuts import Work, even_bounds

# Places in the schemas. Both begin with the input, four weights and the two initial states.
_WEIGHTS, _STATES, _OPTIONS = slice(1, 5), slice(5, 7), slice(7, None)


def lstm_in_pieces(run: Callable[..., Any], args: tuple[Any, ...], tiles: int) -> Any:
    """The forward pass, of differentiable operators. No workspace stands for the whole of it."""
    is_reversed, states = args[7], args[_STATES]
    bounds = even_bounds(len(args[0]), tiles)
    pieces = args[0].split([stop - start for start, stop in itertools.pairwise(bounds)])
    outputs = []
    for piece in reversed(pieces) if is_reversed else pieces:
        output, *states, _ = run(piece, *args[_WEIGHTS], *states, *args[_OPTIONS])
        outputs.append(output)
    return torch.cat(outputs[::-1] if is_reversed else outputs), *states, None


def lstm(work: Work) -> Any:
    """Below autograd nothing can be cut: a backward pass would be given a piece's workspace."""
    return work.across([])


def lstm_backward(work: Work) -> Any:
    args = tuple(work.arguments.values())
    inputs, weights, gradient = args[0], args[_WEIGHTS], args[10]
    is_reversed, mode, width, layers, has_biases, train, both_ways, sizes, batch_first = args[13:22]
    options = is_reversed, sizes, mode, width, layers, has_biases, both_ways, batch_first, train
    if len(inputs) < 2:
        return work.across([])
    work.give_up_exactness()
    pieces = [slice(*pair) for pair in itertools.pairwise(even_bounds(len(inputs), work.tiles))]
    pieces = pieces[::-1] if is_reversed else pieces

    def forward(piece: slice, states: Any, *, with_workspace: bool) -> Any:
        with torch.set_grad_enabled(with_workspace):
            return work.run("mkldnn_rnn_layer", inputs[piece], *weights, *states, *options)

    starts = [args[_STATES]]
    for piece in pieces[:-1]:
        starts.append(forward(piece, starts[-1], with_workspace=False)[1:3])

    input_gradient = work.unbacked(inputs.shape, inputs.new_empty((), dtype=torch.float32))
    sums: list[torch.Tensor] = []
    state_gradients = args[11:13]
    for piece, states in zip(pieces[::-1], starts[::-1], strict=True):
        *results, workspace = forward(piece, states, with_workspace=True)
        own = None if gradient is None else gradient[piece], *state_gradients
        first = inputs[piece], *weights, *states
        parts = work.run(work.name, *first, *results, *own, *args[13:22], workspace)
        del results, workspace
        work.run("copy_", input_gradient[piece], parts[0])
        pairs = zip(sums, parts[1:5], strict=False)
        sums = [work.run("add_.Tensor", *pair) for pair in pairs] or list(parts[1:5])
        state_gradients = parts[5:]
    return input_gradient, *sums, *state_gradients
