"""The operators that give the same bits again, and change nothing but their own arguments.

Whatever is not known to be one of them is never replayed.
"""

import functools

from snugfit.torch_internals import Kernel

# Besides those that torch tags as pointwise. Each stands for its in-place form too.
_PURE = """
    mm addmm bmm baddbmm mv addmv convolution _scaled_dot_product_flash_attention_for_cpu
    native_batch_norm native_layer_norm native_group_norm _weight_norm_interface
    _softmax _safe_softmax _log_softmax log_sigmoid_forward hardswish glu _prelu_kernel
    max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d
    _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
    upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle channel_shuffle im2col
    embedding index index_select gather cat stack repeat flip roll tril triu
    sum mean var std var_mean amax amin cumsum linalg_vector_norm
    _to_copy copy fill zero arange empty empty_strided zeros ones full
    empty_like zeros_like ones_like full_like
    new_empty new_empty_strided new_zeros new_ones new_full
"""

# They are replayed only in the forms that take a generator, so that the replay can have its own.
_RANDOM = "bernoulli normal uniform exponential rrelu_with_noise rand randn rand_like randn_like"

# What torch runs in their place on a GPU. Some of them draw numbers.
_ON_GPUS = """
    native_dropout cudnn_batch_norm _fused_rms_norm _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention
"""

# Arguments that an operator writes although its schema does not say so.
UNMARKED_WRITES = {"native_batch_norm": (3, 4), "cudnn_batch_norm": (3, 4)}


@functools.cache
def is_replayable(kernel: Kernel) -> bool:
    name = kernel.name.removesuffix("_")
    if kernel.resizes:
        return False
    if name in _RANDOM.split():
        return kernel.generator is not None
    # Attention on the CPU is tagged as random, but refuses any dropout.
    return name in _PURE.split() or (kernel.pointwise and not kernel.random)


@functools.cache
def is_replayable_on_gpu(kernel: Kernel) -> bool:
    """There a replay sets the generator itself back. A scan adds up in an order that varies."""
    name = kernel.name.removesuffix("_")
    if kernel.resizes or name == "cumsum":
        return False
    return name in (_ON_GPUS + _RANDOM).split() or is_replayable(kernel)
