import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import snugfit
from snugfit.recipes.host import Host
from snugfit.recipes.job import Augmentation
from support.jobs import assert_same_weights, run, weights
from support.tiny_models import write_chats, write_table


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        *(("resnet", 0), ("resnet", 1), ("vit", 0), ("convnext", 1)),
        *(("bert", 2), ("roberta", 0), ("distilbert", 0), ("gpt2", 0), ("llama", 1)),
    ],
)
def test_the_cache_changes_nothing_but_the_work(tiny, colours, tmp_path, name, blocks):
    settings = {"trained_blocks": blocks, "epochs": 2, "learning_rate": 1e-4}
    if name in ("resnet", "vit", "convnext"):
        data, settings["image_pixels"] = colours, 32
    else:
        data = (write_chats if name == "llama" else write_table)(tmp_path / "data.txt")
        data = data.rename(data.with_suffix(".jsonl" if name == "llama" else ".csv"))
    outputs = []
    torch.nn.modules.module.register_module_forward_hook(
        lambda module, args, output: (
            outputs.append(output.numel())
            if hasattr(module, "weight") and not any(p.requires_grad for p in module.parameters())
            else None
        )
    )
    plain = run(tiny / name, data, tmp_path / "plain", cache=False, **settings)
    frozen_work = sum(outputs)
    cached = run(tiny / name, data, tmp_path / "cached", **settings)

    assert (plain.cached, cached.cached) == (False, True)
    assert sum(outputs) - frozen_work < 0.9 * frozen_work
    rounding = 1e-2 if cached.precision == "int8" else 1e-4  # which there depends on the batch
    assert cached.train_loss == pytest.approx(plain.train_loss, rel=rounding)
    assert cached.validation.loss == pytest.approx(plain.validation.loss, rel=rounding)


@pytest.mark.parametrize(("blocks", "trained"), [(0, ("classifier",)), (1, ("class", "stages.1"))])
def test_frozen_weights_and_statistics_stay(tiny, colours, tmp_path, blocks, trained):
    run(tiny / "resnet", colours, tmp_path, trained_blocks=blocks, image_pixels=32, epochs=1)
    before, after = load_file(tiny / "resnet/model.safetensors"), weights(tmp_path)
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if any(part in key for part in trained)}


def test_the_cache_notices_what_has_changed(tiny, tmp_path):
    model, data = shutil.copytree(tiny / "bert", tmp_path / "bert"), write_table(tmp_path / "a.csv")

    def added_bytes(out="run", **settings):
        result = run(model, data, tmp_path / out, trained_blocks=1, restart=True, **settings)
        return result.written_bytes["cache"]

    whole_bytes = added_bytes()
    assert added_bytes(learning_rate=0.01) == 0

    with (tmp_path / "run/cache/train.features").open("r+b") as file:
        file.write(b"rot")
    assert 0 < added_bytes() < whole_bytes / 2
    added_bytes("fresh")
    assert_same_weights(tmp_path / "run", tmp_path / "fresh")

    state = load_file(model / "model.safetensors")
    state["encoder.layer.0.output.dense.bias"] += 1
    save_file(state, model / "model.safetensors", {"format": "pt"})
    assert added_bytes() == whole_bytes
    data.write_text(data.read_text().replace("axe", "saw", 1))
    assert added_bytes() > 0.9 * whole_bytes


def test_weights_drawn_by_the_seed_are_not_taken_from_the_cache(tiny, tmp_path):
    """The pooler is missing from this model's file."""
    data = write_table(tmp_path / "a.csv")
    model = shutil.copytree(tiny / "bert", tmp_path / "bert")
    state = {k: v for k, v in load_file(model / "model.safetensors").items() if "pooler" not in k}
    save_file(state, model / "model.safetensors", {"format": "pt"})
    for out, seeds in (("reused", (1, 2)), ("fresh", (2,))):
        for seed in seeds:
            run(model, data, tmp_path / out, trained_blocks=0, restart=True, seed=seed)
    assert_same_weights(tmp_path / "reused", tmp_path / "fresh")


def test_no_cache_past_the_write_limit_or_with_augmentation(tiny, colours, tmp_path):
    job = {"model": tiny / "resnet", "data": colours, "trained_blocks": 1, "image_pixels": 32}
    assert not run(**job, out=tmp_path / "a", augmentation=Augmentation.CROP).cached
    with (
        pytest.warns(snugfit.SnugfitWarning, match="not cached, since they take .* allows 100 KiB"),
        snugfit.Runtime(write_limit="100KiB/day") as runtime,
    ):
        assert not run(**job, out=tmp_path / "b", host=Host(runtime)).cached
    assert not list(tmp_path.glob("*/cache"))
