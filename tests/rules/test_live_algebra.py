"""What the algebra rules propose for a live model, where `prepare` runs on every call."""

import pytest
import torch
from proposals import Case, drafts, environment
from torch.nn import functional as F
from torch.nn.functional import linear

from kopt.graph.rebuild import to_module
from kopt.graph.trace import AtenGraph, trace_function
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched


def adapter(x, w, a, b):
    return linear(x, w) + linear(linear(x, a), b)


def pooled_features(x, w):
    return F.avg_pool1d(linear(x, w), 16)


def pooled_conv(x, w):
    return F.conv2d(x, w, padding=1).mean((2, 3))


# The rule, a function, its weights' shapes, an input on which it pays when live, and one on which it does not.
WORTH = {
    "tokens": ("reduce_first", lambda x, w: linear(x, w).mean(1), [(8192, 8192)], (8, 512, 8192), (8, 2, 8192)),
    "adapter": ("merge_linears", adapter, [(1024, 1024), (16, 1024), (1024, 16)], (65536, 1024), (64, 1024)),
    "features": ("merge_linears", pooled_features, [(8192, 8192)], (1024, 8192), (1, 8192)),
    "pool": ("pool_first", pooled_conv, [(512, 512, 3, 3)], (32, 512, 28, 28), (1, 512, 7, 7)),
}


@pytest.mark.parametrize("name", WORTH)
def test_a_rewrite_is_proposed_live_only_where_the_work_on_weights_pays(name):
    rule, fn, weights, large, small = WORTH[name]

    def proposed(shape, frozen):
        graph = trace_function(fn, [torch.empty(each, device="meta") for each in (shape, *weights)], len(weights))
        where = environment("sm_90", frozen=frozen)
        return bool(drafts(rule, graph, where))

    assert (proposed(large, False), proposed(small, False), proposed(small, True)) == (True, False, True)


def test_a_live_model_prepares_only_what_needs_no_weight():
    def relative_bias(x, w):
        places = torch.arange(x.shape[-1])
        return x + w[(places[:, None] > places).cumsum(0)]

    live, tensors = environment("x86_64", frozen=False), [torch.randn(3, 7, 7), torch.randn(7)]
    assert not Case("prepare_weights", lambda x, w: x @ w.exp(), tensors, 1, live).proposals
    made = Case("prepare_weights", relative_bias, tensors, 1, live)
    (kept,) = made.replacement().constants(made.weights, made.replacement().prepare(made.weights))
    assert (kept.shape, kept.dtype) == ((7, 7), torch.int64)
    assert torch.equal(made.run(), relative_bias(*tensors))


@pytest.mark.gpu
def test_a_pool_with_tables_of_taps_follows_its_weights_through_inductor():
    def fn(x, w):
        return F.avg_pool2d(F.conv2d(x, w), 2).sum(2)

    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator).cuda().double() for shape in [(2, 3, 12, 12), (4, 3, 3, 3)])
    made = Case("pool_first", fn, [x, w], 1, environment("sm_90", frozen=False))
    module, region = to_module(made.region), made.region
    placed = [PlacedReplacement(made.replacement(), region.inputs, region.outputs)]
    call = compile_stitched(
        AtenGraph(module, region, list(module.graph.nodes), [x, w], [x, w], ()), placed, WeightStore(), {}
    )
    x[0, 0, 5, 5] = torch.inf
    for _ in range(2):
        torch.testing.assert_close(call(x, w)[0].cpu(), fn(x.cpu(), w.cpu()), equal_nan=True)
        w.data.abs_()
