"""The algebra rules on infinities, NaNs and fill values, in data and in weights."""

import random

import pytest
import torch
from infinities import PLANTED, assert_same, planted
from proposals import H100, Case, environment
from torch.nn import functional as F
from torch.nn.functional import linear

from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.rules.algebra import pool_first

CPU = environment("x86_64")


def upsampled(x, w, b):
    return F.conv_transpose2d(x, w, b, stride=2, groups=2)


# The rule, the function, its inputs' shapes, and how many of those are weights.
FORMS = {
    "features": ("reduce_first", lambda x, w, b: linear(x, w, b).mean(1), [(3, 4), (3, 4), (3,)], 2),
    "tokens": ("reduce_first", lambda x, r, w: (r - linear(x, w)).sum(1), [(3, 2, 4), (3, 2, 5), (5, 4)], 1),
    "both, wide": ("reduce_first", lambda a, b: (a @ b).view(2, 5, 2, 6, 2).sum((2, 4)), [(2, 10, 3), (2, 3, 12)], 0),
    "weight on the left": ("reduce_first", lambda x, w: (w @ x).view(5, 2, 6).mean(1), [(3, 6), (10, 3)], 1),
    "global": ("pool_first", lambda *x: upsampled(*x).mean((2, 3)), [(2, 4, 2, 1), (4, 2, 1, 2), (4,)], 2),
    "edges": ("pool_first", lambda *x: F.conv1d(*x).sum(2), [(2, 2, 4), (3, 2, 2), (3,)], 2),
    "one axis": ("pool_first", lambda *x: upsampled(*x).sum(2), [(2, 4, 2, 3), (4, 2, 2, 3), (4,)], 2),
    "channels": ("pool_first", lambda *x: F.conv2d(*x, dilation=2).sum(1), [(2, 2, 5, 6), (2, 2, 2, 2), (2,)], 2),
    "pool": ("pool_first", lambda *x: F.avg_pool3d(F.conv3d(*x), 2), [(2, 2, 4, 5, 6), (3, 2, 1, 2, 3), (3,)], 2),
    "batch": ("pool_first", lambda *x: F.conv1d(*x, stride=2, groups=2).sum(0), [(2, 4, 7), (4, 2, 3), (4,)], 2),
    "pooled features": ("merge_linears", lambda *x: F.avg_pool1d(linear(*x), 2), [(3, 4), (8, 4), (8,)], 2),
    "siblings": ("merge_linears", lambda x, v, w: linear(x, v) - 2 * linear(x, w), [(3, 4), (5, 4), (5, 4)], 2),
    "last": ("slice_first", lambda x, w: linear(x, w).softmax(-1)[:, -1], [(2, 2, 4), (3, 4)], 1),
}
# Their last input multiplies a sum that the rule never takes.
WITH_FACTORS = {
    "scaled": ("reduce_first", lambda x, w, s: (linear(x, w) * s).sum(1), [(3, 4), (2, 4), (2,)], 2),
    "scaled pool": (
        "pool_first",
        lambda x, w, s: F.avg_pool1d(F.conv1d(x, w) * s, 2),
        [(2, 2, 7), (3, 2, 2), (3, 1)],
        2,
    ),
    "in a row": ("merge_linears", lambda x, v, w: linear(linear(x, v), w), [(3, 2), (3, 2), (2, 3)], 2),
}


def tensors_for(shapes, seed, device="cpu"):
    """Most values are positive, so that sums of one sign are as common as mixed ones. A few are 0."""
    generator = torch.Generator().manual_seed(seed)
    made = [torch.randn(shape, generator=generator) + 0.7 for shape in shapes]
    return [x.masked_fill(x.abs() < 0.1, 0).to(device) for x in made]


def results(made, proposal, tensors):
    """Its result and float64's, on other tensors than it was made for."""
    replacement, count = LoadedReplacement(proposal.source), len(made.data)
    inputs = to_module(Graph(made.graph.nodes, proposal.site.inputs))(*tensors)
    exact = made.fn(*(x.double() for x in tensors))
    return replacement.run(inputs[:count], replacement.prepare(inputs[count:]))[0].reshape(exact.shape), exact


