import random

import pytest
import torch
from proposals import Case, assert_gated, scattered

FORMS = [
    (lambda x, v: torch.diag(v) @ x, [(7, 5), (7,)]),
    (lambda x, v: x @ torch.diag(v.exp()), [(7, 5), (5,)]),
    (lambda x, v: torch.diag_embed(v) @ x, [(2, 3, 7, 5), (3, 7)]),
    (lambda x, v: torch.addmm(v, x, torch.diag(v), alpha=2, beta=-3), [(7, 5), (5,)]),
]


@pytest.mark.parametrize(("fn", "shapes"), FORMS)
@pytest.mark.parametrize("weights", [0, 1])
def test_matches_float64(fn, shapes, weights):
    rng = random.Random(weights)
    made = Case("diagonal", fn, [scattered(rng, *shape, dtype=torch.float64) for shape in shapes], weights)
    torch.testing.assert_close(made.run(), made.exact(), rtol=1e-13, atol=1e-13)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_passes_the_gates(device):
    rng = random.Random(0)
    assert_gated("diagonal", FORMS[0][0], [scattered(rng, *shape).to(device) for shape in [(64, 48), (64,)]])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, v: torch.diag(v[1:], 1) @ x,
        lambda x, v: (torch.diag(v) + 1) @ x,
        lambda x, v: ((d := torch.diag(v)) @ x, d),
        lambda x, v: torch.diag(v).view(9, 4) @ x[:4],
        lambda x, v: torch.diag(v.long()) @ x.long(),
    ],
)
def test_declines_what_is_not_diagonal_or_is_needed_whole(fn):
    assert not Case("diagonal", fn, [torch.ones(6, 6), torch.ones(6)]).proposals


@pytest.mark.parametrize(
    ("rule", "fn"),
    [
        ("diagonal", lambda a, b, c: torch.baddbmm(c, a[..., 0].diag_embed(), b, beta=2, alpha=3)),
        ("reduce_first", lambda a, b, c: torch.baddbmm(c, a, b, beta=2, alpha=3).sum((0, 2))),
        ("slice_first", lambda a, b, c: torch.baddbmm(c, a, b, beta=2, alpha=3)[:, -1]),
    ],
)
def test_algebra_keeps_the_bias_of_a_batched_product(rule, fn):
    rng = random.Random(0)
    made = Case(rule, fn, [scattered(rng, *shape) for shape in ((3, 4, 4), (3, 4, 5), (3, 4, 1))], 1)
    (found,) = made.program().run(made.data, made.program().prepare(made.weights))
    torch.testing.assert_close(found, made.exact().float())
