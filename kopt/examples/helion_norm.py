"""An RMS norm in Helion, with a config that nobody has tuned. It needs the `helion` extra."""

# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs
import helion
import helion.language as hl
import torch


@helion.kernel(config=helion.Config(block_sizes=[2, 32, 32]))
def rms_norm(x, scale, eps=1e-5):
    height, width = x.size()
    y = torch.empty_like(x)
    for rows in hl.tile(height):
        squares = hl.zeros([rows], dtype=torch.float32)
        for columns in hl.tile(width):
            squares += x[rows, columns].square().sum(-1)
        size = torch.sqrt(squares / width + eps)
        for columns in hl.tile(width):
            y[rows, columns] = x[rows, columns] / size[:, None] * scale[None, columns]
    return y


def factory():
    height, width = (4096, 8192) if torch.get_default_device().type == "cuda" else (2, 40)
    return rms_norm, (torch.randn(height, width), torch.rand(width))
