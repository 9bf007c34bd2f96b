import random

import pytest
import torch
import torch.nn.functional as F

from kopt.graph.cross_compile import cross_compile
from tests.proposals import H100, Case, assert_gated, scattered

RULE = "depthwise_conv"


@pytest.mark.parametrize("seed", range(6))
def test_any_geometry_and_layout_matches_float64(seed):
    rng = random.Random(seed)
    rank, channels, multiplier = seed % 3 + 1, rng.choice([2, 3]), rng.choice([1, 2])
    kernel, stride, dilation, padding = (
        [rng.randint(*span) for _ in range(rank)] for span in [(1, 3), (1, 2), (1, 2), (0, 2)]
    )
    dtype, bound = (torch.float16, 4e-3) if seed == 4 else (torch.float32, 2e-6)
    x = scattered(rng, 2, channels, *(rng.randint(5, 9) for _ in kernel), dtype=dtype)
    if seed % 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)

    def conv(x, weight, bias):
        return torch.convolution(
            x, weight, bias if seed else None, stride, padding, dilation, False, [0] * rank, channels
        )

    weights = [scattered(rng, channels * multiplier, *shape, dtype=dtype) for shape in ((1, *kernel), ())]
    side = scattered(rng, *conv(x, *weights).shape, dtype=dtype)
    case = Case(RULE, lambda x, s, w, b: F.relu6(conv(x, w, b) + s), [x, side, *weights], 2)
    assert case.proposal.site.outputs == case.graph.outputs
    replacement = case.replacement()
    (result,) = replacement.run(
        case.data, replacement.prepare(case.weights)
    )  # in the layout of x, whatever eager chose
    torch.testing.assert_close(result.double(), case.exact(), rtol=bound, atol=bound)


@pytest.mark.parametrize("seed", range(9))
def test_a_dense_convolution_of_few_channels_matches_float64(seed):
    rng, rank = random.Random(seed), seed % 3 + 1
    c_in, c_out = 1 if rank == 3 else rng.randint(1, 3), rng.choice([1, 6, 8])
    kernel, stride, dilation, padding = (
        [rng.randint(*span) for _ in range(rank)] for span in [(1, 3), (1, 2), (1, 2), (0, 2)]
    )
    x = scattered(rng, 2, c_in, *(rng.randint(5, 9) for _ in kernel))
    if seed % 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)

    def conv(x, weight, bias):
        return torch.convolution(x, weight, bias, stride, padding, dilation, False, [0] * rank, 1).relu()

    case = Case(RULE, conv, [x, scattered(rng, c_out, c_in, *kernel), scattered(rng, c_out)], 2)
    replacement = case.replacement()
    (result,) = replacement.run(case.data, replacement.prepare(case.weights))
    torch.testing.assert_close(result.double(), case.exact(), rtol=2e-6, atol=2e-6)


def test_a_bias_far_above_the_products_is_rounded_once():
    torch.manual_seed(0)
    case = Case(RULE, F.conv2d, [torch.randn(1, 3, 8, 8) / 2**13, torch.randn(6, 3, 3, 3), 1.2 + torch.rand(6) / 2], 2)
    assert (case.run() - case.exact()).abs().max() < 0.51 * torch.finfo(torch.float32).eps


def test_it_declines_other_convolutions():
    def proposes(op, weight, weights=1, size=64):
        tensors = [torch.empty(shape, device="meta") for shape in ((8, 16, size, size), weight)]
        return bool(Case(RULE, lambda x, w: op(x, w, groups=16 // weight[1]), tensors, weights, H100).proposals)

    assert proposes(F.conv2d, (16, 1, 3, 3))
    assert not proposes(F.conv2d, (16, 2, 3, 3))
    assert not proposes(F.conv_transpose2d, (16, 1, 3, 3))
    assert not proposes(F.conv2d, (16, 1, 33, 1))
    assert not proposes(F.conv2d, (16, 1, 3, 3), weights=0)
    assert not proposes(F.conv2d, (16, 1, 3, 3), size=8)


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_rows_share_their_loads(arch):
    tensors = [torch.empty(8, 56, 56, 96, device="meta").permute(0, 3, 1, 2), torch.empty(96, 1, 3, 1, device="meta")]
    case = Case(RULE, lambda x, w: F.conv2d(x, w, groups=96), tensors, 1, H100)
    (kernel,) = cross_compile(case.replacement(), case.data, case.weights, arch)
    rows, taps = case.configs[0]["ROWS"] + 2, 3
    assert kernel.asm["ptx"].count("ld.global.v4") == rows + taps


def block(x, weight, bias):
    return F.silu(F.conv2d(x, weight, bias, padding="same", groups=len(bias)))


def test_it_passes_the_gates():
    torch.manual_seed(0)
    assert_gated(RULE, block, [torch.randn(1, 4, 2, 40), torch.randn(4, 1, 3, 1), torch.randn(4)], 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)]
)
def test_realistic_cases_pass_the_gates_on_a_gpu(dtype, layout):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(shape).to("cuda", dtype) for shape in ((8, 96, 56, 56), (96, 1, 7, 7), (96,)))
    assert_gated(RULE, block, [x.contiguous(memory_format=layout), weight, bias], 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("c_in", "taps"), [(1, 5), (3, 3)])
def test_a_narrow_first_layer_passes_the_gates_on_a_gpu(c_in, taps):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, device="cuda") for shape in ((256, c_in, 30, 30), (6, c_in, taps, taps), (6,))]
    assert_gated(RULE, lambda x, weight, bias: F.conv2d(x, weight, bias).relu(), tensors, 2)
