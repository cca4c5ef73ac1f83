"""GGUF files in and out. llama.cpp must find the same tokens and logits in them as we do."""

import json
import struct

import gguf
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import snugfit
from snugfit.errors import DataError, OptionError
from snugfit.recipes import exporting
from snugfit.recipes.host import Host
from snugfit.recipes.job import Source
from snugfit.weights.gguf import vocabulary
from snugfit.weights.gguf.header import read_header
from support.jobs import run
from support.tiny_models import CHATML, WORDS, tokenizer, write_chats

TEXT = "<|start|>user\nIt's 12345 plum  pears, Ωk?\n\n  fig<|end|>\n saw"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
SLIDING = {"sliding_window": 8, "head_dim": 32, "query_pre_attn_scalar": 20}

FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "llama-3": {"rope_parameters": LLAMA_3 | {"original_max_position_embeddings": 32}},
    "mistral": {"head_dim": 32},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 32},
    "gemma2": SLIDING | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 1e4},
    "gemma3_text": SLIDING | {"num_hidden_layers": 6},
    "phi": {},
    "phi3": {},
    "phi3-long": {
        "rope_parameters": LONG | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": 512,
    },
}


def pieces_tokenizer():
    """As one that has come from SentencePiece."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, show_progress=False)
    core.train_from_iterator(list(WORDS.values()), trainer)
    model = json.loads(core.to_str())["model"]
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    return transformers.LlamaTokenizer(
        vocab={text: at for at, text in enumerate(texts)},
        merges=list(map(tuple, model["merges"])),
        extra_special_tokens=["<|start|>", "<|end|>"],
        add_bos_token=True,
        legacy=True,
        chat_template="{{ bos_token }}" + CHATML,
    )


def make(folder, name, **fields):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 320}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
    sizes |= {"initializer_range": 0.1, "pad_token_id": None, "eos_token_id": 1}
    fields = sizes | FAMILIES.get(name, {}) | fields
    config = transformers.AutoConfig.for_model(name.partition("-")[0], **fields)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    for weight in network.parameters():
        weight.data += torch.randn_like(weight) * 0.2 * (weight.ndim == 1)
    network.save_pretrained(folder)
    by_pieces = name.startswith(("mistral", "gemma", "phi3"))
    (pieces_tokenizer() if by_pieces else tokenizer()).save_pretrained(folder)
    return network


def export(model, out, dtype=None, adapter_only=False):
    exporting.export_gguf(Source(str(model)), out, dtype, Host(), adapter_only=adapter_only)
    return out


@torch.no_grad()
def logits_of(network, tokens):
    return network(torch.tensor([tokens])).logits[0]


def assert_close(logits, expected, share):
    assert (torch.as_tensor(logits) - expected).norm() < share * expected.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_in_and_out(llama_cpp, tmp_path, name):
    network = make(tmp_path / name, name)
    file = export(tmp_path / name, tmp_path / "a.gguf", "float32")
    tokens, logits = llama_cpp.run(TEXT, file)
    assert snugfit.load_tokenizer(file)(TEXT).input_ids == tokens
    assert snugfit.load_tokenizer(file).chat_template.endswith(CHATML)
    assert_close(logits, expected := logits_of(network, tokens), 2e-3)
    assert_close(logits_of(snugfit.load(file, precision="float32"), tokens), expected, 1e-5)

    exporting.export(Source(str(file)), tmp_path / "back", "float32", Host())
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")
    assert_close(logits_of(back, tokens), expected, 1e-5)


@pytest.mark.parametrize(("name", "kind"), [("llama", "Q4_K_M"), ("gemma2", "Q8_0")])
def test_what_is_learned_on_a_quantized_file_reaches_llama_cpp(llama_cpp, tmp_path, name, kind):
    make(tmp_path / "model", name, hidden_size=256, intermediate_size=256, initializer_range=0.03)
    base = llama_cpp.quantize(export(tmp_path / "model", tmp_path / "a.gguf", "float16"), kind)
    run(base, write_chats(tmp_path / "a.jsonl"), tmp_path / "run", max_steps=30, learning_rate=3e-3)
    merged = export(tmp_path / "run", tmp_path / "merged") / "model.gguf"
    adapter = export(tmp_path / "run", tmp_path / "lora.gguf", adapter_only=True)

    trained, own = snugfit.load(tmp_path / "run", precision="float32"), snugfit.load_tokenizer(base)
    question = "<|start|>user\n pear plum<|end|>\n<|start|>assistant\n"
    asked = len(own(question).input_ids)
    for files in ((merged,), (base, adapter)):
        tokens, logits = llama_cpp.run(question + "fig axe<|end|>", *files)
        assert logits.argmax(1)[asked - 1 : -1].tolist() == tokens[asked:]
        assert_close(logits, logits_of(trained, tokens), 0.05)
    before, after = (read_header(file).tensors["token_embd.weight"] for file in (base, merged))
    assert torch.equal(before.extent.read(), after.extent.read())
    assert (merged.parent / "Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE ")


def test_a_small_update_is_not_rounded_away(tmp_path):
    make(tmp_path / "model", "llama")
    base = export(tmp_path / "model", tmp_path / "a.gguf", "q8_0")
    run(base, write_chats(tmp_path / "a.jsonl"), tmp_path / "run", max_steps=2)
    key = "model.layers.1.self_attn.k_proj.weight"
    before = snugfit.load(base).get_parameter(key) + 0
    update = snugfit.load(tmp_path / "run").merge_and_unload().get_parameter(key) - before

    def kept(dtype):
        after = snugfit.load(export(tmp_path / "run", tmp_path / str(dtype), dtype))
        return ((after.get_parameter(key) - before) * update).sum() / update.square().sum()

    assert kept("q8_0") < 0.5 < 0.9 < kept(None) < 1.1


def rewrite(file, to, architecture="llama", split_max_tensors=0, **changes):
    """Through the `gguf` package's own reader and writer."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(to, architecture, split_max_tensors=split_max_tensors)
    for key, field in reader.fields.items():
        value = changes.get(key.replace(".", "_"), field.contents())
        if not key.startswith(("GGUF.", "general.architecture")) and value is not None:
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        if name := changes.get(tensor.name.replace(".", "_"), tensor.name):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    for write in ("header", "kv_data", "tensors"):
        getattr(writer, f"write_{write}_to_file")()
    writer.close()
    return to


