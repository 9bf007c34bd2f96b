import functools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from networks import batch_norm_as_dynamo_traces_it, flat, matches_float64  # noqa: F401
from proposals import H100, Case, assert_gated, environment, gate, scattered
from torch import nn

from kopt.graph.cross_compile import cross_compile
from kopt.graph.rebuild import to_module
from kopt.graph.trace import AtenGraph
from kopt.rules.conv import weight_launches
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched

RULE = "channels_last"
check = functools.partial(matches_float64, RULE)


@pytest.fixture(autouse=True)
def fused_convolutions_on_a_cpu():
    def add_relu(x, weight, residual, alpha, bias, *geometry):
        return (F.conv2d(x, weight, bias, *geometry) + alpha * residual).relu()

    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("cudnn_convolution_add_relu", add_relu)
    library.impl("cudnn_convolution_relu", lambda x, weight, *rest: add_relu(x, weight, 0, 0, *rest))
    yield
    library._destroy()


class Residual(nn.Module):
    def __init__(self, c_in, c_out, stride):
        super().__init__()
        first = [nn.Conv2d(c_in, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()]
        self.main = nn.Sequential(*first, nn.Conv2d(8, c_out, 3, stride, 1), nn.BatchNorm2d(c_out))
        projection = nn.Sequential(nn.Conv2d(c_in, c_out, 1, stride, bias=False), nn.BatchNorm2d(c_out, affine=False))
        self.shortcut = nn.Identity() if c_in == c_out else projection

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu()


def resnet(width=8):
    stem = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, Residual(width, width, 1), Residual(width, 2 * width, 2))


