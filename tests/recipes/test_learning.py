"""The recipes' losses and updates, against those of transformers and plain PyTorch."""

import json
import random
import shutil

import pytest
import torch
import transformers
from PIL import Image

from snugfit.data.opening import open_dataset
from snugfit.data.tasks import Hints
from snugfit.errors import DataError, SnugfitError, SnugfitWarning
from snugfit.recipes.job import Augmentation, Lora, Source
from snugfit.recipes.models import adapters, language
from snugfit.recipes.models.images import augment
from snugfit.recipes.models.sequences import Sequences
from snugfit.weights import loss as weights_loss
from snugfit.weights import matrix
from snugfit.weights.loss import Finish
from snugfit.weights.precision import Precision
from support.jobs import assert_same_weights, run
from support.tiny_models import write_chats, write_table


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("way", ["whole", "in parts", "late", "late with a bias", "frozen"])
def test_the_loss_and_gradients_are_those_of_transformers(tiny, tmp_path, name, way):
    language._LOGITS_BYTES, matrix._MAX_WHOLE_ROWS, matrix.SLAB_ROWS = 3 * 4 * 300, 200, 64
    source = Source(str(tiny / name))
    model, plain = (language.LanguageModel(source, None, None) for _ in range(2))
    if way == "frozen":
        model = language.LanguageModel(source, None, Precision.FLOAT32)
        plain.network = adapters.add_adapter(plain.network, source, Lora(alpha=5))
        model.adapt(Lora(alpha=5))
        for key, weight in plain.network.named_parameters():
            if weight.requires_grad:
                model.network.get_parameter(key).data.copy_(weight.data.normal_(std=0.1))
    if "bias" in way:
        for network in (model.network, plain.network):
            network.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, 300))
    items = model.index(open_dataset(write_chats(tmp_path / "a.jsonl"), None, Hints()).train)
    if "late" in way:
        weights_loss.SLAB_ROWS = 64
        assert model.give_gradients_once()
    batch, count = items.batch(range(5)), int(items.targets[:5].sum())
    assert model._probe.finish == Finish(cap=0.5 if name == "gemma2" else None)
    if way == "whole":
        model._probe.finish = None

    loss = model.run(batch, 1 / count).loss / count
    expected = plain.network(**batch.inputs, labels=batch.targets.roll(1, 1)).loss
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(*([w.grad for w in m.network.parameters()] for m in (model, plain)))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_accumulating_equals_a_larger_batch(tiny, tmp_path, name):
    """Answers differ in length, so each batch must count by its tokens. Short ones are packed."""
    packed, pack = [], Sequences.packed
    Sequences.packed = lambda items, rows: packed.append(rows) or pack(items, rows)
    rows = [{"prompt": f"{n}?", "completion": "fig " * (1 + n % 7) ** 2} for n in range(14)]
    (data := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"max_steps": 3, "precision": Precision.FLOAT32}
    whole, parts = (
        run(tiny / name, data, tmp_path / str(n), batch_size=12 // n, accumulate=n, **settings)
        for n in (1, 4)
    )
    assert max(len(row) for rows in packed for row in rows) > 2
    assert whole.train_examples == 12
    assert whole.train_loss == pytest.approx(parts.train_loss, rel=1e-5)
    assert_same_weights(tmp_path / "1", tmp_path / "4", tolerance=2e-5)


def test_plain_text_in_full_with_no_chat_template(tiny, tmp_path):
    (data := tmp_path / "book.txt").write_text("".join(f"plum {n} pear.\n\n" for n in range(150)))
    result = run(tiny / "gpt2", data, tmp_path, full=True, max_tokens=32, learning_rate=0.01)
    assert result.validation.loss < 0.6 * result.initial_eval_loss
    assert result.truncated_examples == 0
    assert ["learned in pieces" in note for note in result.notes] == [True]
    assert (tmp_path / "model/model.safetensors").exists()


def test_truncation_is_reported_with_its_place(tiny, tmp_path):
    with (data := write_table(tmp_path / "a.csv")).open("a") as file:
        file.write(f"{'fig ' * 5000},fruit\n")
    with pytest.warns(SnugfitWarning, match=r"truncated to 96 tokens, the first at .*line 62"):
        assert run(tiny / "bert", data, tmp_path, max_steps=2).truncated_examples == 1


def test_an_encoder_is_refused_as_a_language_model(tiny, tmp_path):
    masked = shutil.copytree(tiny / "bert", tmp_path / "masked")
    transformers.BertForMaskedLM.from_pretrained(masked).save_pretrained(masked)
    with pytest.raises(DataError, match="looks ahead"):
        run(masked, write_chats(tmp_path / "a.jsonl"), tmp_path)


def test_a_diverged_model_is_not_kept(tiny, tmp_path):
    with pytest.raises(SnugfitError, match="Lower --lr"):
        run(tiny / "bert", write_table(tmp_path / "a.csv"), tmp_path, learning_rate=1e30)
    assert not (tmp_path / "model").exists()


def test_only_flip_mirrors():
    ramp = Image.linear_gradient("L").rotate(90)

    def mirrored(kind):
        images = [augment(ramp, kind, random.Random(seed)) for seed in range(20)]
        assert len({image.size for image in images}) > 5
        return {image.getpixel((0, 0)) > image.getpixel((image.width - 1, 0)) for image in images}

    assert (mirrored(Augmentation.CROP), mirrored(Augmentation.FLIP)) == ({False}, {False, True})
