"""Weights that would load as garbage are refused, by whatever loads them."""

import json
import shutil
import types

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from snugfit.data.tasks import Labelling
from snugfit.errors import DataError
from snugfit.recipes import exporting, using
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from snugfit.recipes.models.images import ImageClassifier
from snugfit.recipes.models.language import LanguageModel
from snugfit.recipes.models.loading import head_settings
from snugfit.recipes.models.texts import TextClassifier
from snugfit.weights.precision import Precision
from support.jobs import run
from support.tiny_models import write_chats

UP = "model.layers.1.mlp.up_proj.weight"


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_weights(folder, key, change):
    [path] = folder.glob("*.safetensors")
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    if (changed := change(state.pop(key, None))) is not None:
        state[key] = changed.contiguous()
    save_file(state, path, {"format": "pt"})


THREE_CLASSES = types.SimpleNamespace(
    labelling=Labelling.CLASSES, classes=("a", "b", "c"), has_pairs=False, pixel_range=None
)


def load(folder, name="llama", **source):
    if name == "resnet":
        return ImageClassifier(Source(str(folder)), THREE_CLASSES, Host().make_room)
    if name == "bert":
        return TextClassifier(Source(str(folder)), THREE_CLASSES)
    return LanguageModel(Source(str(folder), **source), None, Precision.FLOAT32)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "with bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, "with bitsandbytes"),
        ({"quantization_config": {"quant_method": "unheard-of"}}, "with unheard-of"),
        ({"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "with fp8"),
        ({"compression_config": {"format": "pack-quantized"}}, "compression_config"),
        ({"quantization": {"bits": 4}}, "the quantization in"),
    ],
)
def test_a_quantized_model(tiny, tmp_path, fields, said):
    for name in ("llama", "bert", "resnet"):
        edit_json(shutil.copytree(tiny / name, tmp_path / name) / "config.json", **fields)
        with pytest.raises(DataError, match=f"is quantized.*{said}.*made from"):
            load(tmp_path / name, name)
        with pytest.raises(DataError, match="is quantized"):
            using.load_trained(Source(str(tmp_path / name)), Host())


def test_an_adapter_and_its_base(tiny, tmp_path):
    base = shutil.copytree(tiny / "llama", tmp_path / "base")
    run(base, write_chats(tmp_path / "a.jsonl"), tmp_path, max_steps=1)
    key = f"base_model.model.{UP.replace('weight', 'lora_B.weight')}"
    for number, (name, change, said) in enumerate(
        [
            (key, lambda _: None, "missing adapter keys.*up_proj.lora_B"),
            (key, lambda tensor: tensor.to(torch.int8), "as I8"),
            (key, lambda tensor: tensor[1:], "size mismatch"),
        ]
    ):
        edit_weights(
            copy := shutil.copytree(tmp_path / "model", tmp_path / str(number)), name, change
        )
        with pytest.raises(DataError, match=said):
            load(copy)
    edit_json(base / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(DataError, match="base is quantized with gptq"):
        exporting.export(Source(str(tmp_path)), tmp_path / "merged", "float32", Host())


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama", UP),
        ("llama", "lm_head.weight"),
        ("bert", "encoder.layer.0.output.dense.bias"),
        ("resnet", "resnet.embedder.embedder.convolution.weight"),
    ],
)
def test_one_weight_that_is_wrong(tiny, tmp_path, name, key):
    changes = {
        "has no weights for": lambda _: None,
        "do not fit": lambda tensor: tensor[:3],  # as many as there are classes
        "as I8": lambda tensor: tensor.to(torch.int8),
        "as U8": lambda tensor: tensor.to(torch.uint8),
        "as F8_E4M3": lambda tensor: tensor.to(torch.float8_e4m3fn),
    }
    for said, change in changes.items():
        edit_weights(
            folder := shutil.copytree(tiny / name, tmp_path / "a", dirs_exist_ok=True), key, change
        )
        with pytest.raises(DataError, match=said) as refusal:
            load(folder, name)
        assert key in str(refusal.value)


def test_half_precision_masks_and_an_empty_quantization_load(tiny, tmp_path):
    folder = shutil.copytree(tiny / "gpt2", tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=None)
    edit_weights(folder, "transformer.h.0.attn.bias", lambda _: torch.ones(1, 1, 9, 9).byte())
    edit_weights(folder, "transformer.wpe.weight", lambda tensor: tensor.bfloat16())
    expected = load_file(folder / "model.safetensors")["transformer.wpe.weight"].float()
    assert torch.equal(load(folder).network.transformer.wpe.weight, expected)


def test_a_timm_model_gets_the_classes():
    stored = {"architecture": "resnet18", "num_classes": 1000}
    config = transformers.TimmWrapperConfig.from_dict(
        stored, **head_settings(["a", "b", "c"], "single_label_classification")
    )
    assert config.id2label == {0: "a", 1: "b", 2: "c"}


def test_shards_and_pickles(tiny, tmp_path):
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    state = load_file(tiny / "llama/model.safetensors")
    (folder / "model.safetensors").unlink()
    with pytest.raises(DataError, match=r"has no model\.safetensors"):
        load(folder)
    torch.save(state | {UP: state[UP].to(torch.int8)}, folder / "pytorch_model.bin")
    with pytest.raises(DataError, match="as int8"):
        load(folder, allow_pickle=True)

    network = transformers.AutoModelForCausalLM.from_pretrained(tiny / "llama")
    network.save_pretrained(folder, max_shard_size="50KB")
    assert torch.equal(load(folder).network.state_dict()[UP], state[UP])
    whole = (shard := max(folder.glob("model-*"))).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content, said in ((whole[:-1], "is cut short"), (pointer, "is only a Git LFS pointer")):
        shard.write_bytes(content)
        with pytest.raises(DataError, match=f"{shard.name} {said}"):
            load(folder)
    shard.unlink()
    with pytest.raises(DataError, match=f"lacks {shard.name}"):
        load(folder)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_json_file_that_is_cut_short_is_named(tiny, tmp_path, file):
    path = shutil.copytree(tiny / "llama", tmp_path / "model") / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=f"{file} is cut short"):
        load(path.parent)
