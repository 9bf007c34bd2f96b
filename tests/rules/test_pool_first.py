import random

import pytest
import torch
from proposals import H100, Case, gate, scattered, whole_region
from torch.nn import functional as F

from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules.draft import Draft
from kopt.rules.render import render

NAN_FILLS = ("algebra.kernels.nan_fill_aten", "algebra.kernels.nan_fill_triton")


def random_convolution(rng, dtype):
    rank, groups, transposed = rng.randint(1, 3), rng.choice([1, 1, 2, 3]), rng.random() < 0.5
    kernel, stride, padding, dilation = (
        [rng.choice(options) for _ in range(rank)] for options in ([1, 2, 3, 4], [1, 1, 2, 3], [0, 0, 1, 2], [1, 1, 2])
    )
    extra = [rng.randrange(step) * transposed for step in stride]
    c_in, c_out = rng.randint(1, 3), rng.randint(2, 3)
    weight = (c_in * groups, c_out) if transposed else (c_out * groups, c_in)
    shapes = [(2, c_in * groups, *(rng.randint(9, 17) for _ in kernel)), (*weight, *kernel), (c_out * groups,)]
    biased = rng.random() < 0.7

    def op(x, w, b):
        return torch.convolution(x, w, b if biased else None, stride, padding, dilation, transposed, extra, groups)

    return op, [scattered(rng, *shape, dtype=dtype) for shape in (*shapes, shapes[-1])]


def per_channel(y, v):
    return v.view(-1, *[1] * (y.dim() - 2))


def pool(y, *args, **kwargs):
    return (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[y.dim() - 3](y, *args, **kwargs)


AFFINE = [
    lambda y, v: y,
    lambda y, v: 2 - y / 3,
    lambda y, v: y * per_channel(y, v) + 1.5,
    lambda y, v: torch.sub(y, per_channel(y, v), alpha=2),
    lambda y, v: F.batch_norm(y, v, v.abs(), v, v, eps=0.5),
]
SUMS = [
    lambda y: y.mean(list(range(2, y.dim()))),
    lambda y: y.flatten(2).sum(-1, keepdim=True),
    lambda y: (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)[y.dim() - 3](y, 1),
    lambda y: y.mean(2, keepdim=True),
    lambda y: y.sum(-1),
    lambda y: y.sum(1),
    lambda y: y.mean((0, 2)),
    lambda y: y.sum(),
    lambda y: pool(y, 2),
    lambda y: pool(y, 3) * 2 + 1,
    lambda y: pool(y, 2, 1).mean(list(range(2, y.dim()))),
    lambda y: (pool(y, 2).sum(2) - 1).sum(1),
]


def result(made, proposal):
    """In any layout: the last config needs no TMA."""
    replacement = LoadedReplacement(proposal.source, LoadedReplacement(proposal.source).configs[-1])
    return replacement.run(made.data, replacement.prepare(made.weights))[0]


@pytest.mark.parametrize("first", range(len(SUMS)))
def test_random_convolutions_match_float64_and_spread_nans_and_infinities_alike(first):
    whole = 0
    for seed in range(first, 6 * len(SUMS), len(SUMS)):
        rng = random.Random(seed)
        (op, tensors), step = random_convolution(rng, torch.float64), rng.choice(AFFINE)
        if min(op(*tensors[:3]).shape[2:]) < 3:
            continue
        tensors[0] = tensors[0].clone()
        place = (-1, *(rng.choice([0, -1, rng.randrange(n)]) for n in tensors[0].shape[1:]))
        tensors[0][place] = rng.choice([0, 0, torch.nan, torch.inf, -torch.inf])
        made = Case("pool_first", lambda x, w, b, v: SUMS[first](step(op(x, w, b), v)), tensors, 3)  # noqa: B023
        if made.proposals and made.proposal.site.outputs == made.graph.outputs:
            whole += 1
            torch.testing.assert_close(
                result(made, made.proposal), made.exact(), rtol=1e-11, atol=1e-10, equal_nan=True
            )
    assert whole


def weights(*shape, outputs=None, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(size, generator=generator) for size in (shape[0], shape[1], (outputs or shape[1][0],))]
    return [x.to(device, dtype) for x in made]


def upsampled(x, w, b):
    return F.conv_transpose2d(x, w, b, stride=2, padding=1, output_padding=1)


CASES = {
    "global": (lambda x, w, b: upsampled(x, w, b).mean((2, 3)), (4, 8, 20, 20), (8, 8, 3, 3)),
    "one axis": (lambda x, w, b: F.conv2d(x, w, b, padding=1).mean(2), (4, 8, 20, 20), (8, 8, 3, 3)),
    "channels": (lambda x, w, b: upsampled(x, w, b).sum(1), (4, 8, 12, 12), (8, 8, 3, 3)),
    "pool": (lambda x, w, b: F.avg_pool2d(upsampled(x, w, b), 4), (4, 8, 20, 20), (8, 8, 3, 3)),
    "one tap": (lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b), 2), (4, 8, 21, 20), (8, 8, 1, 1)),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, torch.float32) for name in CASES), ("pool", torch.bfloat16)])
