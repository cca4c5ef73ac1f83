"""Each contender, in a process of its own: `python -m benchmarks.frozen.contenders NAME ...`."""

import dataclasses
import json
import statistics
import sys
import time
from pathlib import Path

PEERS = "float32", "bfloat16, checkpointing", "bitsandbytes NF4, checkpointing"


def _written_bytes() -> int:
    return int(Path("/proc/self/io").read_text().split("\nwrite_bytes:")[1].split()[0])


def _peak_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def snugfit(drive_bytes_per_second: str, *arguments: str) -> None:
    """The command itself, with the drive throttled unless that is 0."""
    from snugfit import cli
    from snugfit.cli import hosting

    make_runtime = hosting.make_runtime

    def throttled(*settings):
        runtime, speed = make_runtime(*settings), int(drive_bytes_per_second)
        runtime._tuning = dataclasses.replace(runtime._tuning, drive_bytes_per_second=speed)
        return runtime

    hosting.make_runtime, sys.argv = throttled, ["snugfit", *arguments, "--json"]
    try:
        cli.main()
    finally:
        print(json.dumps({"peak_bytes": _peak_bytes(), "all_written_bytes": _written_bytes()}))


def peer(kind: str, name: str, steps: str) -> None:
    """transformers and peft, as their own docs use them."""
    import peft
    import torch
    import transformers

    from benchmarks.frozen.inputs import passages

    options = {"dtype": torch.float32 if kind == "float32" else torch.bfloat16}
    if "NF4" in kind:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
    network = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
    if "checkpointing" in kind:
        network.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    network = peft.get_peft_model(network, config).train()
    optimizer = torch.optim.AdamW([w for w in network.parameters() if w.requires_grad], fused=True)
    tokenizer, texts, seconds = transformers.AutoTokenizer.from_pretrained(name), passages(1536), []
    for step in range(int(steps)):
        rows = tokenizer(texts[2 * step : 2 * step + 2], max_length=256, truncation=True)
        ids, started = torch.tensor(rows.input_ids), time.perf_counter()
        network(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    step_seconds = min(seconds)  # the earlier ones pay for a heap that still grows
    print(json.dumps({"peak_bytes": _peak_bytes(), "step_seconds": step_seconds, "tokens": 512}))


def gradients(name: str) -> None:
    """The cosine of each precision's LoRA gradients to those of plain PyTorch, on a few batches."""
    import peft
    import torch
    import transformers

    from benchmarks.frozen.inputs import passages
    from snugfit.recipes.job import Lora, Source
    from snugfit.recipes.models.base import Batch
    from snugfit.recipes.models.language import LanguageModel
    from snugfit.recipes.models.probing import Probe
    from snugfit.weights.kernels import PRECISIONS

    def take(network):
        flat = torch.cat([w.grad.flatten() for w in network.parameters() if w.requires_grad])
        network.zero_grad()
        return flat.double()

    torch.manual_seed(0)
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    plain = peft.get_peft_model(
        plain, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    state = {key: w.data for key, w in plain.named_parameters() if w.requires_grad}
    for key in state:
        state[key].normal_(std=0.002) if "lora_B" in key else None
    models = {one.value: LanguageModel(Source(name), None, one) for one in PRECISIONS}
    for model in models.values():
        model._probe = Probe(model.network, name)
        model.adapt(Lora())
        model.network.load_state_dict(state, strict=False)
    cosines = {precision: [] for precision in models}
    for first in range(0, 80, 20):
        texts = passages(1536)[first : first + 2]
        ids = torch.tensor(model.processor(texts, max_length=256, truncation=True).input_ids)
        plain(ids, labels=ids).loss.backward()
        expected, targets = take(plain), ids.roll(-1, 1).index_fill(1, torch.tensor(255), -100)
        for precision, model in models.items():
            model.run(Batch({"input_ids": ids}, targets), 1 / 510)
            cosines[precision].append(
                torch.cosine_similarity(take(model.network), expected, 0).item()
            )
    print(json.dumps(cosines))


def rate() -> None:
    """Operations a second: of torch's int8 product, and of ours from Q4_K in XL's largest shape."""
    import numpy as np
    import torch

    from benchmarks.frozen.inputs import random_q4_k
    from snugfit.weights import operators
    from snugfit.weights.kernels import Layout

    def best(work, operations):
        times = []
        for _ in range(10):
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return operations / statistics.median(times)

    a, b = (torch.ones(size, dtype=torch.int8) for size in ((1024, 2048), (4096, 2048)))
    rates = {"torch": best(lambda: torch._int_mm(a, b.T), 2 * 1024 * 2048 * 4096)}
    shape = 14336, 4096
    parts = [torch.from_numpy(random_q4_k(np.random.default_rng(0), shape))]
    for name, is_transposed in (("forward", False), ("backward", True)):
        inputs = torch.randn(256, shape[not is_transposed])
        arguments = inputs, parts, Layout(12, *shape), 2, is_transposed, None, None, None, 1.0
        rates[name] = best(lambda a=arguments: operators.product(*a), 2 * 256 * shape[0] * shape[1])
    print(json.dumps(rates))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