@pytest.mark.parametrize("name", [names.split()[0] for names in vocabulary._SPLITS])
def test_each_way_to_cut_text(llama_cpp, tmp_path, name):
    """The vocabulary has learned merges across every boundary that the ways disagree on."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet, text = core.pre_tokenizer.alphabet(), vocabulary._SAMPLE + TEXT
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=alphabet, show_progress=False, max_token_length=4
    )
    core.train_from_iterator([text], trainer)
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    make(tmp_path, "llama", vocab_size=400, num_hidden_layers=1)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    file = rewrite(
        export(tmp_path, tmp_path / "a.gguf"), tmp_path / "b.gguf", tokenizer_ggml_pre=name
    )
    assert snugfit.load_tokenizer(file)(text).input_ids == llama_cpp.run(text, file)[0]


def test_a_split_file_a_folder_and_a_file_with_no_suffix(tmp_path):
    make(tmp_path / "model", "llama")
    file = export(tmp_path / "model", tmp_path / "a.gguf")
    expected = logits_of(snugfit.load(file), [1, 2, 3])
    (tmp_path / "parts").mkdir()
    rewrite(file, tmp_path / "parts/a.gguf", split_max_tensors=12)
    first, *_, last = sorted((tmp_path / "parts").iterdir())
    for name in (first, last, first.parent, file.rename(tmp_path / "sha256-0f")):
        assert torch.equal(logits_of(snugfit.load(name), [1, 2, 3]), expected)
    last.unlink()
    with pytest.raises(DataError, match=f"{last.name} is not beside it"):
        snugfit.load(first)


def test_a_bad_file_is_named_with_its_cause(tmp_path):
    make(tmp_path / "model", "llama")
    whole = (file := export(tmp_path / "model", tmp_path / "a.gguf")).read_bytes()
    bad, type_at = tmp_path / "bad.gguf", whole.index(b"token_embd.weight") + 17 + 4 + 16
    for content, said in (
        (whole[:-100], r"cut short.*where \S+ ends at"),
        (whole[:2000], "cut short"),
        (b"", "cut short"),
        (b"<!DOCTYPE html>", "no GGUF file"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF\0\0\0\3" + whole[8:], "big-endian"),
        (whole[:8] + struct.pack("<Q", 2**60) + whole[16:], "damaged"),
        (whole[:type_at] + b"\x63" + whole[type_at + 1 :], "token_embd.weight in the type 99"),
    ):
        bad.write_bytes(content)
        with pytest.raises(DataError, match=said):
            snugfit.load(bad)
    for changes, said in (
        ({"architecture": "mamba"}, "architecture 'mamba'.*llama, qwen2"),
        ({"llama_block_count": None}, "lacks llama.block_count"),
        ({"llama_feed_forward_length": 128}, "do not fit"),
        ({"blk_1_ffn_up_weight": None}, "no weights for model.layers.1.mlp.up_proj"),
        ({"blk_1_ffn_up_weight": "blk.1.ffn_up_exps.weight"}, "mixture of experts"),
        ({"tokenizer_ggml_pre": "unheard-of"}, "cuts text as 'unheard-of'"),
    ):
        with pytest.raises(DataError, match=said):
            snugfit.load(rewrite(file, bad, **changes))

    @settings(max_examples=60)
    @given(st.integers(0, type_at + 1500), st.integers(0, 255))
    def any_damage_is_a_clear_error(place, byte):
        bad.write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
        try:
            tensors = read_header(bad).tensors.values()
        except DataError:
            return
        assert all(m.extent.offset + m.extent.size_bytes <= len(whole) for m in tensors)

    any_damage_is_a_clear_error()


def test_what_llama_cpp_cannot_run_is_not_written(tiny, tmp_path):
    make(tmp_path / "relu", "llama", hidden_act="relu")
    for model, said in ((tmp_path / "relu", "hidden_act is relu"), (tiny / "gpt2", "'gpt2'")):
        with pytest.raises(DataError, match=said):
            export(model, tmp_path / "out")
    with pytest.raises(OptionError, match="has no adapter"):
        export(tiny / "llama", tmp_path / "out", adapter_only=True)
    assert [path.name for path in tmp_path.iterdir()] == ["relu"]

    (tmp_path / "Modelfile").write_text("mine")
    export(tiny / "llama", tmp_path / "a.gguf")
    with pytest.raises(OptionError, match="exists"):
        export(tiny / "llama", tmp_path / "a.gguf")
    assert (tmp_path / "Modelfile").read_text() == "mine"
    make(tmp_path / "window", "mistral", sliding_window=8)
    assert (
        snugfit.load(export(tmp_path / "window", tmp_path / "b")).config.max_position_embeddings
        == 8
    )
    assert "FROM ./a.gguf" in (tmp_path / "a.Modelfile").read_text()
