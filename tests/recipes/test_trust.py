"""No code or pickle of a model's runs, unless that is asked for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from snugfit.errors import DataError
from snugfit.recipes.job import Source
from snugfit.recipes.models.failures import explaining
from snugfit.recipes.models.language import LanguageModel
from support.jobs import run
from support.tiny_models import write_chats

_CODE = """
import pathlib, transformers
pathlib.Path({!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.mark.parametrize("is_adapter", [False, True])
def test_pickled_weights(tiny, tmp_path, is_adapter):
    if is_adapter:
        run(tiny / "llama", write_chats(tmp_path / "a.jsonl"), tmp_path, max_steps=1)
    else:
        shutil.copytree(tiny / "llama", tmp_path / "model")
    [path] = (folder := tmp_path / "model").glob("*.safetensors")
    torch.save(
        load_file(path), folder / ("adapter_model.bin" if is_adapter else "pytorch_model.bin")
    )
    path.unlink()
    with pytest.raises(DataError, match="--allow-pickle"):
        LanguageModel(Source(str(folder)))
    assert LanguageModel(Source(str(folder), allow_pickle=True)).has_adapter == is_adapter


def test_a_models_own_code(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    folder, mark = shutil.copytree(tiny / "llama", tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(_CODE.format(str(mark)))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(DataError, match="--trust-remote-code"):
        LanguageModel(Source(str(folder)))
    assert not mark.exists()
    LanguageModel(Source(str(folder), trust_remote_code=True))
    assert mark.exists()


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_file_is_no_crash(tiny, tmp_path, file):
    folder = shutil.copytree(tiny / "llama", tmp_path / "model")
    for content in (b"", b"[]", b'{"a": 1}', (folder / file).read_bytes()[:-9]):
        (folder / file).write_bytes(content)
        with pytest.raises(DataError, match=str(folder)):
            LanguageModel(Source(str(folder)))


def test_a_librarys_reason_keeps_its_advice():
    reason = "\nIt needs timm. You can install it with pip:\n`pip install timm`.\n\nA long list"
    with (
        pytest.raises(DataError, match=r"pip: `pip install timm`\.$"),
        explaining(Source("a"), "one"),
    ):
        raise ImportError(reason)
