import random

import pytest
import torch
from proposals import Case, assert_gated, scattered
from torch.nn.functional import linear

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

# Each takes the value, and a function that gives the next weight.
STEPS = [
    lambda y, weight: y * 0.3,
    lambda y, weight: y / 7,
    lambda y, weight: y + 1.5,
    lambda y, weight: 2 - y,
    lambda y, weight: -y,
    lambda y, weight: y * weight(y.shape[-1:]),
    lambda y, weight: weight((y.shape[-2], 1)) * y,
    lambda y, weight: y * weight(()),
    lambda y, weight: y / (weight(y.shape[-1:]).abs() + 1),
    lambda y, weight: torch.add(y, weight(y.shape[-2:]), alpha=0.5),
    lambda y, weight: torch.sub(weight(y.shape[-1:]), y, alpha=3),
]
# The op, its operands' shapes with the weights last, and how many are weights.
LINEARS = [
    (linear, [(6, 7), (10, 7), (10,)], 2),
    (linear, [(5, 6, 7), (10, 7), (10,)], 2),
    (lambda x, w: linear(x, w).unflatten(-1, (5, 2)), [(5, 3, 7), (10, 7)], 1),
    (lambda x, w: w @ x, [(7, 9), (6, 7)], 1),
    (lambda x, w, c: torch.addmm(c, x, w, alpha=2, beta=-3), [(6, 7), (7, 5), (6, 1)], 2),
    (torch.matmul, [(2, 3, 6, 7), (2, 3, 7, 5)], 0),
]


def case(fn, *tensors, weights=0):
    return Case("reduce_first", fn, tensors, weights)


def assert_rounded_once(made):
    found, exact = made.run(), made.exact()
    wide = torch.finfo(torch.float32 if made.tensors[0].dtype.itemsize == 2 else torch.float64).eps
    slack = 200 * wide * exact.abs().max().clamp(min=10)
    assert ((found - exact).abs() <= torch.finfo(found.dtype).eps / 2 * exact.abs() + slack).all()


@pytest.mark.parametrize("seed", range(72))
def test_random_chains_match_float64_to_one_rounding(seed):
    rng = random.Random(seed)
    op, shapes, weights = LINEARS[seed % len(LINEARS)]
    dtype, steps = rng.choice(DTYPES), rng.choices(STEPS, k=rng.randrange(5))
    if dtype != torch.float64:
        # `prepare` replays weight-only arithmetic in the model's type, so it would round twice.
        steps = [step for step in steps if step is not STEPS[8]]
    tensors = [scattered(rng, *shape, dtype=dtype) for shape in shapes]
    y = op(*tensors)

    def draw(shape):
        tensors.append(scattered(rng, *shape, dtype=dtype))
        return tensors[-1]

    for step in steps:
        step(y, draw)
    dims = list({rng.choice([-1, -2]), *rng.sample(range(-y.dim(), 0), rng.randrange(y.dim()))})
    reduce, keepdim = rng.choice([torch.sum, torch.mean]), rng.random() < 0.5

    def fn(*args):
        y, extra = op(*args[: len(shapes)]), iter(args[len(shapes) :])
        for step in steps:
            y = step(y, lambda shape: next(extra))
        return reduce(y, dims, keepdim)

    made = case(fn, *tensors, weights=weights + len(tensors) - len(shapes))
    assert made.proposal.beats_floor and not made.proposal.uses_triton
    assert_rounded_once(made)


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, lambda y: y.sum(-1, dtype=torch.float64)])
def test_whole_and_widening_reductions_work(reduce):
    rng = random.Random(0)
    x, w = scattered(rng, 6, 7, dtype=torch.bfloat16), scattered(rng, 5, 7, dtype=torch.bfloat16)
    assert_rounded_once(case(lambda x, w: reduce(linear(x, w).float() * 2), x, w, weights=1))


RESIDUALS = [
    lambda x, r, w, v: (r + linear(x, w, v)).mean(1),
    lambda x, r, w, v: ((r[:, :1] - linear(x, w) * v + r) * v / 3 + v).sum((0, 2)),
    lambda x, r, w, v: torch.addmm(r[0], x[0], w.T, beta=2).sum(1),
]


@pytest.mark.parametrize("fn", RESIDUALS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_residual_is_summed_beside_the_product(fn, dtype):
    rng = random.Random(0)
    shapes = (3, 6, 7), (3, 6, 5), (5, 7), (5,)
    assert_rounded_once(case(fn, *(scattered(rng, *shape, dtype=dtype) for shape in shapes), weights=2))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mean_over_tokens_passes_the_gates(device):
    rng = random.Random(0)
    tensors = [scattered(rng, *shape).to(device) for shape in [(8, 50, 96), (8, 50, 32), (32, 96), (32,)]]
    assert_gated("reduce_first", RESIDUALS[0], tensors, 2)


def test_a_sum_over_features_leaves_one_row_of_weights_and_its_flags():
    rng = random.Random(0)
    tensors = scattered(rng, 6, 7), scattered(rng, 50, 7), scattered(rng, 50)
    made = case(lambda x, w, b: linear(x, w, b).sum(1, keepdim=True), *tensors, weights=2)
    assert [x.numel() for x in made.replacement().prepare(made.weights)] == [7, 7, 1]


def test_tokens_far_from_zero_lose_nothing():
    generator = torch.Generator().manual_seed(0)
    x, w = 100 + torch.randn(8, 300, 500, generator=generator), torch.randn(20, 500, generator=generator)
    assert_rounded_once(case(lambda x, w: linear(x, w).mean(1), x, w, weights=1))


def test_a_nan_reaches_only_the_results_that_depend_on_it():
    x = torch.ones(3, 4, 5)
    x[1, 2, 3] = torch.nan
    found = case(lambda x, w: linear(x, w).sum(1), x, torch.ones(6, 5), weights=1).run()
    assert found.isnan().all(1).tolist() == found.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x @ w).relu().sum(1),
        lambda x, w: ((y := x @ w).sum(1), y),
        lambda x, w: ((y := x @ w) * y).sum(1),
        lambda x, w: (y := x @ w).sum(1) + y.amax(1),
        lambda x, w: (x @ w * x).sum(1),
        lambda x, w: (x @ w * w).sum(1),
        lambda x, w: (w[0] / (x @ w)).sum(1),
        lambda x, w: (x @ w / 0).sum(1),
        lambda x, w: (x @ w + torch.inf).sum(1),
        lambda x, w: torch.div(x @ w, 2, rounding_mode="floor").sum(1),
        lambda x, w: (x @ w).view(4, 9).sum(1),
        lambda x, w: (x @ w + w[:, None]).sum(-1),
        lambda x, w: (x @ w).int().sum(1),
        lambda x, w: (x @ w).sum(1, dtype=torch.int64),
        lambda x, w: (x.long() @ w.long()).sum(1),
        lambda x, w: (x[:0] @ w).sum(0),
        lambda x, w: (x @ w[:, :1]).sum(1),
        lambda x, w: ((y := x @ w) + y).sum(1),
        lambda x, w: (x.view(2, 3, 6) @ w.view(2, 6, 3)).sum(0),
    ],
)
def test_declines_what_is_not_affine_is_needed_whole_or_saves_nothing(fn):
    assert not case(fn, torch.ones(6, 6), torch.ones(6, 6), weights=1).proposals
