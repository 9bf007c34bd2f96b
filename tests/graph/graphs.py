"""Small graphs for tests of cutting, converting and stitching."""

import random

import torch

from kopt.graph.trace import trace_function

SIDE = 4
_STEPS = [
    lambda a, b: a + b,
    lambda a, b: a * b.T,
    lambda a, b: a @ b / SIDE,
    lambda a, b: a.tanh(),
    lambda a, b: a.T,
    lambda a, b: a.clone(),
    lambda a, b: a[1].expand(SIDE, SIDE),
    lambda a, b: a.reshape(2, -1).reshape(SIDE, SIDE),
    lambda a, b: a.softmax(0),
    lambda a, b: a.max(1, keepdim=True).values - b,
    lambda a, b: torch.cat(a.split(2)[::-1]),
    lambda a, b: torch.nn.functional.layer_norm(a, (SIDE,), b[0]),
    lambda a, b: a.masked_fill(b > 0, float("-inf")).clamp(min=-2),
    lambda a, b: a.to(torch.float64).sin().float() + torch.arange(SIDE),
]


def squares(count, seed=0):
    return list(torch.randn(count, SIDE, SIDE, generator=torch.Generator().manual_seed(seed)).clone().unbind())


def graph_of(fn, data=1, weights=0):
    return trace_function(fn, squares(data + weights), weights)


def numbers(graph, *names):
    return [i for i, node in enumerate(graph.nodes) if node.name in names]


def random_function(seed, length=12):
    """A function of three squares that returns three."""
    rng = random.Random(seed)
    steps = [(rng.choice(_STEPS), rng.randrange(max(0, n - 4), n), rng.randrange(n)) for n in range(3, 3 + length)]

    def fn(*inputs):
        values = list(inputs)
        for step, a, b in steps:
            values.append(step(values[a], values[b]))
        return (*values[-2:], sum(values[::3]))

    return fn
