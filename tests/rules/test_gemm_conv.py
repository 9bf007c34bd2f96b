import random

import pytest
import torch
import torch.nn.functional as F

from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement
from kopt.rules.conv import gemm_conv
from tests.convolutions import IEEE, TAILS, TF32, error, meta, normal
from tests.proposals import H100, Case, assert_gated, environment, gate, scattered

RULE = "gemm_conv"


@pytest.mark.parametrize("seed", range(12))
def test_any_geometry_and_layout_matches_float64(seed):
    rng = random.Random(seed)
    rank, transposed, groups = seed % 3 + 1, seed % 2 == 1, rng.choice([1, 1, 2])
    c_in, c_out = rng.choice([2, 3, 9]), rng.choice([1, 5, 17])
    kernel, stride, dilation = ([rng.randint(1, most) for _ in range(rank)] for most in (3, (6, 3, 2)[rank - 1], 2))
    padding, extra = [rng.randint(0, 2) for _ in kernel], [rng.randrange(step) * transposed for step in stride]
    dtype, where, bound = [(torch.float32, IEEE, 1e-6), (torch.float32, TF32, 1e-3), (torch.float16, TF32, 1e-3)][
        seed // 4
    ]
    x = scattered(
        rng, 2 if rank < 3 else 1, groups * c_in, *(rng.randint(5, (70, 9, 5)[rank - 1]) for _ in kernel), dtype=dtype
    )
    weight = scattered(rng, *((groups * c_in, c_out) if transposed else (groups * c_out, c_in)), *kernel, dtype=dtype)

    def fn(x, weight, bias):
        return torch.convolution(
            x, weight, bias if seed % 5 else None, stride, padding, dilation, transposed, extra, groups
        )

    case = Case(RULE, fn, [x, weight, scattered(rng, groups * c_out, dtype=dtype)], 2, where)
    assert error(case, case.run()) < bound


@pytest.mark.parametrize("name", TAILS)
def test_a_tail_is_fused_whole_and_keeps_nan(name):
    stride, tail = TAILS[name]

    def conv(x, weight):
        return F.conv_transpose2d(x, weight, None, stride, 1) if stride else F.conv2d(x, weight)

    x, weight = normal((2, 5, 3, 5) if stride else (2, 5, 7, 11), (5, 5, 3, 3))
    x[1, 2, 1, 1] = torch.nan
    case = Case(RULE, lambda x, s, w: tail(conv(x, w * 0.2), s), [x, *normal(conv(x, weight).shape), weight], 1, IEEE)
    assert case.proposal.site.outputs == case.graph.outputs
    torch.testing.assert_close(case.run().double(), case.exact(), rtol=3e-6, atol=3e-6, equal_nan=True)


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: F.max_pool2d(y, 3, 2),
        lambda y: F.max_pool2d(y, 2, padding=1),
        lambda y: F.max_pool2d(y, 2, dilation=2),
        lambda y: F.avg_pool2d(y, 2, ceil_mode=True),
        lambda y: F.avg_pool2d(y, 2, divisor_override=3),
        lambda y: F.max_pool3d(y, 2),
        lambda y: y.max(1),
        lambda y: y.softmax(2),
        lambda y: y.sum((1, 2)),
        lambda y: (y.sum(1), y),
    ],
)
def test_a_tail_that_the_kernel_cannot_do_stays_outside(tail):
    case = Case(RULE, lambda x, w: tail(F.conv2d(x, w)), normal((2, 3, 9, 9), (4, 3, 3, 3)), 1)
    assert case.region.nodes[case.region.outputs[0]].name == "convolution"


def test_a_long_pool_of_like_values_gathers_no_error():
    x, weight = torch.full((1, 1, 6, 10), 0.4963), *normal((32, 1, 1, 1))
    case = Case(RULE, lambda x, w: F.avg_pool2d(F.conv2d(x, w).abs(), (6, 10)), [x, weight], 1, IEEE)
    assert case.proposal.site.outputs == case.graph.outputs
    assert (case.run() / case.exact() - 1).square().mean().sqrt() < 2.5e-7


def test_a_wrong_guess_of_the_peak_is_mended(monkeypatch):
    monkeypatch.setattr(gemm_conv, "_GUESS_FROM_BYTES", 0)
    monkeypatch.setattr(gemm_conv, "_GUESS_FROM_PIXELS", 0)
    x, weight = normal((3, 3, 600), (4, 3, 2))
    x[1] *= 1e-20
    x[1, 1, 550], x[2, 0, 3] = 1e-15, 1e4
    case = Case(RULE, lambda x, w: F.conv1d(x, w, stride=10), [x, weight], 1, IEEE)
    result, exact = case.run().double(), case.exact()
    scale = torch.tensor([1, 1e-20, 1])[:, None, None]
    torch.testing.assert_close(result / scale, exact / scale, rtol=1e-5, atol=1e-5)


