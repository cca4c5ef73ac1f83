"""Usage: exchange.py FOLDER

Checks every snapshot in FOLDER against the bits that its writer had, then changes the last and
saves it twice more. Run in turns on two machines, each reads the other's full saves, deltas and
casts from a base, and codes its own deltas against them.
"""

import hashlib
import json
import platform
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from snugfit import Snapshots
from snugfit.snapshots.casts import cast

FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16


def every_half() -> torch.Tensor:
    """With the signalling NaNs, which processors convert in different ways."""
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)


def first_state(base: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    noise = torch.randint(256, (2**16,), dtype=torch.uint8)
    widened = cast(base["halves"].view(torch.uint8).numpy(), "float16", "float32")
    return {
        **{f"trained {dtype}": torch.randn(300_000).to(dtype) for dtype in FLOATS},
        **{f"noise {dtype}": noise.view(dtype).clone() for dtype in (*FLOATS, torch.int64)},
        "decaying": torch.randn(2**17),
        "integers": torch.randint(-100, 100, (5000,), dtype=torch.int8),
        "frozen": base["frozen"].float(),
        "halves": torch.from_numpy(widened).view(torch.float32),
    }


def train(state: dict[str, torch.Tensor]) -> None:
    for dtype in FLOATS:
        state[f"trained {dtype}"] += 1e-3 * torch.randn(300_000)
        state[f"noise {dtype}"].view(torch.uint8)[::97] += 1
    state["decaying"] *= 1 - 2e-6
    state["integers"] -= 1


def digests(state: dict[str, torch.Tensor]) -> dict[str, str]:
    return {
        name: f"{tensor.dtype} {hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()}"
        for name, tensor in state.items()
    }


def random_bits() -> list[int]:
    return [*torch.randint(2**31, (4,)).tolist(), *np.random.randint(2**31, size=4).tolist()]


def main(folder: Path) -> None:
    ledger, base_path = folder / "ledger.json", folder / "base.safetensors"
    saves = json.loads(ledger.read_text()) if ledger.exists() else []
    base = {"frozen": torch.randn(40_000).bfloat16(), "halves": every_half()}
    if not saves:
        folder.mkdir(parents=True)
        save_file(base, base_path)
    state = first_state(base)
    with Snapshots(folder / "snapshots", keep=None, base=base_path) as snapshots:
        for step, save in enumerate(saves):
            assert snapshots.restore(state, step) == step
            assert digests(state) == save["digests"], f"step {step} differs"
            assert random_bits() == save["random"], f"the generators of step {step} differ"
        writers = ", ".join(save["machine"] for save in saves) or "nobody"
        print(f"{platform.machine()} restored exactly what was saved by {writers}")
        for step in (len(saves), len(saves) + 1):
            train(state)
            snapshots.save(step, state)
            saves.append(
                {"machine": platform.machine(), "digests": digests(state), "random": random_bits()}
            )
    ledger.write_text(json.dumps(saves))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
