import random

import pytest
import torch
from proposals import H100, Case, assert_gated, scattered
from torch.nn import functional as F
from torch.nn.functional import linear

# Each takes x[..., K], weights [N, K], [R, K] and [N, R], and a vector [N].
FORMS = {
    "pool": lambda x, w, a, b, v: F.avg_pool1d(linear(x, w, v).flatten(0, -2).unsqueeze(1), 4).squeeze(1),
    "padded pool": lambda x, w, a, b, v: F.avg_pool1d(linear(x, w, v) * v, 5, 3, 2, True, False),
    "adaptive pool": lambda x, w, a, b, v: F.adaptive_avg_pool1d(linear(x, w) + 1, 5),
    "in a row": lambda x, w, a, b, v: linear(linear(x, w, v) / 3, b.T),
    "adapter": lambda x, w, a, b, v: linear(x, w, v) + 0.5 * linear(linear(x, a), b),
    "siblings": lambda x, w, a, b, v: torch.sub(linear(x, w), linear(x, w * w, v), alpha=2),
    "scaled copy": lambda x, w, a, b, v: (y := linear(x, w, v)) * 0.5 + y,
    "norm": lambda x, w, a, b, v: F.batch_norm(linear(x, w).flatten(0, -2) * v, v, v.abs(), v, v, eps=0.5),
}


def shapes(rows, k=11, n=22, r=2):
    return [(*rows, k), (n, k), (r, k), (n, r), (n,)]


def normal(sizes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(size, generator=generator).to(device, dtype) for size in sizes]


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("rows", [(7,), (3, 5)])
def test_matches_float64(name, rows):
    rng = random.Random(0)
    x, *weights = (scattered(rng, *shape, dtype=torch.float64) for shape in shapes(rows))
    made = Case("merge_linears", FORMS[name], [x if len(rows) == 1 else x.contiguous(), *weights], 4)
    assert [proposal.site.outputs for proposal in made.proposals] == [made.graph.outputs]
    torch.testing.assert_close(made.run(), made.exact(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("name", "dtype"), [("pool", torch.float32), ("adapter", torch.bfloat16)])
def test_passes_the_gates(name, dtype):
    assert_gated("merge_linears", FORMS[name], normal(shapes((32,), 96, 64, 4), dtype), 4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pool", "adapter"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_passes_the_gates_on_a_gpu(name, dtype):
    tensors = normal(shapes((512,), 2048, 4096, 16), dtype, "cuda")
    assert_gated("merge_linears", FORMS[name], tensors, 4, frozen=name == "adapter")  # live, merging it does not pay


def test_the_float32_product_that_is_left_is_split_on_a_gpu():
    made = Case("merge_linears", FORMS["pool"], normal(shapes((70,), 96, 280)), 4, H100)
    assert made.proposal.uses_triton
    torch.testing.assert_close(made.run(made.configs[-1]).double(), made.exact(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w, a, b, v: linear(x, w, v),
        lambda x, w, a, b, v: linear(linear(x, a), b),
        lambda x, w, a, b, v: linear(linear(x, w).relu(), b.T),
        lambda x, w, a, b, v: (linear(y := linear(x, w), b.T), y),
        lambda x, w, a, b, v: linear(x, w) + linear(x * x, w),
        lambda x, w, a, b, v: linear(x, w) * linear(x, w * w),
        lambda x, w, a, b, v: (linear(x, w) * v).relu(),
        lambda x, w, a, b, v: linear(x, w) * v[:8, None],
        lambda x, w, a, b, v: linear(x, x) * 2,
        lambda x, w, a, b, v: linear(x, w).view(16, 11) * 2,
        lambda x, w, a, b, v: F.avg_pool2d(linear(x, w)[None], 2),
        lambda x, w, a, b, v: (linear(x, w) * 2).double().relu(),
    ],
)
def test_declines_what_is_not_linear_is_needed_whole_or_saves_nothing(fn):
    assert not Case("merge_linears", fn, normal(shapes((8,))), 4).proposals
