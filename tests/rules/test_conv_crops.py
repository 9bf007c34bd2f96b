"""Convolutions over sequences, whose last outputs are sliced away."""

import pytest
import torch
import torch.nn.functional as F
from convolutions import IEEE, error, meta, normal
from msgspec import structs
from networks import matches_float64
from proposals import H100, Case, environment

from kopt.graph.printing import op_names

GROUPS = {"gemm_conv": 2, "direct_conv": 1, "depthwise_conv": 4}


def case_of(rule, tail, transposed=False):
    def fn(x, weight, bias):
        return tail(torch.convolution(x, weight, bias, [1, 2], [1, 3], [1, 1], transposed, [0, 0], GROUPS[rule]))

    return Case(rule, fn, normal((2, 4, 4, 11), (4, 4 // GROUPS[rule], 2, 4), (4,)), 2, IEEE)


@pytest.mark.parametrize(("rule", "transposed"), [*((rule, False) for rule in GROUPS), ("gemm_conv", True)])
def test_a_kernel_takes_in_a_crop_and_what_follows(rule, transposed):
    case = case_of(rule, lambda y: F.silu(y[:, :, :2, :-3]), transposed)
    assert case.proposal.site.outputs == case.graph.outputs
    assert error(case, case.run()) < 1e-6


def test_a_reduction_leaves_out_what_is_cropped():
    case = case_of("gemm_conv", lambda y: y[..., :2].mean((2, 3)))
    assert case.proposal.site.outputs == case.graph.outputs
    assert error(case, case.run()) < 1e-6


@pytest.mark.parametrize("rule", ["gemm_conv", "depthwise_conv"])
@pytest.mark.parametrize(
    "tail",
    [
        lambda y: y[..., 1:].relu(),
        lambda y: y[..., ::2].relu(),
        lambda y: y[:, :2].relu(),
        lambda y: y[..., :-1],
        lambda y: (y[..., :-1].relu(), y),
    ],
)
def test_any_other_slice_stays_outside(rule, tail):
    case = case_of(rule, tail)
    assert case.region.nodes[case.region.outputs[0]].name == "convolution"


def test_a_stretch_runs_through_a_glu_and_nests_a_cropped_layer():
    def fn(x, first, second):
        return F.silu(F.conv1d(F.glu(F.conv1d(x, first), 1), second, padding=3, groups=8)[..., :-3])

    tensors, where = normal((2, 8, 9), (16, 8, 3), (8, 1, 4)), structs.replace(H100, device="cpu")
    proposal, *_ = matches_float64("channels_last", fn, tensors, 2, where)
    assert "2 convolutions in channels-last, 1 in Triton" in proposal.summary


def positional(x, direction, length, bias):
    weight = torch._weight_norm(direction, length, 2)
    return F.gelu(F.conv1d(x.mT, weight, bias, padding=weight.shape[2] // 2, groups=2)[..., :-1])


@pytest.mark.parametrize("frozen", [False, True])
def test_groups_with_a_long_filter_are_offered_tensor_cores(frozen):
    tensors = meta((8, 999, 128), (128, 64, 100), (1, 1, 100), (128,), dtype=torch.bfloat16)
    case = Case("gemm_conv", positional, tensors, 3, environment("sm_90", frozen=frozen))
    assert op_names(case.graph, case.proposal.site.nodes)[-2:] == ("convolution", "gelu")


def test_a_stretch_tries_such_groups_both_ways():
    tensors = meta((8, 128, 999), (128, 64, 31), dtype=torch.bfloat16)
    case = Case("channels_last", lambda x, w: F.conv1d(F.conv1d(x, w, groups=2), w, groups=2), tensors, 1, H100)
    assert ["in Triton" in proposal.summary for proposal in case.proposals] == [False, True]


def test_a_normed_weight_matches_float64():
    case = Case("gemm_conv", positional, normal((1, 9, 6), (6, 3, 8), (1, 1, 8), (6,), dtype=torch.float16), 3)
    assert error(case, case.run()) < 2e-3
