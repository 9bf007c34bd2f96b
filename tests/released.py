"""The model of fixtures/released-v1.kopt, a bundle that kopt 0.1.0 built on a CPU with `speed_gate=False`."""

import torch
from torch import nn

from kopt.spec import Spec


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.score, self.last = nn.Linear(32, 32), nn.Linear(64, 256), nn.Linear(64, 64)

    def forward(self, x, y, tokens):
        return self.features(x), self.score(y).mean(-1).sigmoid(), self.last(tokens)[:, -1]


def spec():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Spec(Heads().eval(), (torch.randn(32, 32), torch.randn(64, 64), torch.randn(2, 128, 64)))