def trials(name, where, device="cpu"):
    """For each input and each kind of planting: the input's number, the rule's result and float64's."""
    rule, fn, shapes, weights = (FORMS | WITH_FACTORS)[name]
    made, rng = Case(rule, fn, tensors_for(shapes, 0, device), weights, where), random.Random(name)
    for seed, (i, values) in enumerate((i, values) for i in range(len(shapes)) for values in PLANTED):
        tensors = tensors_for(shapes, seed, device)
        tensors[i] = planted(rng, tensors[i], values)
        yield i, *results(made, made.proposals[-1], tensors)


@pytest.fixture
def no_delegates(monkeypatch):
    """ATen then computes what is left, which is quicker than interpreting another rule's kernels."""
    monkeypatch.setattr("kopt.rules.algebra.rewrite.Rewrite.parts", lambda *args: iter(()))


@pytest.mark.parametrize("where", [CPU, H100], ids=["aten", "triton"])
@pytest.mark.parametrize("name", FORMS)
def test_infinities_and_nans_come_out_as_in_the_graph(no_delegates, name, where):
    for _, found, exact in trials(name, where):
        assert_same(found, exact)


@pytest.mark.parametrize("where", [CPU, H100], ids=["aten", "triton"])
def test_they_do_so_from_a_pools_product_in_blas(monkeypatch, where):
    monkeypatch.setattr(pool_first, "_THIN", 0)
    for _, found, exact in trials("global", where):
        assert_same(found, exact)


@pytest.mark.parametrize(
    ("rule", "fn", "shapes"),
    [
        ("pool_first", lambda *x: F.avg_pool2d(F.conv2d(*x), 2), [(1, 8, 8, 8), (8, 8, 3, 3), (8,)]),
        FORMS["pooled features"][:3],
    ],
)
def test_they_do_so_from_another_rules_kernel(monkeypatch, rule, fn, shapes):
    monkeypatch.setattr("kopt.rules.conv.gemm_conv.can_win", lambda *args: True)
    tensors = tensors_for(shapes, 0)
    made = Case(rule, fn, tensors, 2, H100)
    tensors[0] = planted(random.Random(0), tensors[0], PLANTED[0])
    found, exact = results(made, made.proposal, tensors)
    assert "def part0_run" in made.proposal.source
    assert exact.isnan().any() and exact.isinf().any()
    assert_same(found, exact, 1e-2)


@pytest.mark.parametrize("name", WITH_FACTORS)
def test_an_infinite_factor_gives_the_graphs_infinity_or_nan(name):
    for i, found, exact in trials(name, CPU):
        is_factor = i == len(WITH_FACTORS[name][2]) - 1
        assert_same(found, exact.masked_fill(exact.isinf() & found.isnan() & is_factor, torch.nan))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["both, wide", "one axis", "pool", "pooled features"])
def test_infinities_and_nans_come_out_as_in_the_graph_on_a_gpu(no_delegates, name):
    for (i, found, _), (_, _, exact) in zip(trials(name, H100, "cuda"), trials(name, CPU), strict=True):
        if (name, i) != ("one axis", 1):  # cuDNN multiplies a weight by the zeros around a transposed input too
            assert_same(found.cpu(), exact, 1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rule", "fn", "shapes"),
    [
        ("reduce_first", lambda x, w: linear(x.mT, w).mean(1), [(2, 4, 6), (3, 4)]),
        ("pool_first", lambda x, w: F.conv1d(x, w).mean(2), [(2, 4, 6), (3, 4, 2)]),
        ("pool_first", lambda x, w: F.avg_pool1d(F.conv1d(x, w), 2), [(2, 4, 6), (3, 4, 1)]),
    ],
)
def test_a_channel_of_fill_values_with_no_weight_changes_nothing(rule, fn, shapes, dtype):
    x, w = (each.to(dtype) for each in tensors_for(shapes, 0))
    x[:, 1], w[:, 1] = torch.finfo(dtype).min, 0
    made = Case(rule, fn, [x, w], 1)
    for proposal in made.proposals:
        assert_same(*results(made, proposal, [x, w]), 4 * torch.finfo(dtype).eps)
