"""What torch reserves on the GPU stays within `gpu_memory`, and the host within `memory`."""

import random
import resource
import signal
from unittest import mock

import pytest
import torch

import snugfit
from snugfit.memory.cuda.device import Gpu
from snugfit.units import MIB
from snugfit.weights.files import Extent, File
from support.budgets import digest, kernel_peak_bytes, kernel_written_bytes
from support.cards import call, train_narrow
from support.chains import chain


def train_chain(card, step, steps=5):
    weight = card.pattern(4).requires_grad_()
    written = []
    for _ in range(steps):
        before = kernel_written_bytes()
        with step():
            chain(weight, links=30).sum().backward()
        written.append(kernel_written_bytes() - before)
    return digest(weight.grad), written


def test_ample_memory_moves_and_plans_nothing(card):
    with card.runtime(600) as runtime:
        train_chain(card, runtime.step, steps=2)
    assert (runtime.stats().gpu_moved_bytes, runtime.stats().plans) == (0, 0)


def test_a_model_larger_than_the_budget_made_before_entry_is_moved_out(card, recwarn):
    card.open()
    tensors = [card.pattern(seed=seed) for seed in range(10)]
    with card.runtime(48):
        assert card.gpu.usage().reserved_bytes <= 48 * MIB
        assert all(torch.equal(t, card.pattern(seed=seed)) for seed, t in enumerate(tensors))
    assert "before the Runtime began" in str(recwarn.pop().message)


def test_an_operator_that_cannot_fit(card):
    with card.tight(64) as runtime:
        large, other = card.pattern(40), card.pattern(2)
        state = card.gpu.generator.get_state()
        with pytest.raises(snugfit.BudgetError, match=r"sin on 10485760 .* gpu_memory is 64") as e:
            large.sin()
        assert 80 * MIB <= e.value.minimum_bytes <= 90 * MIB
        with pytest.raises(snugfit.BudgetError):
            torch.bernoulli(large)
        assert torch.equal(card.gpu.generator.get_state(), state)
        assert torch.equal(other, card.pattern(2))
        assert runtime.stats().exact


def test_an_empty_tensor_that_cannot_fit_fails_only_if_it_is_used(card):
    with card.runtime(64):
        unused = torch.empty(100 * MIB, dtype=torch.float16, device=card.device)
        assert (unused.shape, unused.device.type) == ((100 * MIB,), card.device)
        with pytest.raises(snugfit.BudgetError, match="needs at least 2"):
            unused.zero_()
    assert unused.fill_(1)[-1] == 1


def test_fragmentation_is_cleared_by_moving_little(card):
    """Half of the memory is free, in gaps that are too small."""
    with card.tight(130) as runtime:
        tensors = [card.pattern(5, seed) for seed in range(20)][::2]
        assert runtime.stats().gpu_moved_bytes == 0
        large = card.pattern(40)
        assert runtime._gpu.launcher.retries > 0
        assert runtime.stats().gpu_moved_bytes <= 20 * MIB
        del large
        assert all(torch.equal(t, card.pattern(5, 2 * index)) for index, t in enumerate(tensors))


def test_a_refusal_in_other_words_is_retried_with_the_same_random_numbers(card):
    errors = [
        RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp"')
    ]

    def draw(tensor):
        noise = torch.rand_like(tensor)
        if errors:
            raise errors.pop()
        return noise

    with card.tight():
        idle, tensor = card.pattern(), card.pattern(2)
        torch.manual_seed(3)
        assert torch.equal(call("draw", draw, tensor, random=True), card.pattern(2, seed=3))
        assert torch.equal(idle, card.pattern())


def test_a_library_that_the_driver_refuses_gets_what_torch_has_cached(card):
    def start_library(tensor):
        if card.gpu.usage().reserved_bytes > 50 * MIB:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")

    with card.tight(96) as runtime:
        tensors = [card.pattern() for _ in range(5)]
        call("mm", start_library, tensors[0])
        assert runtime.stats().gpu_moved_bytes <= 24 * MIB


def test_an_operator_that_may_have_written_is_not_run_twice(card):
    def add_then_ask(tensor):
        return tensor.add_(1), tensor.new_empty(100 * MIB)

    with card.runtime(64):
        tensor = torch.zeros(MIB, device=card.device)
        with pytest.raises(snugfit.BudgetError):
            call("index_put_", add_then_ask, tensor, written=True)
        assert tensor.max() == 1


