"""What a stretch does with group norms, upsampling and squeeze-and-excitation."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from networks import batch_norm_as_dynamo_traces_it, flat, matches_float64  # noqa: F401
from proposals import H100, Case, assert_gated, environment, scattered
from torch import nn

from kopt.graph.cross_compile import cross_compile
from kopt.graph.trace import trace_function
from kopt.rules import propose

RULE = "channels_last"
# No layer is too small for a kernel, and few programs share a reduction.
ANY_SIZE = structs.replace(H100, device="cpu", multiprocessors=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(fn, tensors, weights):
    """The one proposal, which matches float64."""
    with torch.no_grad():
        (proposal,) = matches_float64(RULE, fn, tensors, weights, ANY_SIZE)
    return proposal


@pytest.fixture(autouse=True)
def convolutions_in_the_library(monkeypatch):
    """For a GPU, `gemm_conv` would decline layers this small."""
    monkeypatch.setattr("kopt.rules.conv.epilogues.choices", lambda *args: [])


def run_of(proposal):
    return proposal.source.rpartition("def run")[2]


class Resnet(nn.Module):
    """As in diffusers, with a time embedding."""

    def __init__(self, c_in, c_out, groups, rank=2):
        super().__init__()
        conv = functools.partial(getattr(nn, f"Conv{rank}d"), kernel_size=3, padding=1)
        self.first = nn.Sequential(nn.GroupNorm(groups, c_in), nn.SiLU(), conv(c_in, c_out))
        self.second = nn.Sequential(nn.GroupNorm(groups, c_out, affine=groups != 2), nn.SiLU(), conv(c_out, c_out))
        self.shortcut = nn.Identity() if c_in == c_out else conv(c_in, c_out, kernel_size=1, padding=0)

    def forward(self, x, time):
        y = self.first(x)
        return (self.shortcut(x) + self.second(y + time[:, : y.shape[1]].view(*y.shape[:2], *[1] * (y.dim() - 2)))) / 2


class Decoder(nn.Module):
    """It begins and ends with a norm."""

    def __init__(self, width, groups, rank=2, up=False):
        super().__init__()
        self.first, self.second = Resnet(width, width, groups, rank), Resnet(width, 2 * width, groups, rank)
        self.up = upsampler(width, width) if up else nn.Identity()
        self.norm = nn.GroupNorm(groups, 2 * width)

    def forward(self, x, time):
        return self.norm(self.second(self.up(self.first(x, time)), time))


def upsampler(c_in, c_out, **options):
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(c_in, c_out, 3, padding=1, **options))


class Excited(nn.Module):
    def __init__(self, width, hidden, out, rank=2, inner=nn.SiLU, gate=nn.Sigmoid):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.gate = nn.Sequential(conv(width, hidden, 1), inner(), conv(hidden, width, 1, bias=rank == 2), gate())
        self.first, self.last = conv(width, width, 3, padding=1, groups=width), conv(width, out, 1)

    def forward(self, x):
        x = F.silu(self.first(x))
        return self.last(x * self.gate(x.mean(list(range(2, x.dim())), keepdim=True)))


def decoder(width, groups, size, dtype, device="cpu", batch=2, up=False):
    inputs = (torch.randn(shape).to(device, dtype) for shape in ((batch, width, *size), (batch, 2 * width)))
    return flat(Decoder(width, groups, len(size), up).to(device, dtype), *inputs)


@pytest.mark.parametrize(
    ("width", "groups", "size", "dtype"),
    [(10, 2, (5, 7), torch.float32), (12, 1, (150,), torch.float16), (9, 3, (2, 3, 4), torch.float32)],
)
def test_group_norms_take_in_every_bias_residual_and_activation(width, groups, size, dtype):
    fn, tensors, weights = decoder(width, groups, size, dtype)
    tensors[0] = scattered(random.Random(width), *tensors[0].shape, dtype=dtype).clone()
    tensors[0][(1, *[0] * (1 + len(size)))] = torch.inf
    proposal = check(fn, tensors, weights)
    assert "group norms" in proposal.summary and proposal.site.outputs == trace_function(fn, tensors, weights).outputs
    assert not any(f"aten.{op}" in run_of(proposal) for op in ("native_group_norm", "silu"))


@pytest.mark.parametrize(("channels", "groups", "pixels"), [(72, 8, 301), (8, 2, 4500), (300, 1, 1000)])
def test_a_group_norm_is_as_accurate_for_a_large_mean(channels, groups, pixels):
    def normed(x, first, second):
        return F.group_norm(x + F.conv1d(F.conv1d(x[:, :8], first, padding=1), second, padding=1), groups)

    x = torch.randn(1, channels, pixels) + 1e4
    x[0, :, 0] += 50  # no shift that is taken from a first pixel would do
    case = Case(
        RULE,
        normed,
        [x, torch.zeros(16, 8, 3), torch.zeros(channels, 16, 3)],
        2,
        structs.replace(ANY_SIZE, multiprocessors=70),
    )
    assert "group norms" in case.proposal.summary
    # The mean itself is a float32 near 1e4.
    torch.testing.assert_close(case.run().double(), case.exact(), rtol=1e-5, atol=2**-11)


def test_a_sum_that_is_read_before_its_norm_is_left_out_of_it():
    def fn(x, w):
        y = x + F.conv2d(x, w, padding=1)
        return F.conv2d(y, w) + F.conv2d(F.group_norm(y, 2), w)

    proposal = check(fn, [torch.randn(1, 10, 4, 4), torch.randn(10, 10, 3, 3)], 1)
    assert "group norms" in proposal.summary and run_of(proposal).count("stored(") == 1


def test_norms_may_share_their_weights():
    def fn(x, w, gain):
        for _ in range(2):
            x = F.conv2d(F.group_norm(x, 2, gain), w)
        return x

    assert "group norms" in check(fn, [torch.randn(1, 10, 6, 6), torch.randn(10, 10, 3, 3), torch.randn(10)], 2).summary


def test_a_norm_inside_a_stretch_is_not_tried_in_eagers_layout():
    def rules(*layers):
        model = nn.Sequential(*layers).to("meta")
        graph = trace_function(*flat(model, torch.empty(2, 64, 256, 256, device="meta")))
        return {proposal.rule for proposal in propose(graph, H100)}

    conv = functools.partial(nn.Conv2d, 64, 64, 3, padding=1)
    assert "norm" in rules(conv(), nn.GroupNorm(8, 64)) - rules(conv(), nn.GroupNorm(8, 64), conv())


@pytest.mark.parametrize("seed", range(5))
def test_upsampling_is_folded_and_infinities_land_where_the_model_puts_them(seed):
    rng, dtype = random.Random(seed), (torch.float32, torch.float16)[seed % 2]
    factors, kernel = [((2, 2), (3, 3)), ((2, 2), (5, 3)), ((1, 2), (1, 3)), ((4, 2), (5, 5)), ((2, 1), (3, 1))][seed]
    padding, filters = [rng.randrange(size) for size in kernel], rng.choice([3, 24])
    x = scattered(rng, 2, 3, 9, 11, dtype=dtype).clone()
    x[1, 0, 2, 2], x[1, 1, 3, 3], x[1, 2, 7, 9] = torch.inf, -torch.inf, torch.nan

    def fn(x, weight, bias):
        large = F.interpolate(x, scale_factor=factors, mode="nearest-exact" if seed == 2 else "nearest")
        return F.leaky_relu(F.conv2d(large, weight, bias if seed else None, padding=padding))

    weights = [scattered(rng, *shape, dtype=dtype) for shape in ((filters, 3, *kernel), (filters,))]
    case = Case(RULE, fn, [x, *weights], 2, ANY_SIZE)
    replacement, exact = case.replacement(), case.exact()
    (found,) = replacement.run(case.data, replacement.prepare(case.weights))
    bound = 4 * torch.finfo(dtype).eps * exact[0].abs().max().item()
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=bound, equal_nan=True)
    assert "upsampling folded in" in case.proposal.summary and "torch.ops" not in run_of(case.proposal)


def test_float16_taps_whose_sum_overflows_give_the_models_answer():
    fn, (x, weight), _ = flat(upsampler(2, 2, bias=False).half(), torch.randn(1, 2, 4, 4).half() / 64)
    assert check(fn, [x, torch.full_like(weight, 4e4)], 1)


@pytest.mark.parametrize(
    ("up", "conv"),
    [
        ({"scale_factor": 2, "mode": "bilinear"}, {}),
        ({"scale_factor": 2.1}, {}),  # the size is doubled, but the pixels are others
        ({"size": (12, 16)}, {}),
        ({"scale_factor": 2}, {"stride": 2}),
        ({"scale_factor": 2}, {"dilation": 2}),
        ({"scale_factor": 2}, {"kernel_size": 4}),
    ],
)
def test_other_upsampling_is_not_folded(up, conv):
    model = nn.Sequential(nn.Upsample(**up), nn.Conv2d(4, 4, **{"kernel_size": 3} | conv))
    assert not Case(RULE, *flat(model, torch.randn(1, 4, 8, 8)), ANY_SIZE).proposals


@pytest.mark.parametrize(("side", "folded"), [(8, False), (64, True)])
def test_upsampling_is_folded_only_where_the_larger_weight_pays(side, folded):
    model, x = upsampler(1280, 1280).to("meta", torch.bfloat16), torch.empty(2, 1280, side, side, device="meta")
    found = propose(trace_function(*flat(model, x.bfloat16())), H100, only=[RULE])
    assert [proposal.beats_floor for proposal in found] == [True] * folded


@pytest.mark.parametrize(
    ("sizes", "shape", "dtype"),
    [
        ((72, 5, 24, 2), (2, 5, 7), torch.float16),
        ((12, 70, 9, 1, nn.ReLU, nn.Hardsigmoid), (2, 1100), torch.float32),
        ((20, 1, 16, 3), (3, 2, 3, 2), torch.float32),
    ],
)
def test_squeeze_and_excitation_leaves_no_pass_of_its_own(sizes, shape, dtype):
    x = torch.randn(shape[0], sizes[0], *shape[1:], dtype=dtype)
    x.view(-1)[-1] = torch.nan
    fn, tensors, weights = flat(Excited(*sizes).to(dtype), x)
    (proposal,) = matches_float64(RULE, fn, tensors, weights, structs.replace(ANY_SIZE, device="cuda"))
    assert "squeeze-and-excitation" in proposal.summary
    assert not any(f"aten.{op}" in run_of(proposal) for op in ("mean", "mul", "sigmoid"))


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.Conv2d(10, 10, 3), nn.GroupNorm(2, 10), nn.SiLU(), nn.Conv2d(10, 10, 2)),
        lambda: upsampler(2, 8),
        lambda: Excited(8, 2, 8),
    ],
)
def test_each_passes_the_gates(model):
    model = model().half()
    width = next(layer.in_channels for layer in model.modules() if isinstance(layer, nn.Conv2d))
    assert_gated(RULE, *flat(model, torch.randn(1, width, 6, 6).half()), ANY_SIZE)


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_the_kernels_fit_every_gpu(arch):
    model = nn.Sequential(upsampler(320, 320), nn.GroupNorm(32, 320), nn.Conv2d(320, 320, 3), Excited(320, 80, 128))
    tensors = flat(model.to("meta", torch.bfloat16), torch.empty(8, 320, 32, 32, dtype=torch.bfloat16, device="meta"))
    case = Case(RULE, *tensors, environment(f"sm_{arch}"))
    kernels = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert "upsampling folded in, squeeze-and-excitation, group norms" in case.proposal.summary
    assert max(kernel.metadata.shared for kernel in kernels) <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "network",
    [
        lambda: decoder(128, 32, (128, 128), torch.bfloat16, "cuda", batch=1, up=True),
        lambda: decoder(320, 32, (32, 32), torch.float16, "cuda"),
        lambda: decoder(64, 8, (8, 32, 32), torch.bfloat16, "cuda"),
        lambda: decoder(64, 8, (64, 64), torch.float32, "cuda"),
        lambda: flat(upsampler(512, 512).cuda().bfloat16(), torch.randn(1, 512, 64, 64).cuda().bfloat16()),
        lambda: flat(Excited(144, 6, 24).cuda().bfloat16(), torch.randn(24, 144, 56, 56).cuda().bfloat16()),
        lambda: flat(Excited(1152, 48, 192).cuda().bfloat16(), torch.randn(24, 1152, 7, 7).cuda().bfloat16()),
    ],
)
def test_real_sizes_pass_the_gates_on_a_gpu(network, frozen):
    assert_gated(RULE, *network(), frozen=frozen)
