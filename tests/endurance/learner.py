"""A network that takes batches of any shape, with dropout, batch norm and attention."""

import torch
from torch import nn

from support.budgets import digest


class Learner:
    def __init__(self, seed):
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        block = nn.TransformerEncoderLayer(32, 1, 256, batch_first=True)
        self.stem = nn.Sequential(nn.Conv1d(8, 32, 3, padding=1), nn.BatchNorm1d(32), nn.GELU())
        self.blocks = nn.TransformerEncoder(block, 3, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.Linear(32, 700), nn.Tanh(), nn.Linear(700, 700))
        self.model = nn.ModuleList([self.stem, self.blocks, self.head])
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def loss(self):
        count, length = (int(torch.randint(*bounds, ())) for bounds in ((8, 65), (8, 65)))
        signals = torch.randn(count, 8, length)
        features = self.blocks(self.stem(signals).transpose(1, 2))
        return nn.functional.cross_entropy(self.head(features.mean(1)), signals.mean(2).argmax(1))

    def learn(self):
        self.model.train()
        self.loss().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        self.loss()

    def bits(self):
        assert all(weight.isfinite().all() for weight in self.model.parameters())
        return digest(*self.model.state_dict().values(), torch.get_rng_state())