@pytest.mark.parametrize(("workspace_mib", "is_exact"), [(24, True), (200, False)])
def test_a_workspace_that_cudnn_would_silently_do_without(card, workspace_mib, is_exact, recwarn):
    def convolve(tensor):
        try:
            tensor.new_empty(workspace_mib * MIB // 4)
        except torch.OutOfMemoryError:
            return False
        return True

    with card.tight(96) as runtime:
        tensor = card.pattern(12)
        for _ in range(2):  # at first sight, and once it is known
            others = [card.pattern(5) for _ in range(20)][::2]
            assert call("convolution_backward", convolve, tensor) == is_exact
            del others
    assert runtime.stats().exact == is_exact
    assert sum("refused a workspace" in str(w.message) for w in recwarn) == (not is_exact)


def test_cudnn_keeps_the_algorithm_that_it_fell_back_on_before_a_retry(card):
    firsts = [True]

    def convolve(tensor):
        if firsts and firsts.pop():
            with pytest.raises(torch.OutOfMemoryError):
                tensor.new_empty(100 * MIB)
            tensor.new_empty(100 * MIB)

    with pytest.warns(UserWarning, match="refused a workspace"), card.tight() as runtime:
        call("convolution_backward", convolve, card.pattern(2))
    assert not runtime.stats().exact


def test_the_drive_takes_what_the_host_cannot(card):
    runtime = card.assert_same_as_plain(train_narrow, 48, host_mib=40)
    assert runtime.stats().swap_read_bytes > 0


@pytest.mark.parametrize("host_mib", [40, 160], ids=["from the file", "from the pool first"])
def test_what_is_in_a_file_already_is_never_written(card, tmp_path, host_mib):
    size_bytes, path = 9 * MIB + 1, tmp_path / "weights"
    with path.open("wb") as file:
        file.writelines([random.Random(0).randbytes(MIB + 7)] * 127)
    extents = [Extent(File(path), 3 + index * size_bytes, size_bytes) for index in range(14)]
    with card.tight(48, host_mib=host_mib) as runtime:
        tensors = [extent.send_to(torch.device(card.device)) for extent in extents]
        while runtime._gpu.tiers.pool.size_bytes:
            runtime._gpu.vtensors.shrink_pool()
        for tensor, extent in zip(tensors, extents, strict=True):
            for start in (0, 4 * MIB - 9, 8 * MIB):
                expected = extent.part(start, start + 2 * MIB).read().to(card.device)
                assert torch.equal(tensor[start : start + 2 * MIB], expected)
        tensors.clear()
    assert runtime._gpu.tiers.file.written_bytes == 0


def test_the_pool_is_for_what_changes_and_gives_way_to_the_host(card):
    with card.tight(48, host_mib=160) as runtime:
        frozen = [card.pattern(seed=seed) for seed in range(14)]
        pool = runtime._gpu.tiers.pool
        assert pool.is_full
        changing = [card.pattern(4) for _ in range(12)]
        for _ in range(3):
            written_bytes = runtime.stats().swap_written_bytes
            with runtime.step():
                for tensor in changing:
                    tensor.neg_()
        assert runtime.stats().swap_written_bytes == written_bytes
        full_bytes, ballast = pool.size_bytes, b"x" * (24 * MIB)
        with runtime.step():
            assert pool.size_bytes < full_bytes
        del ballast
        assert all(torch.equal(t, card.pattern(seed=seed)) for seed, t in enumerate(frozen))
        assert torch.equal(changing[0], -card.pattern(4))


def test_a_full_drive_loses_nothing(card):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with card.tight(48, host_mib=64):
        tensors = []
        resource.setrlimit(resource.RLIMIT_FSIZE, (18 * MIB, resource.RLIM_INFINITY))
        with pytest.raises(snugfit.StorageError, match="File too large"):
            tensors.extend(card.pattern(seed=seed) for seed in range(20))
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert len(tensors) > 3
        assert all(torch.equal(t, card.pattern(seed=seed)) for seed, t in enumerate(tensors))


def test_a_failed_read_is_tried_again(card, monkeypatch):
    def fail(*_):
        raise OSError(5, "")

    with card.tight(48, host_mib=64):
        tensors = [card.pattern(seed=seed) for seed in range(10)]
        with monkeypatch.context() as patch:
            patch.setattr("os.preadv", fail)
            with pytest.raises(snugfit.StorageError, match="Input/output"):
                [tensor.sum() for tensor in tensors]
        for seed, tensor in enumerate(tensors):
            for _ in range(2):  # its second try may have begun while the drive was still failing
                try:
                    assert torch.equal(tensor, card.pattern(seed=seed))
                    break
                except snugfit.StorageError:
                    continue
            else:
                pytest.fail("it is not read again")


@pytest.mark.parametrize("sharing", [True, False], ids=["counted", "uncounted"])
def test_on_shared_memory_one_budget_covers_both_and_steady_steps_write_nothing(
    stand_in_card, sharing
):
    expected = stand_in_card.plain(lambda step, device: train_chain(stand_in_card, step)[0])
    gpu = stand_in_card.open(sharing=sharing)
    with stand_in_card.runtime("auto", host_mib=130, write_limit=0) as runtime:
        outcome, written = train_chain(stand_in_card, runtime.step)
        uncounted_bytes = gpu.usage().peak_reserved_bytes * (not sharing)
        assert kernel_peak_bytes() + uncounted_bytes <= runtime.stats().budget_bytes
    assert outcome == expected
    assert written[0] > 0
    assert written[-1] == 0
    assert runtime.stats().recomputed_ops > 0
    assert runtime._gpu.tiers.pool.size_bytes == 0


def test_on_shared_memory_errors_name_memory(stand_in_card):
    stand_in_card.open(sharing=True)
    with stand_in_card.runtime("auto", host_mib=130, write_limit=0) as runtime:
        with pytest.raises(snugfit.BudgetError, match="Raise memory") as error:
            stand_in_card.pattern(200)
        assert error.value.minimum_bytes > runtime.stats().budget_bytes + 70 * MIB
        state = [stand_in_card.pattern(4) for _ in range(30)]

        def steps():
            for _ in range(12):
                with runtime.step():
                    torch._foreach_neg_(state)

        with pytest.raises(snugfit.BudgetError, match="write limit"):
            steps()
        state.clear()


def test_bad_arguments():
    with pytest.raises(ValueError, match="ambiguous"):
        snugfit.Runtime(gpu_memory="4Gb")
    if not torch.cuda.is_available():
        with pytest.raises(snugfit.SnugfitError, match="needs a CUDA GPU, and torch"):
            snugfit.Runtime(gpu_memory="4GiB").__enter__()
        with snugfit.Runtime() as runtime:
            assert runtime.stats().gpu == ""


def test_the_calls_to_cuda_have_torchs_signatures(monkeypatch):
    """All that can be checked of `Gpu` itself without a GPU."""
    from unittest import mock

    cuda = mock.create_autospec(torch.cuda)
    cuda.default_generators = [None]
    cuda.get_allocator_backend.return_value, cuda.current_device.return_value = "native", 0
    cuda.get_device_properties.return_value.total_memory = 400
    cuda.memory._snapshot.return_value = {"allocator_settings": {"expandable_segments": False}}
    cuda.get_per_process_memory_fraction.return_value = 0.9
    cuda.Event = mock.Mock(return_value=mock.create_autospec(torch.cuda.Event, instance=True))
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    cuda.Stream.return_value.cuda_stream = 0
    gpu = Gpu()
    gpu.copy(gpu.new_stream(), to := torch.zeros(1), torch.ones(1))
    gpu.mark(gpu.compute, timed=True).synchronize()
    gpu.usage(), gpu.large_segments(), gpu.free_bytes(), gpu.release_cache()
    gpu.set_cap(100), gpu.set_cap(None)
    assert to == 1
    fractions = [c.args[0] for c in cuda.set_per_process_memory_fraction.mock_calls]
    assert [int(fraction * 400) for fraction in fractions] == [100, 360]


def test_a_tensor_that_dies_while_it_leaves(card):
    with card.tight() as runtime:
        kept, tensor = card.pattern(), card.pattern(seed=1)
        vtensors, ledger = runtime._gpu.vtensors, runtime._gpu.ledger
        block = ledger.find(tensor.untyped_storage())
        vtensors.split(block.number, 0, 1)
        del tensor
        vtensors.finish([block])
        vtensors.catch_up()
        assert block.number not in ledger.blocks
        assert torch.equal(kept, card.pattern())


def test_ctrl_c_while_the_dead_are_forgotten_leaves_none_in_the_accounts(card):
    with card.tight() as runtime:
        tensors = [card.pattern(seed=seed) for seed in range(2)]
        vtensors, ledger = runtime._gpu.vtensors, runtime._gpu.ledger
        numbers = {ledger.find(tensor.untyped_storage()).number for tensor in tensors}
        del tensors
        with (
            mock.patch.object(vtensors, "_forget", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            vtensors.catch_up()
        card.push_out(runtime)
        assert not numbers & ledger.blocks.keys()
