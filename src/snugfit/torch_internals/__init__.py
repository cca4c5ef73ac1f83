"""Every private interface of torch that snugfit uses is in this package."""

# ruff: noqa: E402
from snugfit.torch_internals.requirements import problem_with, require, unsupported

require("memory")  # the other modules look names up as they are imported

from snugfit.torch_internals.autograd import (
    clipping_norm,
    in_backward,
    is_built_in,
    references,
    saved_self,
    saved_tensors,
    storage_users,
)
from snugfit.torch_internals.collectives import Collective, overriding_collectives
from snugfit.torch_internals.compiler import (
    COMPILER_MODULE,
    problem_with_compiler,
    skipping_compiled_code,
)
from snugfit.torch_internals.dispatch import (
    BelowAutograd,
    Handler,
    OperatorInfo,
    bare_kernels,
    has_dispatch_modes,
    interceptor,
    operator_named,
)
from snugfit.torch_internals.gating import gating, in_transform, takes_lists
from snugfit.torch_internals.overrides import gives_channels_last, overriding
from snugfit.torch_internals.own_operators import (
    define_operator,
    define_update,
    parallel_for_address,
)
from snugfit.torch_internals.rehearsal import rehearse
from snugfit.torch_internals.switches import read_switches, switched
from snugfit.torch_internals.tensors import (
    ADDRESS_GIVERS,
    COMMON_TYPES,
    STORAGE_READERS,
    STORAGE_REPLACERS,
    STORAGE_TAKERS,
    STORAGE_WRITERS,
    argument_roles,
    cpu_address,
    current_raw_stream,
    existing_tensors,
    expands_segments,
    generator_address,
    glimpse,
    is_ordinary,
    is_pinned,
    is_weight,
    plain_tensors,
    release_pinned_memory,
    resize_storage,
    storage_address,
    storage_bytes,
    storages_in,
    swap_keeping_hooks,
    tensor_address,
    to_dlpack,
    without_memory,
    without_overrides,
    wrapper_tensor,
)
from snugfit.torch_internals.threads import work_alone
from snugfit.torch_internals.vector_maths import settle_vector_maths

__all__ = [
    "ADDRESS_GIVERS",
    "COMMON_TYPES",
    "COMPILER_MODULE",
    "STORAGE_READERS",
    "STORAGE_REPLACERS",
    "STORAGE_TAKERS",
    "STORAGE_WRITERS",
    "BelowAutograd",
    "Collective",
    "Handler",
    "OperatorInfo",
    "argument_roles",
    "bare_kernels",
    "clipping_norm",
    "cpu_address",
    "current_raw_stream",
    "define_operator",
    "define_update",
    "existing_tensors",
    "expands_segments",
    "gating",
    "generator_address",
    "gives_channels_last",
    "glimpse",
    "has_dispatch_modes",
    "in_backward",
    "in_transform",
    "interceptor",
    "is_built_in",
    "is_ordinary",
    "is_pinned",
    "is_weight",
    "operator_named",
    "overriding",
    "overriding_collectives",
    "parallel_for_address",
    "plain_tensors",
    "problem_with",
    "problem_with_compiler",
    "read_switches",
    "references",
    "rehearse",
    "release_pinned_memory",
    "require",
    "resize_storage",
    "saved_self",
    "saved_tensors",
    "settle_vector_maths",
    "skipping_compiled_code",
    "storage_address",
    "storage_bytes",
    "storage_users",
    "storages_in",
    "swap_keeping_hooks",
    "switched",
    "takes_lists",
    "tensor_address",
    "to_dlpack",
    "unsupported",
    "without_memory",
    "without_overrides",
    "work_alone",
    "wrapper_tensor",
]
