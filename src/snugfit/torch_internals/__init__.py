"""Every private interface of torch that snugfit uses is in this package."""

from snugfit.torch_internals.autograd import (
    in_backward,
    references,
    saved_self,
    saved_tensors,
    storage_users,
)
from snugfit.torch_internals.dispatch import (
    BelowAutograd,
    Handler,
    Kernel,
    bare_kernels,
    has_dispatch_modes,
    interceptor,
    kernel_named,
)
from snugfit.torch_internals.overrides import gives_channels_last, overriding
from snugfit.torch_internals.switches import read_switches, switched
from snugfit.torch_internals.tensors import (
    COMMON_TYPES,
    STORAGE_REPLACERS,
    existing_tensors,
    is_ordinary,
    is_pinned,
    plain_tensors,
    storage_address,
    tensor_address,
)

__all__ = [
    "COMMON_TYPES",
    "STORAGE_REPLACERS",
    "BelowAutograd",
    "Handler",
    "Kernel",
    "bare_kernels",
    "existing_tensors",
    "gives_channels_last",
    "has_dispatch_modes",
    "in_backward",
    "interceptor",
    "is_ordinary",
    "is_pinned",
    "kernel_named",
    "overriding",
    "plain_tensors",
    "read_switches",
    "references",
    "saved_self",
    "saved_tensors",
    "storage_address",
    "storage_users",
    "switched",
    "tensor_address",
]
