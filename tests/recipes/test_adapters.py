"""Adapters and models of other kinds than the usual, through training and export."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from snugfit.errors import OptionError
from snugfit.recipes import exporting, using
from snugfit.recipes.host import Host
from snugfit.recipes.job import Lora, Source
from snugfit.weights.precision import Precision
from support.jobs import run
from support.tiny_models import write_chats

IDS = torch.arange(20)[None]


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kind",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["up_proj"], "use_dora": True},
    ],
)
def test_an_adapter_on_tied_weights_is_trained_further_and_merged(tiny, tmp_path, kind):
    config = peft.LoraConfig(init_lora_weights=False, **kind)
    peft.get_peft_model(plain(tiny / "gemma2"), config).save_pretrained(tmp_path / "adapter")
    run(tmp_path / "adapter", write_chats(tmp_path / "a.jsonl"), tmp_path / "run", max_steps=2)
    exporting.export(Source(str(tmp_path / "run")), tmp_path / "merged", "float32", Host())
    trained = peft.PeftModel.from_pretrained(plain(tiny / "gemma2"), tmp_path / "run/model")
    torch.testing.assert_close(plain(tmp_path / "merged")(IDS).logits, trained(IDS).logits)


def test_an_export_has_the_models_own_code(tiny, tmp_path):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(tmp_path / "modules")
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    code = "import transformers\nclass OwnForCausalLM(transformers.LlamaForCausalLM): pass\n"
    (folder / "own.py").write_text(code)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
    (folder / "config.json").write_text(json.dumps(config))
    exporting.export(Source(str(folder), True), tmp_path / "out", "float32", Host())
    assert type(plain(tmp_path / "out", trust_remote_code=True)).__name__ == "OwnForCausalLM"


def test_a_model_that_was_trained_in_full_is_used_in_float32(tiny, tmp_path):
    run(tiny / "llama", write_chats(tmp_path / "a.jsonl"), tmp_path, max_steps=1, full=True)
    assert using.load_trained(Source(str(tmp_path)), Host()).precision is Precision.FLOAT32


def test_targets_that_peft_refuses(tiny, tmp_path):
    lora = Lora(targets=("layers.9.q_proj",))
    with pytest.raises(OptionError, match=r"LoRA cannot be added.*among.*q_proj"):
        run(tiny / "llama", write_chats(tmp_path / "a.jsonl"), tmp_path, lora=lora)
