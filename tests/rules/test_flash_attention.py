import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.graph.cross_compile import cross_compile
from kopt.graph.printing import op_names
from tests.proposals import H100, Case, assert_gated, environment, scattered

aten = torch.ops.aten
LOWEST = torch.finfo(torch.float32).min


def case(fn, *tensors, weights=0, where=None):
    return Case("flash_attention", fn, tensors, weights, where)


def normal(*shapes, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def check(made, *configs, bound=2e-6):
    """The rule takes the whole function, and each row is right to `bound` of its own size."""
    assert len(op_names(made.region, range(len(made.region.nodes)))) == len(
        op_names(made.graph, range(len(made.graph.nodes)))
    )
    exact = made.fn(*(x.double() if x.is_floating_point() else x for x in made.tensors))
    for config in configs or [{}]:
        found = made.run(made.configs[0] | config).double()
        assert torch.equal(found.isnan(), exact.isnan())
        assert ((found - exact).abs().nan_to_num() <= bound * exact.nan_to_num().abs().amax(-1, keepdim=True)).all()


def plain(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def math_form(q, k, v, mask=None, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, mask, **options)


SMALL = {"BM": 16, "BN": 16}


@pytest.mark.parametrize("seed", range(6))
def test_float32_matches_float64_on_odd_shapes_and_strides(seed):
    rng = random.Random(seed)
    batch = [rng.randint(1, 2) for _ in range(rng.randint(1, 3))]
    m, n = rng.choice([1, 5, 37]), rng.choice([1, 19, 45])
    d, e = (rng.choice([1, 7, 24, 40, 96]) for _ in "de")
    q, k, v = scattered(rng, *batch, m, d), scattered(rng, *batch[1:] or batch, n, d), scattered(rng, *batch, n, e)
    made = case(lambda *x: plain(*x).transpose(-2, -3).contiguous(), q, k, v, weights=seed % 3)
    check(made, {"BM": 32, "BN": 32, "AHEAD": seed % 2 == 0}, bound=2e-6 if e > 1 else 2e-5)


def test_its_products_are_not_tried_one_by_one():
    tensors = normal(*[(2, 9, 16)] * 3)
    assert case(plain, *tensors).proposals and not Case("split_matmul", plain, tensors).proposals


def test_a_small_value_keeps_its_precision_beside_a_large_one():
    q, k, v = normal(*[(1, 1, 40, 16)] * 3)
    v *= torch.logspace(-15, 15, 40)[:, None]
    made = case(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q * 1e12, k * 1e-12, v)
    check(made, SMALL | {"AHEAD": True}, {})


@pytest.mark.parametrize("ahead", [False, True])
def test_keys_far_from_zero_cost_no_precision(ahead):
    q, k, v = normal((2, 3, 20, 24), (2, 1, 21, 24), (2, 1, 21, 24))
    check(case(plain, q, k + 1e4 * k[:, :, :1].sign(), v), SMALL | {"AHEAD": ahead}, bound=4e-6)


def windows(q, k, v, scale, bias, mask):
    return (q @ k.mT * scale + bias + mask).softmax(-1) @ v


@pytest.mark.parametrize(("scale", "centred"), [((3, 1, 1), True), ((20, 1), True), ((21,), False)])
def test_keys_are_centred_under_biases_and_scales_of_whole_rows(scale, centred):
    q, k, v, *others = normal((2, 3, 20, 8), (2, 3, 21, 8), (2, 3, 21, 8), scale, (3, 20, 21), (2, 1, 20, 21))
    made = case(windows, q, k + (1e4 if centred else 1) * k[:, :, :1].sign(), v, *others, weights=3)
    assert ("CENTRE=True" in made.proposal.source) == centred
    check(made, bound=6e-6)


@pytest.mark.gpu
def test_many_windows_with_a_scale_a_bias_and_a_mask_pass_the_gates():
    q, k, v, bias, mask = normal(*[(640, 3, 49, 32)] * 3, (3, 49, 49), (640, 1, 49, 49), device="cuda")
    operands = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, q.new_full((3, 1, 1), 10), 8 + bias
    assert_gated("flash_attention", windows, [*operands, (mask > 1) * -100.0], weights=3)


def test_scores_are_not_shifted_against_a_fill_that_replaces_some():
    q, k, v = normal(*[(1, 20, 8)] * 3)
    fn = lambda q, k, v, keep: torch.where(keep, q @ k.mT, -3.0).softmax(-1) @ v  # noqa: E731
    check(case(fn, q / 10, k + 10, v, torch.arange(20) < 9), bound=4e-6)


def test_tf32_takes_one_product_only_where_the_graph_would():
    tensors, where = normal(*[(1, 1, 20, 16)] * 3), environment("x86_64", "tf32")
    made = case(plain, *tensors, where=where)
    assert [config["LOW"] for config in made.configs] == [False, True]
    check(made, {"AHEAD": True}, bound=2e-3)
    check(made, made.configs[-1])
    check(case(F.scaled_dot_product_attention, *tensors, where=where))


STEPS = {
    "soft cap": lambda s, keep: ((s / 3).tanh() * 3).masked_fill(~keep, -math.inf).softmax(-1),
    "finite fill": lambda s, keep: torch.where(keep, s, -1e9).softmax(-1),
    "bias": lambda s, keep: (s + ~keep * LOWEST).softmax(-1),
    "safe": lambda s, keep: aten._safe_softmax(s + keep.float().log(), -1),
    "two masks": lambda s, keep: (s.masked_fill(keep, LOWEST) + ~keep * LOWEST).softmax(-1),
    "relu": lambda s, keep: s.masked_fill(~keep, -math.inf).relu(),
    "gate": lambda s, keep: s.sigmoid() * keep,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_mask_may_hold_anything_and_hide_whole_rows(name):
    rows, keys = torch.arange(32)[:, None], torch.arange(69)
    keep = (keys >= 2 * rows - 15) & (keys < rows + 33) & (rows != 20)
    keep[25, 50] = False
    tensors = normal((1, 32, 8), (1, 69, 8), (1, 69, 8))
    made = case(lambda q, k, v, keep: STEPS[name](q @ k.mT * 0.3, keep) @ v, *tensors, keep, weights=1)
    check(made, SMALL)


@pytest.mark.parametrize(
    ("fill", "size", "skips"), [(-65504.0, 1, True), (-65504.0, 300, False), (-1e30, 300, True), (-1e30, 1e15, False)]
)
def test_a_finite_fill_hides_only_the_scores_that_it_outweighs(fill, size, skips):
    q, k, v = normal((1, 17, 8), (1, 256, 8), (1, 256, 8))
    fn = lambda q, k, v, keep: (q @ k.mT + torch.where(keep, 0.0, fill)).softmax(-1) @ v  # noqa: E731
    made = case(fn, q * size, k * size, v, torch.arange(256) < 70, weights=1)
    check(made, {"BN": 128})
    # The spans stay as they were prepared, so a key that is no longer hidden counts only if its block is read.
    replacement = made.replacement(made.configs[0] | {"BN": 128})
    mask, spans = replacement.prepare(made.weights)
    shown = mask.index_fill(-2, torch.arange(4, 8), -1)  # the words of the keys from 128
    before, after = (replacement.run(made.data, [x, spans])[0] for x in (mask, shown))
    assert torch.equal(before, after) == skips


def test_the_math_form_keeps_float32_accuracy_for_grouped_16_bit_heads():
    def layer(x, keep):
        q, k, v = (part.unflatten(-1, (-1, 24)).transpose(1, 2) for part in x.split([96, 48, 48], -1))
        return math_form(q, k, v, keep, enable_gqa=True).transpose(1, 2).flatten(2)

    (x,), keep = normal((1, 21, 192), dtype=torch.float16), (torch.arange(21) != 3)[:, None].expand(1, 1, 21, 21)
    made = case(layer, x, keep)
    assert {made.region.tensor(i).dtype for i in made.region.inputs} == {"float16", "bool"}
    assert (made.run() != layer(x.double(), keep).half()).float().mean() < 0.01


def test_a_fused_call_gives_each_key_head_to_neighbouring_queries():
    tensors = normal((1, 4, 5, 8), *[(1, 2, 7, 8)] * 2)
    check(case(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True), *tensors))


def test_windows_take_a_scale_and_a_bias_by_head_and_a_mask_by_window():
    def windows(q, k, v, scale, bias, mask):
        scores = (q @ k.mT * scale + bias).view(2, 2, 2, 9, 9) + mask[:, None]
        return scores.view(4, 2, 9, 9).softmax(-1) @ v

    check(case(windows, *normal(*[(4, 2, 9, 4)] * 3, (2, 1, 1), (2, 9, 9), (2, 9, 9)), weights=2))


def test_a_bias_inside_the_first_product_is_a_mask():
    def layer(q, k, v, bias):
        return (torch.baddbmm(bias, q * 0.5, k.mT, alpha=0.7).softmax(-1) @ v).transpose(0, 1).contiguous()

    check(case(layer, *normal(*[(3, 11, 8)] * 3, (1, 11, 11))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_single_queries_share_their_keys_and_split_them(dtype):
    def decode(q, k, v, keep):
        k, v = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, keep)

    keep = torch.arange(600) < torch.tensor([333, 0]).view(2, 1, 1, 1)
    made = case(decode, *normal((2, 3, 1, 24), *[(2, 1, 600, 24)] * 2, dtype=dtype), keep)
    assert "PACK=True" in made.proposal.source
    assert made.configs[0]["SPLITS"] > 1
    check(made, {"BN": 256}, bound=16 * torch.finfo(dtype).eps)


def causal(q, k, v, tril):
    scores = (q @ k.mT * 0.2).masked_fill(tril == 0, -math.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).contiguous()


def test_passes_the_gates():
    assert_gated("flash_attention", causal, [*normal(*[(1, 1, 30, 24)] * 3), torch.ones(30, 30).tril()], weights=1)


def with_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights.mean(1)


@pytest.mark.parametrize(
    ("fn", "width", "dtype", "arch"),
    [
        (with_weights, 8, torch.float32, "sm_90"),
        (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, 8, torch.float32, "sm_90"),
        (lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v, 8, torch.float32, "sm_90"),
        (lambda q, k, v: v @ (q @ k.mT).softmax(-1), 8, torch.float32, "sm_90"),
        (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1)) @ v, 8, torch.float32, "sm_90"),
        (lambda q, k, v: math_form(q, k, v, dropout_p=0.5), 8, torch.float32, "sm_90"),
        (plain, 8, torch.float64, "sm_90"),
        (plain, 8, torch.float32, "sm_75"),
        (plain, 130, torch.float32, "sm_90"),
        (plain, 260, torch.float16, "sm_90"),
    ],
)
def test_declines_what_the_kernel_cannot_do(fn, width, dtype, arch):
    assert not case(fn, *normal(*[(2, 2, 8, width)] * 3, dtype=dtype), where=environment(arch)).proposals


def meta_case(dtype, width, length, where):
    tensors = [torch.empty(32, 8, length, width, dtype=dtype, device="meta")] * 3
    return case(plain, *tensors, where=where)


def test_on_hopper_the_products_are_warpgroup_wide_and_the_loads_asynchronous():
    made = meta_case(torch.bfloat16, 64, 512, H100)
    (kernel,) = cross_compile(made.replacement(), made.data, made.weights)
    assert "wgmma" in kernel.asm["ptx"]
    assert "cp.async.cg" in kernel.asm["ptx"]


def test_the_widest_float32_heads_fit_the_smallest_gpu():
    made = meta_case(torch.float32, 128, 256, environment("sm_86"))
    assert all(
        x.metadata.shared <= 99 * 1024 for x in cross_compile(made.replacement(), made.data, made.weights, arch=86)
    )


def padded(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep).transpose(1, 2).flatten(2)


def grouped(q, k, v, keep):
    return padded(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1), keep)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fn", "dtype", "m", "n", "width"),
    [
        (causal, torch.float32, 512, 512, 96),
        (padded, torch.float32, 49, 49, 32),
        (padded, torch.bfloat16, 512, 512, 64),
        (math_form, torch.bfloat16, 128, 128, 64),
        (grouped, torch.float16, 1, 2000, 128),
    ],
)
def test_passes_the_gates_on_a_gpu(fn, dtype, m, n, width):
    keys = (4, 2 if fn is grouped else 8, n, width)
    tensors = normal((4, 8, m, width), keys, keys, dtype=dtype, device="cuda")
    keep = torch.ones(m, n, dtype=torch.bool, device="cuda").tril(n - m)
    assert_gated("flash_attention", fn, [*tensors, keep], weights=int(fn is causal))