def test_the_wide_form_passes_the_gates(name, dtype):
    fn, *shapes = CASES[name]
    verdict = gate("pool_first", fn, weights(*shapes, dtype=dtype), 2)[-1]
    assert verdict.status == "passed", verdict.detail


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_some_form_passes_the_gates_on_a_gpu(name, dtype):
    fn, _, weight = CASES[name]
    verdicts = gate("pool_first", fn, weights((16, 64, 64, 64), (64, 64, *weight[2:]), dtype=dtype, device="cuda"), 2)
    assert any(verdict.status == "passed" for verdict in verdicts), verdicts[0].detail


@pytest.mark.parametrize(("name", "weight"), [("global", None), ("pool", (8, 8, 3, 3)), ("one tap", (8, 8, 1, 1))])
def test_only_a_small_forward_convolution_is_left(name, weight):
    fn, *shapes = CASES[name]
    made = Case("pool_first", fn, weights(*shapes), 2)
    assert ("aten.convolution" in made.proposal.source) == bool(weight)
    assert not weight or LoadedReplacement(made.proposal.source).prepare(made.weights)[-1].shape == weight


@pytest.mark.parametrize("name", ["one axis", "pool", "one tap"])
def test_what_is_left_goes_to_the_convolution_rules_on_a_gpu(name):
    fn, *shapes = CASES[name]
    made = Case("pool_first", fn, weights(*shapes), 2, H100)
    assert len(made.proposals) == 2
    for proposal in made.proposals:
        torch.testing.assert_close(result(made, proposal).double(), made.exact(), rtol=0, atol=0.02)


def test_float16_sums_do_not_overflow_on_the_way_to_a_mean():
    x, w = torch.full((1, 2, 100, 4), 1000.0).half(), torch.ones(3, 2, 1, 1).half()
    made = Case("pool_first", lambda x, w: F.conv2d(x, w).mean(2), [x, w], 1)
    assert [result(made, proposal).unique().tolist() for proposal in made.proposals] == [[2000]]


def test_many_channels_are_multiplied_by_blas():
    tensors = weights((40, 512, 2), (512, 256, 1), dtype=torch.float64)
    made = Case("pool_first", lambda x, w, b: F.conv1d(x, w, b, groups=2).mean(2), tensors, 2)
    assert "y = a @ b.mT" in made.proposal.source
    torch.testing.assert_close(made.run(), made.exact())


@pytest.mark.parametrize(
    "fn",
    [
        lambda y, x, w: y.relu().mean((2, 3)),
        lambda y, x, w: y - y.mean((2, 3), keepdim=True),
        lambda y, x, w: (y * y).sum(2),
        lambda y, x, w: (y * x).sum(2),
        lambda y, x, w: (y * w[0, 0, 0].repeat(3)).sum(2),
        lambda y, x, w: y * 2,
        lambda y, x, w: y.view(2, 4, 27, 3).sum(-1),
        lambda y, x, w: y.transpose(1, 2).sum(1),
        lambda y, x, w: y.sum(2, dtype=torch.int64),
        lambda y, x, w: F.avg_pool2d(y, 3, padding=1),
        lambda y, x, w: F.avg_pool2d(y, 2, ceil_mode=True),
        lambda y, x, w: F.avg_pool2d(y, 3, stride=1),
        lambda y, x, w: F.avg_pool3d(y, 2),
        lambda y, x, w: F.adaptive_avg_pool2d(y, 4),
        lambda y, x, w: F.batch_norm(y, None, None, training=True).mean((2, 3)),
        lambda y, x, w: F.conv2d(x, x[:, :, :3, :3]).mean((2, 3)),
        lambda y, x, w: F.avg_pool2d(F.conv2d(x, w[..., :2, :2], stride=3), 2, stride=1),
    ],
)
def test_declines_what_is_not_linear_is_needed_whole_or_saves_nothing(fn):
    tensors = torch.ones(2, 4, 9, 9), torch.ones(4, 4, 3, 3)
    assert not Case("pool_first", lambda x, w: fn(F.conv2d(x, w, padding=1), x, w), tensors, 1).proposals


@pytest.mark.parametrize("seed", range(6))
def test_both_ways_to_fill_a_convolutions_nans_mark_the_same_places(seed):
    rng = random.Random(seed)
    op, (x, w, bias, _) = random_convolution(rng, torch.float32)
    x, w = x[(..., *[slice(10 if x.dim() < 5 else 7)] * (x.dim() - 2))].clone(), w.contiguous()
    (settings,) = (node.args[3:] for node in trace_function(op, (x, w, bias)).nodes if node.name == "convolution")
    x_marks, w_marks = (torch.arange(each.numel()).view(each.shape) % step == 0 for each, step in ((x, 7), (w, 5)))
    operands = (
        (x_marks, w.masked_fill(w_marks, torch.inf)) if seed % 2 else (x.masked_fill(x_marks, torch.inf), w_marks)
    )
    y = op(x, w, bias).fill_(torch.inf)
    region = whole_region(trace_function(lambda a, b, c: a + b + c, [torch.ones(1) for _ in range(3)]))
    run = [f"return fill_convolution_nans(x0.clone(), x1, x2, {settings})"]
    sources = [render(Draft(region, "A test", kernels=[file], run=run)) for file in NAN_FILLS]
    found = [LoadedReplacement(source).run([y, *operands], [])[0] for source in sources]
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)
    assert found[0].isnan().any() and found[0].isinf().any()
