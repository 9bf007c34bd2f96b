"""Queries, keys and values with a rotary embedding, in the ways that models spell it."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F


def by_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def by_neighbours(x, cos, sin):
    low, high = x.unflatten(-1, (-1, 2)).unbind(-1)
    return (cos * wide(x) + sin * wide(torch.stack([-high, low], -1).flatten(-2))).to(x.dtype)


def each_half(x, cos, sin):
    low, high = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def each_neighbour(x, cos, sin):
    low, high = wide(x)[..., ::2], wide(x)[..., 1::2]
    return torch.stack([low * cos - high * sin, low * sin + high * cos], -1).flatten(-2).to(x.dtype)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


@dataclass
class Projection:
    """Queries, keys and values in heads, as an attention layer makes them."""

    turn: object = by_halves
    size: int = 16
    width: int = 16
    heads: tuple = (2, 1)
    fused: bool = False
    normed: bool = False
    transposed: bool = True
    interleaved: bool = False  # by head: queries with keys and values if `fused`, and else with a gate

    def shapes(self, batch, length, k, table_batch=1):
        """Three of data, and then the weights."""
        widths = [count * self.size for count in (*self.heads, self.heads[1])]
        widths[0] *= 1 + (self.interleaved and not self.fused)
        table = (table_batch, length, self.width // (2 if self.turn in (each_half, each_neighbour) else 1))
        weights = [(sum(widths), k), (sum(widths),)] if self.fused else [*((n, k) for n in widths), (widths[0],)]
        return [(batch, length, k), table, table, (self.size,), (self.size,), *weights]

    def __call__(self, x, cos, sin, q_gain, k_gain, *weights):
        if self.interleaved:
            runs = F.linear(x, weights[0], weights[-1]).unflatten(-1, (self.heads[0], -1)).split(self.size, -1)
            parts = runs if self.fused else (runs[0], F.linear(x, weights[1]), runs[1])
        elif self.fused:
            parts = F.linear(x, *weights).split([count * self.size for count in (*self.heads, self.heads[1])], -1)
        else:
            parts = F.linear(x, weights[0], weights[3]), F.linear(x, weights[1]), F.linear(x, weights[2])
        q, k, v = (part.view(*x.shape[:2], -1, self.size) for part in parts)
        axis = 1 if self.transposed else 2
        return *(self.head(y, g, cos.unsqueeze(axis), sin.unsqueeze(axis)) for y, g in ((q, q_gain), (k, k_gain))), v

    def head(self, x, gain, cos, sin):
        if self.normed:
            x = gain * (wide(x) * torch.rsqrt((wide(x) ** 2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        x = x.transpose(1, 2) if self.transposed else x
        if self.width == self.size:
            return self.turn(x, cos, sin)
        return torch.cat([self.turn(x[..., : self.width], cos, sin), x[..., self.width :]], -1)


def tensors_for(projection, *sizes, dtype=torch.float16, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator) for shape in projection.shapes(*sizes)]
    return [(x / x.shape[-1] ** (0.5 * (i > 4))).to(device, dtype) for i, x in enumerate(drawn)]