def test_it_declines_what_it_cannot_do_or_cannot_win():
    def proposes(*shapes, weights=1, dtype=torch.float32, where=H100, last=False):
        x, weight = meta(*shapes, dtype=dtype)
        x = x.contiguous(memory_format=torch.channels_last) if last else x
        return bool(Case(RULE, lambda x, w: F.conv2d(x, w), [x, weight], weights, where).proposals)

    large = (64, 8, 128, 128), (64, 8, 3, 3)
    assert proposes(*large)
    assert not proposes(*large, weights=0)
    assert not proposes(*large, dtype=torch.float64)
    assert not proposes(*large, where=environment("sm_75"))
    assert not proposes((1, 8, 2**14, 2**14), (64, 8, 3, 3))
    assert not proposes((1, 8, 16, 16), (64, 8, 3, 3))
    assert not proposes((32, 256, 16, 16), (256, 256, 3, 3), dtype=torch.bfloat16, last=True)


def test_one_half_is_offered_only_where_tf32_is_allowed():
    def halves(where):
        case = Case(RULE, lambda x, w: F.conv2d(x, w), normal((1, 3, 5, 5), (4, 3, 3, 3)), 1, where)
        return {config["HALVES"] for config in case.configs}

    assert (halves(TF32), halves(IEEE)) == ({1, 2}, {2})


def test_its_variant_differs_only_in_rounding_ties_away_from_zero():
    values = torch.tensor([1 + 2**-11, -1 - 2**-11, 1 + 3 * 2**-11, 1 + 2**-12, 4, 0])
    even, away = (torch.tensor([1 + tie, -1 - tie, 1 + 2**-9, 1, 4, 0]) for tie in (0, 2**-10))
    case = Case(RULE, lambda x, w: F.conv1d(x, w), [values.view(1, 1, 6), values[:4].view(4, 1, 1)], 1, TF32)
    for text, rounded in ((case.proposal.source, even), (case.proposal.variant.source, away)):
        replacement = LoadedReplacement(text)
        assert torch.equal(
            replacement.run(case.data, replacement.prepare(case.weights))[0][0], rounded[:4, None] * rounded
        )
    assert Case(RULE, case.fn, case.tensors, 1, IEEE).proposal.variant is None


@pytest.mark.parametrize(("arch", "dtype"), [(80, torch.bfloat16), (86, torch.float32), (89, torch.float16)])
def test_it_compiles_within_shared_memory(arch, dtype):
    tensors = meta((64, 16, 130, 130), (128, 16, 4, 4), dtype=dtype)
    case = Case(RULE, lambda x, w: F.conv2d(x, w), tensors, 1, environment(f"sm_{arch}"))
    compiled = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert all(kernel.metadata.shared <= 99 * 1024 for kernel in compiled)
    assert "mma.sync" in compiled[-1].asm["ptx"]


def test_it_passes_the_gates():
    tensors = normal((2, 3, 6, 9), (6, 3, 3, 3), (6,))
    assert_gated(RULE, lambda x, w, b: F.conv2d(x, w, b, padding=1).tanh(), tensors, 2, IEEE)


ON_GPU = {
    "wide": (lambda x, w, b: F.conv2d(x, w, b).relu(), (16, 64, 128, 128), (128, 64, 3, 3), (128,)),
    "narrow": (lambda x, w, b: F.max_pool3d(F.conv3d(x, w, b), 2), (32, 3, 16, 32, 32), (16, 3, 4, 4, 4), (16,)),
    "phases": (lambda x, w, b: F.conv_transpose2d(x, w, b, 2, 1).softmax(1), (16, 32, 64, 64), (32, 64, 3, 3), (64,)),
    "pool": (lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b).relu(), 7), (64, 8, 128, 128), (64, 8, 3, 3), (64,)),
    "groups": (lambda x, w, b: F.conv_transpose1d(x, w, b, 3, groups=4), (16, 32, 2**14), (32, 16, 5), (64,)),
    "mean": (lambda x, w, b: F.gelu(F.conv2d(x, w, b)).mean((2, 3)), (32, 8, 128, 128), (64, 8, 3, 3), (64,)),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_GPU)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_realistic_cases_pass_the_gates_on_a_gpu(name, dtype):
    fn, *shapes = ON_GPU[name]
    x, weight, bias = normal(*shapes, dtype=dtype, device="cuda")
    verdicts = gate(RULE, fn, [x, weight * 0.05, bias], 2, frozen=name == "wide")  # live, 16 bits cannot win there
    # The last config has two halves wherever cuDNN may be more accurate than TF32, and then only that one can pass.
    needed = verdicts[-1:] if dtype == torch.float32 and name not in ("wide", "phases") else verdicts
    assert [verdict.detail for verdict in needed if verdict.status != "passed"] == []
