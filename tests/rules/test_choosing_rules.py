"""A rule that is left out gets no part of another rule's draft."""

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from proposals import H100

from kopt.graph.trace import trace_function
from kopt.rules import propose


def merged(x, a, b):
    return F.linear(x, a) + F.linear(x, b)


def pooled(x, w, bias):
    return F.avg_pool2d(F.conv2d(x, w, bias), 2)


def separable(x, w, v):
    return F.conv2d(F.conv2d(F.conv2d(x, w), v, groups=8), w)


ANY_SIZE = structs.replace(H100, device="cpu")  # for a GPU, depthwise_conv declines a layer this small


@pytest.mark.parametrize(
    ("rule", "inner", "launcher", "where", "fn", "shapes"),
    [
        ("merge_linears", "split_matmul", "def add_parts(", H100, merged, [(70, 96), (280, 96), (280, 96)]),
        ("pool_first", "gemm_conv", "convolve_tile(", H100, pooled, [(1, 8, 8, 8), (8, 8, 3, 3), (8,)]),
        (
            "channels_last",
            "depthwise_conv",
            "depthwise_columns",
            ANY_SIZE,
            separable,
            [(2, 8, 9, 9), (8, 8, 3, 3), (8, 1, 3, 3)],
        ),
    ],
)
def test_a_part_goes_only_to_a_chosen_rule(monkeypatch, rule, inner, launcher, where, fn, shapes):
    monkeypatch.setattr("kopt.rules.conv.gemm_conv.can_win", lambda *args: True)
    graph = trace_function(fn, [torch.empty(shape) for shape in shapes], len(shapes) - 1)
    alone, both = (propose(graph, where, only=only) for only in ([rule], [rule, inner]))
    assert {one.rule for one in alone} == {rule} and not any(launcher in one.source for one in alone)
    assert any(launcher in one.source for one in both if one.rule == rule)
