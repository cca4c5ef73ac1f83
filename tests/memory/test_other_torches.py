"""A torch whose internals differ is noticed at the start. Each test changes its own fork's."""

import ast
import contextlib
import functools
import importlib
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

import snugfit
from snugfit.memory.budget import NoDriveError, NoRoomError
from snugfit.memory.cpu.core import Core, load_core
from snugfit.torch_internals import problem_with
from snugfit.torch_internals.requirements import NAMES
from support.budgets import crowd_out, runtime_with_room, tight


def remove(name):
    *path, last = name.split(".")
    delattr(functools.reduce(getattr, path, torch), last)


def forget_snugfits_imports():
    for name in [name for name in sys.modules if name.startswith("snugfit.")]:
        if name != "snugfit.errors":
            del sys.modules[name]


def test_every_name_in_use_is_listed_and_exists():
    listed = {name for names in NAMES.values() for name in names.split()}
    used = {
        ast.unparse(node)
        for path in Path(snugfit.__file__).with_name("torch_internals").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)
        if node.value.id == "_C"
    }
    assert len(used) > 30
    assert used <= {".".join(name.split(".")[:2]) for name in listed}
    assert not any(problem_with(feature) for feature in NAMES if feature != "CUDA")
    assert bool(problem_with("CUDA")) != torch.backends.cuda.is_built()


@pytest.mark.parametrize("name", ["_C.StorageBase", "_C._current_graph_task_id"])
def test_a_missing_name_stops_the_runtime_but_not_snapshots(name, tmp_path):
    """The first is looked up on import, and the second only in the middle of a step."""
    remove(name)
    forget_snugfits_imports()
    with pytest.raises(snugfit.SnugfitError, match=f"lacks torch.{name}.* Install a torch from"):
        snugfit.Runtime()
    snugfit.Snapshots(tmp_path).save(1, [torch.ones(3)])
    assert snugfit.Snapshots(tmp_path).load()[0].sum() == 3


def test_doctor_names_what_is_missing():
    remove("_C._has_storage")
    forget_snugfits_imports()
    fields, rows = importlib.import_module("snugfit.cli.doctor")._software()
    assert not fields["fast_path"]
    assert "lacks torch._C._has_storage" in rows["memory budget"]


def test_an_old_torch():
    torch.__version__ = TorchVersion("2.9.1+cpu")
    forget_snugfits_imports()
    with pytest.raises(snugfit.SnugfitError, match=r"2\.9\.1\+cpu is too old"):
        snugfit.Runtime()


@pytest.mark.parametrize(
    ("name", "changed", "problem"),
    [
        ("_dispatch_tls_set_dispatch_key_included", lambda *_: None, "trace its operators"),
        ("_ForceDispatchKeyGuard", lambda *_: contextlib.nullcontext(), "recompute an operator"),
        ("_current_graph_task_id", lambda device: -1, "fails a trial with TypeError"),
        ("_has_storage", lambda tensor: False, "where a tensor's memory is"),
    ],
    ids=["no-effect", "no-guard", "another-signature", "another-answer"],
)
def test_a_name_that_has_changed_its_ways(name, changed, problem):
    own = getattr(torch._C, name)
    setattr(torch._C, name, changed)
    with pytest.raises(snugfit.SnugfitError, match=problem), snugfit.Runtime():
        pass
    setattr(torch._C, name, own)
    with snugfit.Runtime():  # nothing was left half started
        assert torch.ones(3).sum() == 3


@pytest.mark.parametrize(
    ("owner", "name", "changed", "problem"),
    [
        (Core, "hook_allocator", lambda *_: False, "allocate its tensors"),
        (torch.Tensor, "_use_count", None, "who holds a tensor"),
    ],
    ids=["allocator", "saved-tensors"],
)
def test_a_torch_that_would_pass_the_budget_or_only_swap(owner, name, changed, problem):
    setattr(owner, name, changed)
    with pytest.raises(snugfit.SnugfitError, match=f"{problem}.* Install a"), snugfit.Runtime():
        pass


def test_the_cpu_goes_on_without_a_device():
    remove("_C._select_conv_backend")
    runtime = snugfit.Runtime(compute="opencl")
    with pytest.warns(snugfit.SnugfitWarning, match="CPU alone.*_select_conv_backend"), runtime:
        assert runtime.stats().device == ""


def test_a_compiler_that_cannot_be_turned_off():
    remove("_dynamo.eval_frame.DynamoStance")
    with pytest.warns(snugfit.SnugfitWarning, match="DynamoStance"), tight() as runtime:
        crowd_out(runtime)


def test_another_system_gets_a_clear_error():
    forget_snugfits_imports()
    del os.register_at_fork
    sys.modules["fcntl"] = None
    runtime_class = importlib.import_module("snugfit.runtime").Runtime
    sys.platform = "win32"
    with pytest.raises(snugfit.SnugfitError, match="needs Linux"), runtime_class():
        pass


def test_a_name_that_only_a_gpu_needs(stand_in_card):
    remove("_C._get_cudnn_benchmark")
    runtime = stand_in_card.runtime(64)
    with pytest.raises(snugfit.SnugfitError, match=r"GPU's budget.*_get_cudnn_benchmark"), runtime:
        pass
    with runtime_with_room(64) as runtime, runtime.step():
        assert crowd_out(runtime)


def test_an_allocator_that_is_bypassed_or_loses_refusals_is_not_relied_on():
    def allocate():
        return torch.UntypedStorage(1)

    def allocate_with_another_error():
        try:
            return allocate()
        except Exception as error:
            raise RuntimeError(str(error)) from None

    hook = functools.partial(load_core().hook_allocator, NoRoomError, NoDriveError)
    kept = []
    assert not hook(lambda: None)
    assert not hook(lambda: kept.append(allocate()))  # no free is seen
    assert not hook(allocate_with_another_error)
    assert hook(allocate)
