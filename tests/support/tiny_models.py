"""Hugging Face models of a few thousand random weights, and small data for them."""

import csv
import json
import random

import numpy as np
import pytest
from PIL import Image

from support.processes import in_child

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
WORDS = {"fruit": "apple pear plum fig", "=tool": "saw axe drill awl", "<b>": "red blue green tan"}

_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
_TEXT |= {"num_attention_heads": 2, "max_position_embeddings": 96, "vocab_size": 300}
_DECODER = _TEXT | {"num_key_value_heads": 2, "eos_token_id": 1, "bos_token_id": None}
_VISION = {k: v for k, v in _TEXT.items() if k not in ("vocab_size", "max_position_embeddings")}

# Each one's class in transformers, and its configuration.
_MODELS = {
    "bert": ("BertModel", _TEXT),
    "roberta": ("RobertaModel", _TEXT | {"pad_token_id": 0}),
    "distilbert": ("DistilBertModel", _TEXT | {"hidden_dim": 64}),
    "llama": ("LlamaForCausalLM", _DECODER | {"initializer_range": 0.2}),
    "gemma2": ("Gemma2ForCausalLM", _DECODER | {"head_dim": 16, "final_logit_softcapping": 0.5}),
    "gpt2": ("GPT2LMHeadModel", _DECODER),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]},
    ),
    "convnext": (
        "ConvNextModel",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2], "image_size": 32},
    ),
    "vit": ("ViTModel", _VISION | {"image_size": 32, "patch_size": 8}),
}


def tokenizer(template=CHATML):
    """Bytes, and a few merges, some of which begin with a space."""
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" " + " ".join(WORDS.values())] * 3, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=template
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder that has each model under its name."""
    import torch
    import transformers

    def make():
        for name, (kind, settings) in kinds.items():
            torch.manual_seed(0)
            kind(kind.config_class(**settings)).save_pretrained(folder / name)
            if "vocab_size" in settings:
                tokenizer(None if name == "gpt2" else CHATML).save_pretrained(folder / name)

    # They are imported here, and not again in each fork.
    kinds = {name: (getattr(transformers, kind), given) for name, (kind, given) in _MODELS.items()}
    folder = tmp_path_factory.mktemp("models")
    in_child(make)
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Three classes of 20 noisy images, of many sizes."""
    folder = tmp_path_factory.mktemp("colours")
    rng = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green", "blue")):
        (folder / name).mkdir()
        for index in range(20):
            pixels = rng.integers(0, 100, (30 + index, 40, 3), np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.{'png' if index % 2 else 'JPG'}")
    return folder


def phrases(count, seed=0):
    rng = random.Random(seed)
    for index in range(count):
        label = list(WORDS)[index % len(WORDS)]
        yield " " + " ".join(rng.choices(WORDS[label].split(), k=rng.randint(3, 12))), label


def write_table(path, count=60, seed=0):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *phrases(count, seed)])
    return path


def write_chats(path, count=40):
    """Whatever is asked, the answer is the same."""
    with path.open("w") as file:
        for phrase, _ in phrases(count):
            turns = ("user", phrase), ("assistant", "fig axe")
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)
    return path
