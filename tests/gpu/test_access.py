"""However a tensor that has left the GPU is reached, it has the right bytes."""

import copy
import io
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import snugfit
from support.budgets import digest
from support.cards import call, is_away


def saved_and_loaded(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    buffer.seek(0)
    return torch.load(buffer)


def on_a_thread(tensor):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(digest, tensor).result()


def by_a_custom_operator(tensor):
    @torch.library.custom_op("test::doubled", mutates_args=())
    def doubled(value: torch.Tensor) -> torch.Tensor:
        assert not is_away(value)
        return value * 2

    return digest(doubled(tensor))


def as_sparse(tensor):
    places = torch.arange(len(tensor), device=tensor.device)[None]
    return torch.sparse_coo_tensor(places, tensor, check_invariants=False)


READERS = {
    "views": lambda t: digest(t.view(512, -1).t()[3:, ::2], t[5].expand(9), t.unfold(0, 4, 999)),
    "as_strided": lambda t: digest(t.as_strided((99,), (77,), 5)),
    "set_": lambda t: digest(t.new_empty(0).set_(t.untyped_storage())),
    "tolist": lambda t: t[::1000].tolist(),
    "printing": repr,
    "deepcopy": lambda t: digest(copy.deepcopy(t)),
    "pickle": lambda t: digest(pickle.loads(pickle.dumps(t))),
    "torch.save": lambda t: digest(saved_and_loaded(t)),
    "storage": lambda t: (len(t.untyped_storage()), t.untyped_storage()[-7]),
    "dlpack": lambda t: digest(torch.from_dlpack(t)),
    "another thread": on_a_thread,
    "a custom operator": by_a_custom_operator,
    "torch.func": lambda t: digest(torch.func.grad(lambda x: x.sin().sum())(t)),
    "resize_": lambda t: digest(t.resize_(len(t) * 2)[: len(t) // 2]),
}


def test_readers(card):
    def work(step, device):
        return {name: read(card.pattern(2)) for name, read in READERS.items()}

    expected = card.plain(work)
    with card.tight(72) as runtime:
        for name, read in READERS.items():
            tensor = card.pattern(2)
            card.push_out(runtime, tensor)
            assert read(tensor) == expected[name], name


def test_views_ties_and_versions_never_notice(card):
    with card.tight() as runtime:
        weight = nn.Parameter(card.pattern())
        tied, saved = weight.data[7::3], weight * 2
        loss, version = saved.sin().sum(), weight._version
        card.push_out(runtime, weight, saved)
        moved_bytes = runtime.stats().gpu_moved_bytes
        assert weight.view(8, -1).t()[2:].shape[1] == 8
        assert runtime.stats().gpu_moved_bytes == moved_bytes  # a view needs no bytes
        with pytest.raises(RuntimeError, match="out of bounds"):
            weight.as_strided((len(weight) + 1,), (1,))
        tied.zero_()
        assert weight[10] == 0
        assert weight._version == version
        saved.add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_unchanged_tensor_leaves_again_for_free(card):
    with card.tight() as runtime:
        tensor = card.pattern()
        card.push_out(runtime, tensor)
        vtensors, block = runtime._gpu.vtensors, runtime._gpu.ledger.find(tensor.untyped_storage())
        for use, expected_bytes in ((torch.sum, 0), (torch.Tensor.neg_, tensor.nbytes)):
            use(tensor)
            sent_bytes = vtensors.tiers.sent_bytes
            vtensors.take_out([block])
            assert vtensors.tiers.sent_bytes - sent_bytes == expected_bytes
        assert torch.equal(tensor, -card.pattern())


def test_what_has_given_its_address_away_stays_where_it_is(card):
    with card.tight(80) as runtime:
        by_address, by_stream, other = (card.pattern(seed=seed) for seed in range(3))
        card.push_out(runtime, by_address, by_stream)
        address = by_address.data_ptr()
        with card.gpu.on(card.gpu.new_stream()):
            by_stream.sum().item()
        card.push_out(runtime, other)
        assert by_address.data_ptr() == address
        assert not is_away(by_stream)
        assert torch.equal(by_address, card.pattern(seed=0))


GIVERS = {
    "imported before the block": to_dlpack,
    "torch.to_dlpack": lambda tensor: torch.to_dlpack(tensor),
    "__dlpack__": lambda tensor: tensor.__dlpack__(),
    "const_data_ptr": lambda tensor: getattr(tensor, "const_data_ptr", tensor.data_ptr)(),
}


@pytest.mark.parametrize("giver", GIVERS)
def test_every_way_to_an_address_keeps_it_valid(card, giver):
    with card.tight() as runtime:
        tensor = card.pattern(2)
        card.push_out(runtime, tensor)
        given = GIVERS[giver](tensor)
        card.push_out(runtime)
        assert not is_away(tensor)
        if isinstance(given, int):
            assert given == tensor.data_ptr()
        else:
            assert torch.equal(torch.from_dlpack(given), card.pattern(2))
    assert torch.equal(torch.from_dlpack(to_dlpack(tensor)), tensor)


def test_a_sparse_tensors_values(card):
    with card.tight() as runtime:
        values = card.pattern(2)
        sparse, expected = as_sparse(values), digest(values)
        card.push_out(runtime, values)
        assert digest(sparse.to_dense()) == expected


@pytest.mark.parametrize("way", ["torch.save", "safetensors", "snapshots"])
def test_saving_more_than_the_budget(card, tmp_path, way):
    """Tensors come to lie at one address in turn, and must not be taken for tied."""
    if way == "safetensors" and card.library:
        pytest.skip("it would not copy these to the CPU, where they are already")
    path = tmp_path / "state"
    with card.tight(48):
        state = {str(seed): card.pattern(4, seed) for seed in range(14)}
        if way == "snapshots":
            with snugfit.Snapshots(path) as snapshots:
                snapshots.save(1, state, background=True)
                for tensor in state.values():
                    tensor.zero_()
                assert snapshots.restore(state) == 1
        elif way == "safetensors":
            safetensors.torch.save_file(state, path)
            state = safetensors.torch.load_file(path)
        else:
            torch.save(state, path)
            state = torch.load(path, mmap=True)
        for seed in range(14):
            assert torch.equal(state[str(seed)].to(card.device), card.pattern(4, seed))


def test_savers_find_ties_and_fix_no_tensor_on_the_gpu(card):
    with card.tight(48) as runtime:
        state = {str(seed): card.pattern(4, seed) for seed in range(14)}
        state["tied"] = state["0"].view(2, -1)
        assert safetensors.torch._remove_duplicate_names(state) == {"0": ["tied"]}
        assert all(runtime._gpu.ledger.find(t.untyped_storage()) for t in state.values())


def test_a_kernel_written_in_python_fixes_no_tensor_on_the_gpu(card):
    """torch has some for CUDA, which hand addresses to Triton."""

    def double(tensor):
        result = tensor * 2
        assert result.data_ptr() != tensor.data_ptr()
        return result

    with card.tight() as runtime:
        tensor = card.pattern(2)
        card.push_out(runtime, tensor, call("double", double, tensor))


def test_a_write_that_the_schema_does_not_declare_is_kept(card):
    def work(step, device, between=lambda: None):
        mean, variance = (torch.ones(2**16, device=device) for _ in range(2))
        for seed in range(2):
            batch = card.pattern(1, seed).view(4, -1)
            nn.functional.batch_norm(batch, mean, variance, training=True)
            between()
        return digest(mean, variance)

    expected = card.plain(work)
    with card.tight() as runtime:
        assert work(None, card.device, lambda: card.push_out(runtime)) == expected


def test_autocast_finds_the_copy_that_it_has_cached(card):
    def work(step, device, between=lambda: None):
        weight = card.pattern(1).view(512, -1).clone().requires_grad_()
        value = torch.ones(8, 512, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16):
            for _ in range(2):
                value = torch.mm(value, weight)
                between()
        value.sum().backward()
        return digest(weight.grad)

    expected = card.plain(work)
    with card.tight() as runtime:
        assert work(None, card.device, lambda: card.push_out(runtime)) == expected


def test_operators_on_lists(card):
    with card.tight() as runtime:
        images = [card.pattern(3, seed).view(4, 3, 256, -1).transpose(1, 3) for seed in range(3)]
        powers = [torch.empty_like(image) for image in images]
        expected = digest(*torch._foreach_pow(2.0, [-image for image in images]))
        card.push_out(runtime, *images)
        torch._foreach_mul_(images, 1.0)
        torch.ops.aten._foreach_neg.out(images, out=powers)
        assert digest(*torch._foreach_pow(2.0, powers)) == expected


def test_zeros_that_have_no_memory(card):
    with card.tight() as runtime:
        zeros, tensor = torch._efficientzerotensor(2**19, device=card.device), card.pattern(2)
        card.push_out(runtime, tensor)
        assert torch.equal(tensor + zeros, tensor)


def test_after_the_block_everything_is_back_and_plain(card):
    methods = torch.Tensor.data_ptr, torch.UntypedStorage.nbytes
    with card.tight() as runtime:
        tensors = [card.pattern(seed=seed) for seed in range(6)]
    assert not any(map(is_away, tensors))
    assert (torch.Tensor.data_ptr, torch.UntypedStorage.nbytes) == methods
    assert runtime.stats().gpu_peak_bytes <= runtime.stats().gpu_budget_bytes
    with card.runtime(64):
        assert all(torch.equal(t, card.pattern(seed=seed)) for seed, t in enumerate(tensors))


def test_tensors_that_the_card_cannot_hold_stay_valid_after_the_block(stand_in_card):
    stand_in_card.open(total_mib=80)
    with pytest.warns(UserWarning, match="goes on moving them"), stand_in_card.tight():
        tensors = [stand_in_card.pattern(seed=seed) for seed in range(9)]
    for seed, tensor in enumerate(tensors):
        assert torch.equal(tensor, stand_in_card.pattern(seed=seed))
    with pytest.raises(snugfit.SnugfitError, match="still do not fit"), stand_in_card.runtime(64):
        pass
    del tensors[2:]
    with stand_in_card.runtime(64):
        assert torch.equal(tensors[0], stand_in_card.pattern())


def test_a_fork_does_not_wait_for_a_thread_that_it_lacks(card):
    with card.runtime(64) as runtime, ThreadPoolExecutor(1) as other:
        lock = runtime._gpu._gate.lock
        other.submit(lock.acquire).result()
        if (child := os.fork()) == 0:
            signal.alarm(10)
            os._exit(int(torch.ones(3).numpy().sum()))
        other.submit(lock.release).result()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