@pytest.mark.parametrize("seed", range(24))
def test_a_convolution_of_any_geometry_matches_float64_and_spreads_no_nan(seed):
    rng = random.Random(seed)
    transposed, groups = seed % 2 == 1, rng.choice([1, 1, 2])
    rank = rng.choice([1, 3])
    c_in, c_out = groups * rng.choice([1, 3, 6]), groups * rng.choice([1, 4, 5])
    kernel = [rng.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    stride = rng.choice([[1] * rank, kernel, [rng.randint(1, min(k, 3)) for k in kernel], [min(k, 2) for k in kernel]])
    padding = [rng.randint(0, k) for k in kernel]
    dilation = [rng.choice([1, 1, 1, 1, 1, 2])] * rank
    extra = [rng.randrange(s) if transposed else 0 for s in stride]
    x = scattered(rng, 2, c_in, *(rng.randint(9, 11) for _ in kernel)).clone()
    x[(-1, 0, *[4] * rank)] = torch.nan
    weight = scattered(rng, *((c_in, c_out // groups) if transposed else (c_out, c_in // groups)), *kernel)
    norm = [scattered(rng, c_out).abs() + 0.1 for _ in range(4)]

    def fn(x, weight, bias, *norm):
        y = torch.convolution(
            x, weight, bias if seed % 3 else None, stride, padding, dilation, transposed, extra, groups
        )
        return F.batch_norm(y, *norm) if seed % 5 < 2 else y

    assert check(fn, [x, weight, scattered(rng, c_out), *norm], 6)


@pytest.mark.parametrize(
    ("conv", "method"),
    [
        (lambda: nn.ConvTranspose2d(4, 6, (3, 2), padding=(1, 0), dilation=(2, 1), groups=2), "flipped weights"),
        (lambda: nn.ConvTranspose2d(4, 6, (5, 3), (2, 3), (3, 0), (1, 2), groups=2), "one call a phase"),
        (lambda: nn.Conv2d(4, 6, (3, 7), (1, 2), (1, 3)), "windows as channels"),
        (lambda: nn.Conv2d(4, 6, (2, 3), (2, 3), (0, 1)), "windows as channels"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_form_is_chosen_for_its_case(conv, method, dtype):
    torch.manual_seed(0)
    (proposal,) = check(*flat(conv().to(dtype), torch.randn(3, 4, 9, 13, dtype=dtype)))
    assert method in proposal.summary


def test_a_residual_network_is_one_region_with_no_pass_but_its_pool():
    torch.manual_seed(0)
    fused, plain = check(*flat(resnet().bfloat16(), torch.randn(2, 3, 21, 18).bfloat16()))
    run = fused.source.partition("def run")[2]
    assert [run.count(op) for op in ("convolution_relu", "convolution_add_relu", "torch.ops")] == [3, 2, 1]
    assert "cudnn" not in plain.source.partition("def run")[2] and plain.site == fused.site


def test_float32_gets_no_fused_call_since_that_would_drop_a_nan():
    torch.manual_seed(0)
    proposals = check(*flat(resnet(), torch.randn(2, 3, 21, 18)))
    assert proposals and all("cudnn" not in one.source.partition("def run")[2] for one in proposals)


@pytest.mark.parametrize(("size", "weight", "gain"), [(1e-3, 1e3, 1e3), (3e4, 1e-4, 1e-3)])
def test_no_scale_takes_a_float16_weight_out_of_range(size, weight, gain):
    def fn(x, w, last, gain, variance):
        return F.conv2d(F.batch_norm(F.conv2d(x, w), variance * 0, variance, gain, None).relu(), last).relu()

    torch.manual_seed(0)
    x, (w, last) = torch.rand(1, 8, 5, 5) * size, torch.rand(2, 8, 8, 2, 2)
    tensors = [x, w * weight, last / 32, torch.full((8,), gain), torch.ones(8)]
    assert check(fn, [tensor.half() for tensor in tensors], 4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_scale_of_zero_or_either_sign_is_folded_into_any_weight_and_keeps_nan(layout):
    torch.manual_seed(0)
    first, second = nn.ConvTranspose2d(8, 16, (3, 2)), nn.Conv2d(16, 8, 3)
    model = nn.Sequential(first, nn.BatchNorm2d(16), nn.ReLU(), second, nn.BatchNorm2d(8), nn.ReLU())
    model = model.to(torch.bfloat16, memory_format=layout)
    fn, tensors, weights = flat(model, torch.randn(2, 8, 9, 9).bfloat16())
    model[1].weight.data[:4], tensors[0][1, 0, 0, 0] = 0, torch.inf
    fused, _ = check(fn, tensors, weights)
    assert fused.source.partition("def run")[2].count("convolution_relu") == 2


def test_weights_that_autocast_narrows_are_cast_in_the_shared_launch():
    def fn(x, first, second):
        return F.conv2d(F.conv2d(x, first.half()).relu(), second.half()).relu()

    torch.manual_seed(0)
    case = Case(RULE, fn, [torch.randn(2, 8, 6, 6).half(), *torch.randn(2, 8, 8, 2, 2)], 2, H100)
    replacement = case.replacement()
    torch.testing.assert_close(replacement.run(case.data, replacement.prepare(case.weights))[0], fn(*case.tensors))
    assert re.search(r"prepare_weights0\[.*\]\(made0, w1, made1, made2, w2,", case.proposal.source)


def test_many_layers_share_a_few_launches(monkeypatch):
    monkeypatch.setattr(weight_launches, "_MOST_TENSORS", 16)
    torch.manual_seed(0)
    fused, _ = check(*flat(resnet().bfloat16(), torch.randn(1, 3, 12, 12).bfloat16()))
    assert fused.source.count("def prepare_weights") == 3


def test_only_what_varies_along_the_channels_is_folded():
    def fn(x, w, scale, shift, rows):
        y = (2 * (F.conv2d(x, w) * scale.view(-1, 1, 1) - shift) + 1).relu()
        return (rows - F.conv2d(y, w) * rows).relu()

    torch.manual_seed(0)
    shapes = (2, 8, 6, 6), (8, 8, 2, 2), 8, (1, 8, 1, 1), (4, 1)
    fused, _ = check(fn, [torch.randn(shape).bfloat16() for shape in shapes], 4)
    run = fused.source.partition("def run")[2]
    assert [run.count(op) for op in ("convolution_relu", "aten.mul", "aten.sub", "aten.add")] == [1, 1, 1, 0]


class Inverted(nn.Module):
    def __init__(self, width, wide, rank=2):
        super().__init__()
        conv, norm = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm"))
        expand = [conv(width, wide, 1, bias=False), norm(wide), nn.SiLU()]
        depthwise = [conv(wide, wide, 3, padding=1, groups=wide), norm(wide), nn.ReLU6()]
        self.main = nn.Sequential(*expand, *depthwise, conv(wide, width, 1), norm(width))

    def forward(self, x):
        return x + self.main(x)


@pytest.mark.parametrize("seed", range(3))
def test_one_tap_convolutions_take_any_epilogue_inside_a_stretch(seed):
    rng, rank, dtype = random.Random(seed), 1 + seed % 3, (torch.float32, torch.float16)[seed % 2]
    torch.manual_seed(seed)
    width, wide = rng.choice([5, 24]), rng.choice([37, 80])
    x = scattered(rng, rng.choice([1, 3]), width, *(rng.randint(2, 7) for _ in range(rank)), dtype=dtype)
    (proposal,) = check(*flat(nn.Sequential(*(Inverted(width, wide, rank) for _ in range(2))).to(dtype), x))
    assert proposal.uses_triton and "4 in Triton" in proposal.summary


def grouped(width, wide, groups):
    first = [nn.Conv2d(width, wide, 1, groups=groups), nn.BatchNorm2d(wide), nn.ReLU()]
    return nn.Sequential(*first, nn.Conv2d(wide, width, 1, groups=groups, bias=False))


@pytest.mark.parametrize("sizes", [(27, 60, 3), (16, 148, 2), (160, 32, 4)])
def test_grouped_one_tap_convolutions_keep_float32s_accuracy(sizes):
    torch.manual_seed(0)
    fn, tensors, weights = flat(grouped(*sizes), torch.randn(3, sizes[0], 5, 7))
    case = Case(RULE, fn, tensors, weights, H100)
    replacement = case.replacement()
    (found,) = replacement.run(case.data, replacement.prepare(case.weights))
    assert "2 in Triton" in case.proposal.summary
    torch.testing.assert_close(found.double(), case.exact(), rtol=0, atol=3e-6)
    tensors[0][-1, 0, 2, 2] = torch.nan
    assert check(fn, tensors, weights) and check(*flat(grouped(*sizes).half(), tensors[0].half()))


def test_an_infinity_stays_one_in_a_grouped_product():
    def fn(x, first, second):
        return F.conv2d(F.conv2d(x, first, groups=2), second, groups=2)

    torch.manual_seed(0)
    x, weights = torch.rand(1, 16, 2, 2), torch.rand(2, 16, 8, 1, 1)
    x[0, 0, 0, 0], x[0, 8, 1, 1] = torch.inf, -torch.inf
    case = Case(RULE, fn, [x, *weights], 2, H100)
    replacement = case.replacement()
    torch.testing.assert_close(replacement.run(case.data, replacement.prepare(case.weights))[0], fn(x, *weights))


def test_a_narrow_first_layer_is_not_left_to_tf32():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 32, 3))
    proposals = check(*flat(model, torch.randn(2, 3, 9, 8)), structs.replace(H100, device="cpu"))
    assert proposals and all("depthwise_columns" in one.source for one in proposals)


def test_another_rules_kernel_runs_channels_last_inside_a_stretch():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 3, groups=6), nn.SiLU(), nn.Conv2d(6, 8, 3))
    any_size = structs.replace(H100, device="cpu")  # for a GPU, the other rules decline layers this small
    fused, everything = check(*flat(model, torch.randn(2, 8, 9, 8)), any_size)
    assert "3 in Triton" in everything.summary
    assert "1 in Triton" in fused.summary and "depthwise" in fused.source


@pytest.mark.parametrize(("layout", "alone"), [(torch.contiguous_format, 2), (torch.channels_last, 3)])
def test_an_inner_layer_is_tried_alone_only_in_the_layout_that_it_will_have(layout, alone):
    def fn(x, w):
        for _ in range(3):
            x = F.conv2d(x, w, groups=32).relu()
        return x

    x, w = torch.empty(2, 32, 64, 64), torch.empty(32, 1, 3, 3)  # a meta convolution would forget the layout
    x = x.contiguous(memory_format=layout)
    assert len(Case("depthwise_conv", fn, [x, w], 1, H100).proposals) == alone


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_the_largest_one_tap_tile_fits_every_gpu(arch):
    model = nn.Sequential(nn.Conv2d(320, 128, 1), nn.SiLU(), nn.Conv2d(128, 8, 3))
    fn, tensors, weights = flat(model, torch.empty(8, 320, 48, 48))
    case = Case(RULE, fn, tensors, weights, environment(f"sm_{arch}"))
    _, kernel, *_ = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert "'BM': 128, 'BN': 128" in case.proposal.source and kernel.metadata.shared <= 99 * 1024


def test_views_norms_and_branches_between_convolutions_take_the_new_strides():
    def fn(x, w1, w2, gamma):
        y = F.conv2d(x, w1, padding=1)
        shuffled = y.view(2, 2, 2, 5, 7).transpose(1, 2).contiguous().view(2, 4, 5, 7)
        joined = torch.cat([F.group_norm(shuffled, 2, gamma), y.chunk(2, 1)[1].sigmoid()], 1)
        return y, F.conv2d(F.interpolate(joined, scale_factor=2.0), w2).flatten(1).softmax(1)

    torch.manual_seed(0)
    tensors = [torch.randn(shape) for shape in ((2, 4, 5, 7), (4, 4, 3, 3), (3, 6, 1, 1), 4)]
    (proposal,) = Case(RULE, fn, tensors, 3).proposals
    assert len(proposal.site.outputs) == 2 and "softmax" not in proposal.source
    assert_gated(RULE, fn, tensors, 3)


def test_a_path_through_a_matmul_parts_two_stretches():
    def fn(x, w, gate):
        y = F.conv1d(x, w).relu()
        return F.conv1d(y * (y.mean(2) @ gate).unsqueeze(2), w) + F.conv1d(y, w)

    torch.manual_seed(0)
    first, second = check(fn, [torch.randn(2, 4, 9), torch.randn(4, 4, 3), torch.randn(4, 4)], 2)
    assert (first.summary, second.summary) == ("2 convolutions in channels-last", "a 1-D convolution in channels-last")


def test_declines_what_it_cannot_prepare_or_improve():
    x, w = torch.randn(2, 8, 5, 5), torch.randn(8, 8, 3, 3)
    assert not Case(RULE, lambda x, w: F.conv2d(x, w).relu() + 1, [x, w], 1, H100).proposals
    assert not Case(RULE, F.conv_transpose2d, [x, w], 0, H100).proposals
    assert not Case(RULE, F.conv_transpose2d, [x.double(), w.double()], 1, H100).proposals
    assert not Case(RULE, F.conv_transpose2d, [x[:0], w], 1, H100).proposals


@pytest.mark.parametrize(("matmul", "conv", "used"), [("tf32", "tf32", 1), ("ieee", "tf32", 0), ("tf32", "ieee", 0)])
def test_a_convolution_becomes_a_product_only_at_its_own_precision(matmul, conv, used):
    where = structs.replace(H100, precision={"matmul": matmul, "conv": conv})
    (proposal,) = check(F.conv1d, [torch.randn(2, 8, 5), torch.randn(4, 8, 1)], 1, where)
    assert proposal.source.partition("def run")[2].count("product(") == used


@pytest.mark.parametrize(("dtype", "where"), [(torch.float32, None), (torch.float16, H100)])
def test_a_folded_network_passes_the_gates(dtype, where):
    torch.manual_seed(0)
    assert_gated(RULE, *flat(resnet().to(dtype), torch.randn(2, 3, 16, 16, dtype=dtype)), where)


def test_inductor_gives_a_fused_convolution_channels_last_operands(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.ReLU()).half()
    # With the model's own layout at its edges, Inductor has no copy to compile.
    fn, tensors, weights = flat(model, torch.randn(2, 8, 7, 7).half().contiguous(memory_format=torch.channels_last))
    case = Case(RULE, fn, tensors, weights, H100)
    module, placed = (
        to_module(case.region),
        [PlacedReplacement(case.replacement(), case.region.inputs, case.region.outputs)],
    )
    inputs, seen, conv2d = [*case.data, *case.weights], [], F.conv2d
    source = AtenGraph(module, case.region, list(module.graph.nodes), inputs, inputs, ())
    compiled = compile_stitched(source, placed, WeightStore(), {"fx_graph_cache": False})
    expected = fn(*tensors)
    monkeypatch.setattr(F, "conv2d", lambda x, w, *rest: seen.append((x.stride(1), w.stride(1))) or conv2d(x, w, *rest))
    torch.testing.assert_close(compiled(*inputs)[0], expected, check_stride=True, rtol=0, atol=1e-2)
    assert seen == [(1, 1), (1, 1)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [
        (lambda: resnet(64), (8, 3, 128, 128), torch.bfloat16),
        (lambda: resnet(64), (8, 3, 128, 128), torch.float32),
        (lambda: nn.Sequential(Inverted(24, 144), Inverted(24, 96)), (8, 24, 56, 56), torch.float32),
        (lambda: nn.Sequential(Inverted(24, 144), Inverted(24, 96)), (8, 24, 56, 56), torch.bfloat16),
        (lambda: grouped(240, 60, 3), (8, 240, 28, 28), torch.float32),
        (lambda: grouped(960, 240, 3), (8, 960, 14, 14), torch.float32),
        (lambda: nn.ConvTranspose3d(32, 64, 5, 2, 2), (2, 32, 16, 16, 16), torch.float16),
        (lambda: nn.ConvTranspose3d(48, 24, 3), (2, 48, 24, 24, 24), torch.float32),
        (lambda: nn.Conv1d(64, 128, 3), (8, 64, 4096), torch.float16),
        (lambda: nn.Conv2d(3, 768, 16, 16), (8, 3, 224, 224), torch.bfloat16),
    ],
)
def test_realistic_stretches_pass_the_gates_on_a_gpu(model, shape, dtype):
    torch.manual_seed(0)
    assert_gated(RULE, *flat(model().to("cuda", dtype), torch.randn(shape, device="cuda", dtype=dtype)))


@pytest.mark.gpu
def test_where_cudnn_keeps_float32_its_own_transposed_kernel_is_offered_and_passes():
    model, x = nn.ConvTranspose3d(32, 64, 5, 2, 2).cuda(), torch.randn(2, 32, 16, 16, 16, device="cuda")
    assert gate(RULE, *flat(model, x))[0].status == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("taps", [1, 3])
def test_the_fused_call_ignores_what_its_output_held(taps):
    """torch passes cuDNN the unwritten output as a residual, to be multiplied by 0."""
    x, weight = (
        torch.ones(shape, dtype=torch.bfloat16, device="cuda").to(memory_format=torch.channels_last)
        for shape in ((8, 64, 32, 32), (64, 64, taps, taps))
    )
    arguments = x, weight, x.new_zeros(64), (1, 1), (0, 0), (1, 1), 1
    torch.cudnn_convolution_relu(*arguments).fill_(torch.nan)  # freed at once, for the next call to reuse
    assert torch.cudnn_convolution_relu(*arguments).eq(64 * taps**2).all()
