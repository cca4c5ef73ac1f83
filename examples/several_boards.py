"""Trains one model on several boards, each within its own budget. On each, with its own number:

    torchrun --nnodes 2 --node-rank 0 --master-addr FIRST_BOARD several_boards.py --memory 1GiB

Or try it on one machine, with `torchrun --nproc-per-node 2 several_boards.py`. Kill any rank, and
the same commands go on from the last snapshot, which only the first board has.
"""

import argparse

import torch
from torch import distributed, nn

import snugfit

parser = argparse.ArgumentParser()
parser.add_argument("--memory", default="auto")
parser.add_argument("--out", default="run/snapshots")
parser.add_argument("--steps", type=int, default=200)
options = parser.parse_args()

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)  # each rank draws its own data and dropout

with snugfit.Runtime(memory=options.memory) as runtime:
    layers = nn.Linear(64, 512), nn.GELU(), nn.Dropout(0.1), nn.Linear(512, 1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    state = {"model": model, "optimizer": optimizer, "loss": None}
    with snugfit.Snapshots(options.out, group=distributed.group.WORLD) as snapshots:
        done = snapshots.restore(state) or 0
        for step in range(done + 1, options.steps + 1):
            with runtime.step():
                inputs = torch.randn(256, 64)
                loss = nn.functional.mse_loss(model(inputs), inputs.sin().mean(1, keepdim=True))
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            state["loss"] = loss.item()
            if step % 10 == 0:
                snapshots.save(step, state)

peak_mib = runtime.stats().peak_bytes / 2**20
print(f"rank {rank}: {options.steps} steps, loss {state['loss']:.4f}, peak {peak_mib:.0f} MiB")
distributed.destroy_process_group()
