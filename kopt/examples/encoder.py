"""A float32 token encoder that averages its tokens into one embedding."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, 2 * width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.down(nn.functional.gelu(self.up(tokens))).mean(dim=1)


def _width() -> int:
    return 1024 if torch.get_default_device().type == "cuda" else 256


def get_init_inputs() -> list[int]:
    return [_width(), 4 * _width()]


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(_width() // 32, 128, _width())]
