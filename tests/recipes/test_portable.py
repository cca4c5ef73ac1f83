"""An export has its settings where Ollama reads them, and is the same model in transformers."""

import json
import shutil

import pytest
import torch
import transformers

from snugfit.recipes import exporting
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from support.tiny_models import CHATML, tokenizer

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 300}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"initializer_range": 0.3}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 8}
LINEAR = {"rope_type": "linear", "factor": 2.0}
GEMMA_3 = {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}


def export(tmp_path, kind, template=CHATML, **settings):
    kind(kind.config_class(**SIZES, **settings)).save_pretrained(tmp_path / "model")
    tokenizer(template).save_pretrained(tmp_path / "model")
    exporting.export(Source(str(tmp_path / "model")), tmp_path / "out", "float32", Host())
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("kind", "older", "more"),
    [
        ("Llama", {"rope_theta": 123.0}, {}),
        ("Llama", {"rope_theta": 123.0, "rope_scaling": LLAMA_3}, {}),
        ("Phi", {"rope_theta": 9.0, "rope_scaling": LINEAR, "partial_rotary_factor": 0.25}, {}),
        (
            "Gemma3",
            {"rope_theta": 9.0, "rope_scaling": LINEAR, "rope_local_base_freq": 5.0},
            GEMMA_3,
        ),
    ],
)
def test_rotary_settings(tmp_path, kind, older, more):
    kind = getattr(transformers, f"{kind}ForCausalLM")
    out = export(tmp_path, kind, **json.loads(json.dumps(older)), **more)
    config = json.loads((out / "config.json").read_text())
    scaling = config.get("rope_scaling")
    if scaling:
        assert scaling.pop("type") == scaling["rope_type"]
    assert {key: config.get(key) for key in (*older, "rope_scaling")} == {
        "rope_scaling": None
    } | older

    ids = torch.arange(40)[None]
    expected = kind.from_pretrained(tmp_path / "model")(ids).logits
    assert torch.equal(kind.from_pretrained(out)(ids).logits, expected)
    del config["rope_parameters"]  # which older readers do not know
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(kind.from_pretrained(out)(ids).logits, expected)


@pytest.mark.parametrize("template", [CHATML, {"default": CHATML, "tool_use": "é"}, None], ids=type)
def test_chat_templates(tmp_path, template):
    out = export(tmp_path, transformers.LlamaForCausalLM, template)
    stored = json.loads((out / "tokenizer_config.json").read_text()).get("chat_template")
    if isinstance(template, dict):
        stored = {each["name"]: each["template"] for each in stored}
    assert stored == template == transformers.AutoTokenizer.from_pretrained(out).chat_template


def test_a_sentencepiece_tokenizer_keeps_its_file_and_its_first_token(tiny, tmp_path):
    """transformers reads only tokenizer.json, where there is one."""
    model = shutil.copytree(tiny / "llama", tmp_path / "model")
    vocabulary = {token: n for n, token in enumerate(("<unk>", "<s>", "</s>", "▁", "a"))}
    transformers.LlamaTokenizer(vocabulary, [], add_bos_token=True).save_pretrained(model)
    (model / "tokenizer.model").write_bytes(b"pieces")
    exporting.export(Source(str(model)), out := tmp_path / "out", "float32", Host())
    assert (out / "tokenizer.model").read_bytes() == b"pieces"
    assert json.loads((out / "tokenizer_config.json").read_text())["add_bos_token"] is True
    assert transformers.AutoTokenizer.from_pretrained(out)("a").input_ids == [1, 3, 4]
