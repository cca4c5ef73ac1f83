"""The private names of torch that snugfit uses, so that one that has gone is missed at the start.

A test reads this package's source, and fails on a name under `_C` that is not listed here.
"""

import functools

import torch

from snugfit.errors import SnugfitError

_OLDEST = "2.10.0a0"  # torch compares its version as one, and not as text

# Names under `torch`, by what cannot do without them.
NAMES = {
    "memory": """
        _C.DisableTorchFunction _C.DispatchKeySet _C._ExcludeDispatchKeyGuard
        _C._ForceDispatchKeyGuard _C.DispatchKey.ADInplaceOrView _C.DispatchKey.AutocastCPU
        _C.DispatchKey.AutocastCUDA _C.DispatchKey.AutogradFunctionality
        _C.DispatchKey.AutogradOther _C.DispatchKey.BackendSelect _C.DispatchKey.CPU
        _C.DispatchKey.Functionalize _C.DispatchKey.Python _C._parse_dispatch_key _C._dispatch_keys
        _C._dispatch_find_schema_or_throw _C._dispatch_get_all_op_names
        _C._dispatch_has_kernel_for_dispatch_key _C._dispatch_tls_set_dispatch_key_included
        _C._dispatch_tls_set_dispatch_key_excluded
        _C._len_torch_dispatch_stack _C._should_allow_numbers_as_tensors _C._has_storage
        _C._current_graph_task_id _C._functorch.get_unwrapped
        _C._functorch.is_functorch_wrapped_tensor _C._dynamo.eval_frame._FrameAction.SKIP
        _C._dynamo.eval_frame._FrameExecStrategy _C._dynamo.eval_frame.set_code_exec_strategy
        _C.TensorBase.data_ptr _C.StorageBase.data_ptr _C.StorageBase.nbytes _C.StorageBase.resize_
        _C._set_grad_enabled _C._get_fp32_precision_getter _C._set_fp32_precision_setter
        _C._get_mkldnn_enabled _C._set_mkldnn_enabled _C._get_nnpack_enabled _C._set_nnpack_enabled
        Tensor._base Tensor._is_zerotensor UntypedStorage._share_fd_cpu_
        UntypedStorage._share_filename_cpu_ autograd._engine_run_backward library.Library._destroy
        utils._python_dispatch.TorchDispatchMode _ops._higher_order_ops
        _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS
        Generator._cdata _C._autograd._push_saved_tensors_default_hooks
        _C._FunctionBase _C._storage_Use_Count _C._autograd.SavedTensor.data
        _C._autograd.SavedTensor.unpack_hook Tensor._fix_weakref Tensor._use_count
        UntypedStorage._cdata _C._to_dlpack Tensor._make_wrapper_subclass _C.__file__
        _C._AutoDispatchBelowAutograd _C._any_requires_grad
        _C.TensorBase.untyped_storage Tensor._version
        Tensor._backward_hooks Tensor._post_accumulate_grad_hooks
    """,
    "compute": "_C._select_conv_backend _C._conv_determine_backend_memory_format",
    "gpu_memory": """
        _C._SetExcludeDispatchKeyGuard _C._are_functorch_transforms_active
        _C._dispatch_tls_is_dispatch_key_excluded _C._dynamo.guards._reinterpret_tensor
        _C._get_deterministic_algorithms _C._get_deterministic_algorithms_warn_only
        _C._set_deterministic_algorithms _C._get_cudnn_enabled _C._set_cudnn_enabled
        _C._get_cudnn_benchmark _C._set_cudnn_benchmark
        _C._get_cudnn_deterministic _C._set_cudnn_deterministic
        _C._get_cublas_allow_fp16_accumulation _C._set_cublas_allow_fp16_accumulation
        _C._get_cublas_allow_fp16_reduced_precision_reduction
        _C._set_cublas_allow_fp16_reduced_precision_reduction
        _C._get_cublas_allow_bf16_reduced_precision_reduction
        _C._set_cublas_allow_bf16_reduced_precision_reduction
        Tensor._indices Tensor._values UntypedStorage._byteswap UntypedStorage._set_from_file
        UntypedStorage._share_cuda_ UntypedStorage._write_file
    """,
    "collectives": "_C._distributed_c10d.Work.unbox",  # only builds with `distributed` have it
    "CUDA": """
        _C._host_emptyCache _C._cuda_getCurrentRawStream cuda.memory._snapshot cuda._lazy_init
    """,
}


def problem_with(feature: str) -> str | None:
    """Why this torch cannot give a feature of `NAMES`, as a clause. None if it has every name."""
    missing = [f"torch.{name}" for name in NAMES[feature].split() if not _exists(name)]
    if not missing:
        return None
    more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    return f"torch {torch.__version__} lacks {', '.join(missing[:3])}{more}"


def require(feature: str) -> None:
    if torch.__version__ < _OLDEST:
        raise unsupported(feature, f"torch {torch.__version__} is too old")
    if problem := problem_with(feature):
        raise unsupported(feature, problem)


def unsupported(feature: str, problem: str) -> SnugfitError:
    subject = "a GPU's budget" if feature in ("gpu_memory", "CUDA") else "a memory budget"
    return SnugfitError(
        f"snugfit cannot keep {subject}, since {problem}. "
        "Install a torch from 2.10 to 2.14, or a newer snugfit."
    )


def _exists(name: str) -> bool:
    try:
        functools.reduce(getattr, name.split("."), torch)
    except AttributeError:
        return False
    return True
