import random

import pytest
import torch
from proposals import Case, assert_gated, scattered
from torch.nn import functional as F
from torch.nn.functional import linear


def block(x, w, v):
    """The end of a transformer, on x[B, T, C]."""
    y = x + linear(F.gelu(linear(F.layer_norm(x, v.shape, v, v), w, v)), w.T)
    return y * y.pow(2).mean(-1, keepdim=True).rsqrt() * v


def attention_across_the_batch(x, w, v):
    """As `nn.MultiheadAttention` without `batch_first`, for which dimension 1 holds separate sequences."""
    q, k = linear(x, torch.cat([w, w.T])).unflatten(-1, (2, 2, -1)).permute(2, 1, 3, 0, 4).contiguous()[0], x * v
    k = k.unflatten(-1, (2, -1)).permute(1, 2, 0, 3).contiguous()
    scores = (q @ k.mT).softmax(-1)
    return (F.scaled_dot_product_attention(q, k, k) + scores @ k).permute(2, 0, 1, 3).flatten(2)


FORMS = {
    "class token": (lambda x, w, v: block(x, w, v)[:, 0], 2),
    "last tokens": (lambda x, w, v: block(x, w, v)[:, -2:], 2),
    "one sample": (lambda x, w, v: block(x, w, v)[1], 2),
    "transposed": (lambda x, w, v: (linear(x, w) + w[:7]).transpose(1, 2)[..., 2:5], 1),
    "after mixing": (lambda x, w, v: block(linear(x, w).cumsum(1), w, v)[:, -1], 2),
    "attention": (lambda x, w, v: attention_across_the_batch(x, w, v)[:, 3], 3),
}


@pytest.mark.parametrize("name", FORMS)
def test_matches_float64_and_passes_every_product_that_it_can(name):
    (fn, products), rng = FORMS[name], random.Random(len(name))
    tensors = [scattered(rng, *shape, dtype=torch.float64) for shape in [(3, 7, 10), (10, 10), (10,)]]
    made = Case("slice_first", fn, tensors, 2)
    replacement = made.replacement()
    torch.testing.assert_close(replacement.run(made.data, replacement.prepare(made.weights))[0], made.exact())
    assert sum(node.name in ("mm", "addmm", "bmm") for node in made.region.nodes) == products


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_passes_the_gates(device):
    generator = torch.Generator().manual_seed(0)
    x, w, v = (torch.randn(shape, generator=generator).to(device) for shape in [(16, 9, 64), (64, 64), (64,)])
    assert_gated("slice_first", FORMS["class token"][0], [x, w / 8, v], 2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: (y[:, 0], y),
        lambda y: y[:, 0] + y[:, 1],
        lambda y: y[:, :5],
        lambda y: y[:, ::3],
        lambda y: y[..., 0],
        lambda y: y.softmax(1)[:, 0],
        lambda y: (y - y.mean(1, keepdim=True))[:, 0],
        lambda y: (y + y.amax(1, keepdim=True))[:, 0],
        lambda y: F.layer_norm(y, (6, 6))[:, 0],
        lambda y: (y + y.mT)[:, 0],
        lambda y: (y @ y)[..., 0],
        lambda y: y.view(2, 4, 9)[:, 0],
        lambda y: F.scaled_dot_product_attention(y[None], y[None], y[None])[:, :, 0],
    ],
)
def test_declines_what_mixes_positions_is_needed_whole_or_saves_little(fn):
    assert not Case("slice_first", lambda x, w: fn(linear(x, w)), [torch.ones(2, 6, 6), torch.ones(6, 6)], 1).proposals
