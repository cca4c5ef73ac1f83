"""`snugfit.load` gives a model that behaves as `from_pretrained`'s, and stays in its file."""

import copy
import functools
import io
import json
import shutil

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.errors import DataError, OptionError
from snugfit.units import MIB
from snugfit.weights import matrix
from snugfit.weights.precision import Precision
from snugfit.weights.tensor import frozen, matrix_of
from support.budgets import digest, kernel_peak_bytes, kernel_written_bytes, runtime_with_room
from support.processes import in_child

UP = "model.layers.1.mlp.up_proj.weight"


def ids(rows=2, length=20):
    return torch.randint(300, (rows, length), generator=torch.Generator().manual_seed(0))


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def with_lora(network):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(network, config).eval()


def is_in_file(network):
    weights = [w for w in network.parameters() if w.ndim == 2 and not w.requires_grad]
    return bool(weights) and all(map(matrix_of, weights))


def assert_alike(network, expected):
    torch.testing.assert_close(network(ids()).logits, expected(ids()).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_and_gradients_from_shards_and_slabs(tiny, tmp_path, name, dtype):
    matrix._MAX_SLAB_BYTES, matrix._MAX_WHOLE_ROWS, matrix.SLAB_ROWS = 3000, 200, 128
    plain(tiny / name).to(dtype).save_pretrained(tmp_path, max_shard_size="20KB")
    ours, theirs = (
        with_lora(snugfit.load(tmp_path, precision="float32")),
        with_lora(plain(tmp_path)),
    )
    assert_alike(ours, theirs)
    for network in (ours, theirs):
        network(ids(), labels=ids()).loss.backward()
    torch.testing.assert_close(*([w.grad for w in n.parameters()] for n in (ours, theirs)))
    assert torch.equal(*(n.generate(ids(1), max_new_tokens=5) for n in (ours, theirs)))
    assert is_in_file(ours)


def test_trainer_with_checkpointing_and_autocast(tiny, tmp_path):
    network = with_lora(snugfit.load(tiny / "llama"))
    settings = {"use_cpu": True, "bf16": True, "gradient_checkpointing": True, "max_steps": 12}
    settings |= {"learning_rate": 0.01, "save_steps": 6, "report_to": [], "disable_tqdm": True}
    rows = [{"input_ids": row, "labels": row} for row in ids(4)]
    before = network(ids(4), labels=ids(4)).loss
    arguments = transformers.TrainingArguments(tmp_path, **settings)
    transformers.Trainer(network, arguments, train_dataset=rows).train()
    assert is_in_file(network)
    again = snugfit.load(tmp_path / "checkpoint-12")
    assert again(ids(4), labels=ids(4)).loss < 0.8 * before
    assert again.precision == network.precision != "auto"


@pytest.mark.parametrize("has_budget", [False, True])
def test_whatever_else_is_done_to_a_weight(tiny, tmp_path, has_budget):
    """Each use that needs memory widens it, and gives what plain PyTorch does."""

    def write_to_a_view(network):
        network.get_parameter(UP).data[3] = 0

    def train_all(network):
        optimizer = torch.optim.SGD(network.requires_grad_().parameters(), 0.1)
        network(ids(), labels=ids()).loss.backward()
        optimizer.step()

    def save_merged(network):
        with_lora(network).merge_and_unload().save_pretrained(tmp_path)
        return plain(tmp_path)

    def pickle(network):
        torch.save(network.state_dict(), file := io.BytesIO())
        other = plain(tiny / "gemma2" if network.config.model_type == "gemma2" else tiny / "llama")
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return other

    def change_a_copy(network):
        copy.deepcopy(network).get_parameter(UP).data.zero_()

    def resize(network):
        network.resize_token_embeddings(304, mean_resizing=False)

    def convert(network):
        network.half().float()

    if has_budget:
        snugfit.Runtime().__enter__()
    for change in (write_to_a_view, train_all, save_merged, pickle, change_a_copy, resize, convert):
        for name in ("llama", "gemma2"):
            networks = [snugfit.load(tiny / name, precision="float32"), plain(tiny / name)]
            for at, network in enumerate(networks):
                torch.manual_seed(0)
                networks[at] = change(network) or network
            assert_alike(*networks)
    network = snugfit.load(tiny / "gemma2")
    pickle(network), repr(network.state_dict()), network.lm_head.weight.sum(), network.float()
    assert is_in_file(network)
    assert is_in_file(copy.deepcopy(network))


def test_rows_and_transposes_stay_in_the_file_until_they_are_written(tiny):
    """Losses such as TRL's go through the head in parts."""
    views = st.sampled_from(
        [
            lambda w: w[3:-2] if len(w) > 32 else w[:, 1:],
            lambda w: w[-40:999] if len(w) > 32 else w,
            lambda w: w.t(),
            lambda w: w.T,
            lambda w: w.transpose(-1, 0).detach(),
            lambda w: w.transpose(1, 1).permute(0, 1),
        ]
    )
    values = plain(tiny / "llama").lm_head.weight.detach()
    stored = matrix_of(snugfit.load(tiny / "llama").lm_head.weight)

    @given(st.lists(views, max_size=2))
    def check(steps):
        wholes = frozen(stored, Precision.FLOAT32), values.clone()
        ours, theirs = (functools.reduce(lambda w, step: step(w), steps, w) for w in wholes)
        inputs = torch.randn(6, len(theirs))
        for use in (
            lambda w: w + 0,
            lambda w: w.clone().bfloat16(),
            lambda w: inputs @ w,
            lambda w: torch.mm(inputs, w, out=torch.empty(0)),
            lambda w: torch.ones(6, w.shape[1]).addmm_(inputs, w),
            lambda w: torch.addmm(torch.ones(1), inputs, w, alpha=2),
        ):
            torch.testing.assert_close(use(ours), use(theirs), rtol=1e-4, atol=1e-4)
        assert matrix_of(wholes[0])
        assert torch.equal(ours.mul_(2), theirs.mul_(2))
        assert torch.equal(*wholes)

    check()


def test_bad_calls_raise_errors(tiny):
    with pytest.raises(OptionError, match="int8"):
        snugfit.load(tiny / "llama", precision="int4")
    network = snugfit.load(tiny / "llama")
    with pytest.raises(IndexError):
        network(torch.tensor([[300]]))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        network.lm_head(torch.ones(5, 31))


@pytest.mark.parametrize("is_nested", [False, True])
def test_four_bits_as_bitsandbytes_stores_them(tiny, tmp_path, is_nested):
    """A block of 64 runs over two of these rows, and the first of two codes is the high nibble."""
    matrix._MAX_SLAB_BYTES = 300
    folder, expected = shutil.copytree(tiny / "llama", tmp_path / "a"), plain(tiny / "llama")
    state = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    codes, table = torch.randint(16, (32, 64)), torch.linspace(-1, 1, 16) ** 3
    scales = torch.rand(32)
    parts, fields = {"absmax": scales}, {"shape": [64, 32], "blocksize": 64}
    if is_nested:
        inner, outer, steps = torch.randint(256, (32,)), torch.rand(8), torch.randn(256)
        scales = steps[inner] * outer.repeat_interleave(4) + 0.25
        parts = {"absmax": inner.byte(), "nested_absmax": outer, "nested_quant_map": steps}
        fields |= {"nested_blocksize": 4, "nested_offset": 0.25}
    parts["quant_state.bitsandbytes__nf4"] = torch.tensor([*json.dumps(fields).encode()]).byte()
    state |= {f"{UP}.{key}": value for key, value in (parts | {"quant_map": table}).items()}
    state[UP] = (codes.view(-1, 2) @ torch.tensor([[16], [1]])).byte()
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    quantization = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config = json.loads((folder / "config.json").read_text()) | {
        "quantization_config": quantization
    }
    (folder / "config.json").write_text(json.dumps(config))

    expected.get_parameter(UP).data = (table[codes] * scales[:, None]).view(64, 32)
    network = snugfit.load(folder, precision="float32")
    assert torch.equal(network.get_parameter(UP), expected.get_parameter(UP))
    assert_alike(network, expected)
    save_file(state | {f"{UP}.absmax": parts["absmax"][1:]}, folder / "model.safetensors")
    with pytest.raises(DataError, match=r"not as bitsandbytes saves it.*absmax has"):
        snugfit.load(folder)


def test_weights_of_twice_the_room_train_with_the_same_bits_and_no_writes(drive_path):
    def make():
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
        config = transformers.LlamaConfig(**sizes, num_attention_heads=8, vocab_size=40_000)
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(drive_path)

    def train(step):
        network, written = with_lora(snugfit.load(drive_path)), []
        optimizer = torch.optim.SGD([w for w in network.parameters() if w.requires_grad], 0.1)
        for _ in range(4):
            with step():
                network.model.model(ids(2, 64), use_cache=False)[0].square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            written.append(kernel_written_bytes())
        return digest(*optimizer.param_groups[0]["params"]), written[-1] - written[1]

    in_child(make)
    expected, _ = in_child(train, torch.enable_grad)
    with_lora(snugfit.load(drive_path))  # for its imports
    with runtime_with_room(80, write_limit="auto") as runtime:
        assert train(runtime.step) == (expected, 0)
    stats = runtime.stats()
    assert kernel_peak_bytes() <= stats.budget_bytes
    assert stats.recomputed_ops > 0
    assert stats.reread_bytes > 4 * 96 * MIB
    assert stats.swap_written_bytes < 16 * MIB
