"""The models and the text of the races."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import numpy as np

L = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUALITY = "HuggingFaceTB/SmolLM2-360M-Instruct"

_QUANTIZER = Path(__file__).parents[2] / "build/llama/bin/llama-quantize"
_Type = gguf.GGMLQuantizationType

# Llama 3.1 8B
_WIDTH, _INNER, _LAYERS, _HEADS, _KEY_HEADS, _VOCABULARY = 4096, 14336, 32, 32, 8, 128_256


def passages(characters: int) -> list[str]:
    """Of Python's language reference, which is real text that every machine has."""
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for t in topics.values() for p in t.split("\n\n")
    )
    text = " ".join(paragraphs)
    return [
        text[start : start + characters] for start in range(0, len(text) - characters, characters)
    ]


def write_data(folder: Path, tokens: int, held_out: int) -> Path:
    """Every row fills so many tokens, and all but the first of them are learned."""
    rows = [
        json.dumps({"prompt": text[0], "completion": text[1:]}) for text in passages(6 * tokens)
    ]
    rows = np.random.default_rng(0).permutation(rows).tolist()
    parts = {"val": rows[:2], "test": rows[2 : 2 + held_out], "train": rows[2 + held_out :]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in parts.items():
        (folder / f"{name}.jsonl").write_text("\n".join(part))
    return folder


def quantized(folder: Path, model: str = L) -> Path:
    """As llama.cpp quantizes it."""
    if not (path := folder / f"{Path(model).name}-Q4_K_M.gguf").exists():
        folder.mkdir(parents=True, exist_ok=True)
        whole = folder / "whole.gguf"
        export = "export", "--model", model, "--dtype", "bfloat16", "--out", whole
        subprocess.run([sys.executable, "-m", "snugfit", *export], check=True, stdout=sys.stderr)
        subprocess.run([_QUANTIZER, whole, path, "Q4_K_M"], check=True, capture_output=True)
        whole.unlink()
    return path


def extra_large(folder: Path) -> Path:
    """Random Q4_K weights in the shape of Llama 3.1 8B. Its tokens are bytes."""
    if (path := folder / "XL.gguf").exists():
        return path
    from tokenizers.pre_tokenizers import ByteLevel

    writer = gguf.GGUFWriter(partial := path.with_suffix(".partial"), "llama")
    sizes = {"context_length": 8192, "embedding_length": _WIDTH, "feed_forward_length": _INNER}
    sizes |= {"block_count": _LAYERS, "head_count": _HEADS, "head_count_kv": _KEY_HEADS}
    tokens = [*sorted(ByteLevel.alphabet()), "th"]
    tokens += [f"[PAD{at}]" for at in range(len(tokens), _VOCABULARY)]
    sizes |= {"layer_norm_rms_eps": 1e-5, "tokenizer_model": "gpt2", "tokenizer_pre": "gpt-2"}
    for key, value in (sizes | {"token_list": tokens, "token_merges": ["t h"]}).items():
        getattr(writer, f"add_{key}")(value)
    for name, shape in (shapes := _shapes()).items():
        kind = _Type.Q4_K if shape[1:] else _Type.F32
        size_bytes = int(np.prod(gguf.quant_shape_to_byte_shape(shape, kind)))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for shape in shapes.values():
        writer.write_tensor_data(random_q4_k(rng, shape) if shape[1:] else np.ones(shape, "f4"))
    writer.close()
    return partial.rename(path)


def _shapes() -> dict[str, tuple[int, ...]]:
    keys = _WIDTH // _HEADS * _KEY_HEADS
    rows = {"attn_q": _WIDTH, "attn_k": keys, "attn_v": keys, "attn_output": _WIDTH}
    layer = {
        name: (n, _WIDTH) for name, n in (rows | {"ffn_gate": _INNER, "ffn_up": _INNER}).items()
    }
    layer |= {"ffn_down": (_WIDTH, _INNER), "attn_norm": (_WIDTH,), "ffn_norm": (_WIDTH,)}
    shapes = {f"blk.{at}.{name}": shape for at in range(_LAYERS) for name, shape in layer.items()}
    vocabulary = _VOCABULARY, _WIDTH
    return shapes | {"token_embd": vocabulary, "output": vocabulary, "output_norm": (_WIDTH,)}


def random_q4_k(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """With a mean of 0 and a deviation of about 0.01."""
    count = shape[0] * shape[1] // 256
    blocks = rng.integers(0, 2**64, (count, 18), np.uint64).view(np.uint8)
    blocks[:, :4] = np.array([2**-14, 7.5 * 2**-14], np.float16).view(np.uint8)
    blocks[:, 8:12], blocks[:, 12:16] = blocks[:, 4:8], (blocks[:, 12:16] & 15) * 17
    return blocks
