"""One row for each operator: the facts that its schema does not give.

An operator with no row is never recomputed or tiled, unless torch tags it as pointwise. A row
stands for every overload of its name, `out=` forms included, and for the in-place form.
"""

import dataclasses
import enum
from dataclasses import dataclass

_EVERYWHERE, _CUDA = ("cpu", "cuda"), ("cuda",)


# The kinds of operator that stream through their operands, and keep nothing on the side.
_WITHOUT_WORKSPACE = ("elementwise", "softmax", "loss", "loss_backward")


class Zeros(enum.Enum):
    """Which result is mostly zeros, so that its pages can be released."""

    ONLY_RESULT = enum.auto()
    # The last result is a workspace, of which two thirds stay untouched until the backward pass.
    WORKSPACE = enum.auto()


@dataclass(frozen=True, slots=True)
class Row:
    # The devices on which it gives the same bits again, and changes only its own arguments.
    recomputable_on: tuple[str, ...] = ()
    draws: bool = False  # random numbers. To recompute it on the CPU takes a `generator` argument
    # Arguments that it writes, by position, although its schema does not say so. Statistics are
    # small, and a recomputation gets copies. Scratch is treated as any written argument.
    hidden_writes: tuple[int, ...] = ()
    scratch: str | None = None
    tiling: str | None = None  # the name of a rule in `memory/tiling/`
    rounds_once: bool = False  # or not at all, so vector and scalar code give the same bits
    workspace: int = 1  # what it may take outside torch's allocator, as a multiple of its operands
    zeros: Zeros | None = None
    # If it runs out of memory it can start again: it allocates before it writes an argument, or
    # writes the same whatever was there.
    restartable: bool = False
    overwrites: bool = False  # in place, it does not read its first argument


def _pure(tiling: str | None = None, **facts: bool) -> Row:
    return Row(_EVERYWHERE, tiling=tiling, **facts)  # type: ignore[arg-type]


_ROWS = {
    # Products
    "mm bmm": _pure("product"),
    "addmm baddbmm": _pure("product", restartable=True),
    "mv addmv": _pure(),
    "convolution": _pure("convolution"),
    "convolution_backward": Row(tiling="convolution_backward"),
    # snugfit's own
    "frozen_product": Row(_EVERYWHERE, workspace=0),
    "adafactor_update": Row(workspace=0),
    # Attention. On the CPU it is tagged as random, but takes no dropout.
    "_scaled_dot_product_flash_attention_for_cpu": _pure("attention"),
    "_scaled_dot_product_flash_attention_for_cpu_backward": Row(tiling="attention"),
    """_scaled_dot_product_efficient_attention _scaled_dot_product_flash_attention
    _scaled_dot_product_cudnn_attention""": Row(_CUDA, draws=True),
    # Normalization
    "native_batch_norm": Row(_EVERYWHERE, hidden_writes=(3, 4), tiling="batch_norm"),
    "native_batch_norm_backward": Row(tiling="batch_norm"),
    "cudnn_batch_norm": Row(_CUDA, hidden_writes=(3, 4)),
    "batch_norm_update_stats": Row(hidden_writes=(1, 2)),
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts": Row(hidden_writes=(3, 4)),
    "native_layer_norm": _pure("layer_norm"),
    "native_layer_norm_backward": Row(tiling="layer_norm_backward"),
    "native_group_norm": _pure("group_norm"),
    "native_group_norm_backward": Row(tiling="group_norm_backward"),
    "_weight_norm_interface": _pure(),
    "_fused_rms_norm": Row(_CUDA),
    # Softmax and losses
    "_softmax _safe_softmax _log_softmax": _pure("softmax"),
    "_softmax_backward_data _log_softmax_backward_data": Row(("cpu",), tiling="softmax"),
    "nll_loss_forward nll_loss2d_forward": Row(tiling="loss"),
    "nll_loss_backward": Row(("cpu",), tiling="loss_backward", zeros=Zeros.ONLY_RESULT),
    "nll_loss2d_backward": Row(tiling="loss_backward"),
    # Element by element. Those with no rule here get one from torch's tag.
    """add sub mul div neg abs relu threshold threshold_backward hardtanh clamp clamp_min clamp_max
    where eq ne lt le gt ge logical_not logical_and logical_or clone""": Row(rounds_once=True),
    "masked_fill": Row(rounds_once=True, restartable=True),
    "copy_ fill_ zero_": _pure("elementwise", rounds_once=True, restartable=True, overwrites=True),
    "_to_copy zeros_like ones_like full_like empty_like": _pure("elementwise", rounds_once=True),
    "hardswish": _pure("elementwise"),
    "hardtanh_backward": Row(tiling="elementwise", rounds_once=True),
    """hardswish_backward hardsigmoid_backward leaky_relu_backward elu_backward softplus_backward
    mish_backward""": Row(tiling="elementwise"),
    "log_sigmoid_forward glu _prelu_kernel": _pure(),
    # Pooling and resampling
    """max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d
    adaptive_max_pool2d""": _pure("pooling"),
    """max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward""": Row(
        tiling="pooling"
    ),
    """_adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d""": _pure(),
    # Moving elements
    """constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col index index_select gather cat stack repeat
    flip roll""": _pure(),
    "tril triu": _pure(restartable=True),
    "embedding": _pure("embedding"),
    "embedding_dense_backward": Row(tiling="embedding_backward"),
    "set resize resize_as": Row(restartable=True),
    # Reductions. On a GPU a scan adds up in an order that varies.
    "sum mean linalg_vector_norm": _pure("reduction"),
    "var std var_mean amax amin": _pure(),
    "cumsum": Row(("cpu",)),
    # Sorting and hashing keep 16 bytes or more per element in the standard library's containers.
    """topk sort argsort searchsorted kthvalue median nanmedian mode isin _unique _unique2
    unique_dim unique_consecutive unique_dim_consecutive""": Row(workspace=6),
    # New tensors
    """arange empty empty_strided zeros ones full new_empty new_empty_strided new_zeros new_ones
    new_full""": _pure(),
    "bernoulli normal uniform exponential": _pure(draws=True, restartable=True, overwrites=True),
    "rrelu_with_noise rand randn rand_like randn_like": _pure(draws=True),
    "random": Row(restartable=True),
    "native_dropout": Row(_CUDA, draws=True),
    # Recurrent layers
    "mkldnn_rnn_layer": Row(tiling="lstm", zeros=Zeros.WORKSPACE),
    "mkldnn_rnn_layer_backward": Row(tiling="lstm_backward", scratch="workspace"),
    "_cudnn_rnn": Row(hidden_writes=(15,)),  # the state of its dropout
    "_cudnn_rnn_backward": Row(hidden_writes=(19, 20)),
}

TABLE: dict[str, Row] = {name: row for names, row in _ROWS.items() for name in names.split()}


def row_for(name: str, *, pointwise: bool = False) -> Row:
    """`pointwise` is torch's tag, on an overload that draws no random numbers."""
    row = TABLE.get(name) or TABLE.get(name.removesuffix("_"), Row())
    if pointwise:
        row = dataclasses.replace(
            row, recomputable_on=_EVERYWHERE, tiling="elementwise", restartable=True
        )
    if row.tiling in _WITHOUT_WORKSPACE:
        row = dataclasses.replace(row, workspace=0)
    if name.endswith("_") and row.tiling != "elementwise":  # the other rules make new results
        return dataclasses.replace(row, tiling=None)
    return row
