import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from products import (
    HALF,
    TF32,
    assert_close,
    found,
    gated,
    joined,
    normal,
    normed_gated,
    odd_case,
    problems,
    residual,
    rms,
    spelt_gelu,
)
from proposals import H100, Case, assert_gated, environment, proposed_by, scattered

from kopt.gates.region import RegionGate
from kopt.graph.convert import tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.trace import trace_function
from kopt.rules.matmul import fused_mlp


@pytest.mark.parametrize("name", ["residual", "gated", "siblings", "halved", "joined"])
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_fused_products_match_float64_on_odd_shapes_and_strides(name, dtype):
    rng = random.Random(f"{name}{dtype}")
    for where in (TF32, environment("sm_80", "tf32")):
        n = rng.randrange(40, 150) if dtype == HALF else rng.randrange(512, 530)
        case = odd_case("fused_matmul", name, rng, rng.randrange(33, 100), n, rng.randrange(1, 150), dtype, where)
        assert len(case.proposals) == 1
        assert_close(case, rng.choice(case.configs))


@pytest.mark.parametrize("stay", [0, 1])
def test_a_tile_that_spills_into_the_next_part_of_a_cat_leaves_no_trace(stay):
    tensors = normal((70, 24), (70, 8), (70, 16), (40, 24), (40,))
    case = Case("fused_matmul", joined, tensors, 2, H100)
    assert "within=(8, 64)" in case.proposal.source
    assert_close(case, case.configs[0] | {"STAY": stay})


@pytest.mark.parametrize(
    ("fn", "ops"),
    [
        (lambda y: y[..., :32].sigmoid() * y[..., 32:], "mm sigmoid mul"),
        (lambda y: y[..., -32:].sigmoid() * y[..., :-32], "mm sigmoid mul"),
        (lambda y: torch.mul(*y.split([32, 32], -1)), "mm mul"),
        (lambda y: (z := y.view(2, 40, 2, 32))[:, :, 1].tanh() * z[:, :, 0], "mm tanh mul"),
        (lambda y: y[..., ::2] * y[..., 1::2], None),
        (lambda y: y[..., :32] * y[..., 16:48], None),
        (lambda y: torch.mul(*y.chunk(2, 1)), None),
        (lambda y: torch.mul(*y.transpose(0, 1).chunk(2, -1)), None),
        (lambda y: y[:, 1:, :32] * y[:, 1:, 32:], None),
        (lambda y: y[..., :32] * y[..., 32:] * y[..., :1], None),
        (lambda y: (torch.mul(*y.chunk(2, -1)), y), None),
    ],
)
def test_one_weight_is_a_gated_pair_only_if_its_halves_are_all_that_is_read(fn, ops):
    proposals = found(lambda x, w: fn(F.linear(x, w)), [(2, 40, 16), (64, 16)], 1)
    assert proposals == [("fused_matmul", ops)] * bool(ops)


@pytest.mark.parametrize(
    ("fn", "other", "taken"),
    [
        (lambda y, z: torch.cat([z, y], -1), (40, 8), True),
        (lambda y, z: torch.cat([z, y], -1), (40, 64), False),
        (lambda y, z: torch.cat([z, y], 0), (8, 64), False),
        (lambda y, z: torch.cat([z.float(), y], -1), (40, 8), False),
        (lambda y, z: torch.cat([y, z, y], -1), (40, 8), False),
        (lambda y, z: (torch.cat([z, y], -1), y), (40, 8), False),
    ],
)
def test_a_cat_is_taken_only_along_columns_that_are_mostly_the_products(fn, other, taken):
    ((_, ops),) = found(lambda x, z, w: fn(F.linear(x, w).sin(), z), [(40, 16), other, (64, 16)], 1)
    assert ops == "mm sin" + " cat" * taken


def test_a_gated_pair_is_found_among_other_readers_of_a_cast():
    def parallel(x, gate, up, b, q):
        return gated(h := x.float().cos().half(), gate, up, b), F.linear(h, q)

    shapes = [(2, 40, 16), (24, 16), (24, 16), (24,), (8, 16)]
    assert found(parallel, shapes, 4) == [("fused_matmul", "mm silu addmm mul")]


@pytest.mark.parametrize(
    ("rule", "fn", "k", "tried"),
    [
        ("fused_matmul", lambda y, w: F.silu(y) @ w, 4096, True),
        ("fused_matmul", lambda y, w: F.silu(y) @ w, 16384, False),
        ("fused_matmul", lambda y, w: F.silu(y).flip(0) @ w, 4096, False),
        ("library_activation", lambda y, w: F.relu(y) @ w, 16384, True),
        ("library_activation", lambda y, w: torch.cat([F.relu(y), w[:, :64]]) @ w, 4096, False),
    ],
)
def test_a_product_near_its_floor_is_tried_if_a_long_enough_pass_is_saved(rule, fn, k, tried):
    tensors = [partial(torch.empty, shape, dtype=HALF, device="cuda") for shape in ((64, k), (64, k))]
    (proposal,) = proposed_by([rule], trace_function(lambda x, w: fn(F.linear(x, w), w), tensors, 1), H100)
    assert proposal.beats_floor == tried


def test_programs_that_stay_cover_every_tile(monkeypatch):
    monkeypatch.setattr("kopt.graph.replacement.ASSUMED_MULTIPROCESSORS", 7)
    case = Case("fused_matmul", residual, normal((9 * 16 + 3, 24), (9 * 16 + 3, 40), (40, 24), (40,)), 2, H100)
    assert_close(case, case.configs[0] | {"BM": 16, "BN": 16, "BK": 16, "STAY": 1})


def test_narrowed_operands_keep_tf32s_bits_across_float32s_range():
    a, b = normal((512, 8), (512, 8), dtype=torch.float32)
    a, b = a * torch.logspace(-30, 30, 512)[:, None], b * torch.logspace(6, -6, 512)[:, None]
    a[:, 0] *= 2**20
    b[:, 0] = 0
    case = Case("fused_matmul", lambda a, b: a @ b.T, [a, b], 0, TF32)
    error = case.run(case.configs[0] | {"BM": 256, "BN": 256, "BK": 16}) - case.exact()
    assert (error.abs() <= 2**-10 * (a.double().abs() @ b.double().abs().T)).all()


@pytest.mark.parametrize("name", ["residual", "gated", "siblings", "normed_gated", "layer_normed", "halved"])
def test_thin_products_match_float64_on_odd_shapes_and_strides(name):
    rng = random.Random(name)
    for m, k in ((1, rng.randrange(2, 60)), (rng.randrange(2, 17), rng.randrange(520, 1100))):
        fn, shapes, weights = problems(m, rng.randrange(5, 40), k)[name]
        tensors = [scattered(rng, *shape, dtype=HALF) for shape in shapes]
        case = Case("thin_matmul", fn, [tensors[0] / 16, *(x / 4 for x in tensors[1:])], weights, H100)
        assert len(case.proposals) == 1
        assert_close(case, rng.choice(case.configs), roundings=6)


def test_an_rms_norm_can_scale_the_sums_instead():
    """This is bfloat16's path, which the interpreter can take only in float16."""
    fn, shapes, weights = problems(3, 20, 300)["normed_gated"]
    case = Case("thin_matmul", fn, normal(*shapes), weights, H100)
    assert case.proposal.source.count("tl.bfloat16") == 1
    case.proposal = structs.replace(case.proposal, source=case.proposal.source.replace("tl.bfloat16", "tl.float16"))
    assert_close(case)
    # Before they are scaled, these values overflow float16.
    x, gain, *weights = case.tensors
    large = Case("thin_matmul", fn, [x * 8000, gain * 100, *(w / 4 for w in weights)], 3, H100)
    large.proposal = case.proposal
    assert_close(large)


def test_a_layer_norm_takes_a_row_of_one_fill_value():
    fn, shapes, weights = problems(3, 20, 300)["layer_normed"]
    tensors = normal(*shapes)
    tensors[0][1] = torch.finfo(HALF).min
    assert_close(Case("thin_matmul", fn, tensors, weights, H100))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("rule", "name", "m"),
    [
        ("fused_matmul", "siblings", 33),
        ("fused_matmul", "halved", 33),
        ("fused_mlp", "block", 16),
        ("thin_matmul", "gated", 5),
        ("thin_matmul", "layer_normed", 5),
        ("thin_matmul", "normed_gated", 5),
    ],
)
def test_16_bit_kernels_put_infinities_and_nans_where_eager_does(rule, name, m, seed, few_rows):
    fn, shapes, weights = problems(m, 20, 13)[name]
    tensors, rng = normal(*shapes), random.Random(seed)
    spoiled = tensors[0] if seed == 0 else tensors[-2]
    for special in (torch.inf, -torch.inf, torch.nan)[: spoiled.dim() + 1]:
        spoiled.view(-1)[rng.randrange(spoiled.numel())] = special
    case = Case(rule, fn, tensors, weights, H100)
    results, exact = case.replacement().run(case.data, case.replacement().prepare(case.weights)), case.exact()
    for result, wanted in zip(results, exact if isinstance(exact, tuple) else [exact], strict=True):
        torch.testing.assert_close(result.reshape(wanted.shape).double(), wanted, rtol=0, atol=0.05, equal_nan=True)


def turned_siblings(x, q, k, b):
    """With weights that lie as GPT-2's do."""
    return torch.addmm(b, x, q), x @ k


@pytest.mark.parametrize(("rule", "m"), [("fused_matmul", 70), ("thin_matmul", 5)])
@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_weights_with_their_columns_innermost_match_float64(rule, m, arch):
    tensors = normal((m, 72), (72, 136), (72, 24), (136,))
    case = Case(rule, turned_siblings, tensors, 3, environment(arch, frozen=False))
    assert "turned=True" in case.proposal.source
    assert_close(case)


@pytest.mark.parametrize(
    ("rule", "fn", "shapes", "weights"),
    [
        *(("fused_matmul", *problems(64, 48, 32)[name]) for name in ("residual", "gated", "siblings", "halved")),
        *(("thin_matmul", *problems(4, 48, 32)[name]) for name in ("siblings", "normed_halved", "layer_normed")),
        ("fused_mlp", *problems(4096, 48, 32)["block"]),
        ("fused_matmul", turned_siblings, [(64, 32), (32, 48), (32, 16), (48,)], 3),
        ("thin_matmul", turned_siblings, [(4, 32), (32, 48), (32, 16), (48,)], 3),
        ("library_activation", lambda x, w: F.relu(x @ w), [(64, 32), (32, 48)], 1),
    ],
)
def test_a_live_call_copies_no_weight_bias_or_gain(rule, fn, shapes, weights):
    case = Case(rule, fn, normal(*shapes, dtype=torch.bfloat16), weights, environment("sm_90", frozen=False))
    assert case.replacement().traced_prepare(tuple(map(tensor_type, case.weights))).nbytes == 0


@pytest.mark.parametrize(("m", "frozen", "matches"), [(128, True, True), (128, False, False), (512, False, True)])
def test_a_live_weight_is_narrowed_only_for_many_rows(m, frozen, matches):
    where = environment("sm_90", "tf32", frozen)
    assert bool(found(F.linear, [(m, 64), (512, 64)], 1, torch.float32, where)) == matches


def test_an_epilogue_goes_on_past_a_permutation():
    def fn(x, r, w, scale):
        return (F.linear(x, w).permute(2, -1, 0, 1) * scale).tanh() + r

    rng = random.Random(0)
    x, w = normal((3, 5, 7, 9), (11, 9))
    sides = [scattered(rng, *shape, dtype=HALF) for shape in ((7, 11, 3, 5), (11, 1, 5))]
    assert_close(Case("fused_matmul", fn, [x, sides[0], w, sides[1]], 2, H100))


@pytest.fixture
def few_rows(monkeypatch):
    monkeypatch.setattr(fused_mlp, "_LEAST_ROWS", 1)


@pytest.mark.parametrize("seed", range(4))
def test_two_layers_match_float64_on_odd_shapes_and_strides(seed, few_rows):
    rng = random.Random(seed)
    m, k, h, n = rng.randrange(1, 150), rng.choice([5, 37, 96]), rng.randrange(1, 150), rng.choice([3, 64, 75, 130])
    tensors = [scattered(rng, *shape, dtype=HALF) / 4 for shape in ((m, k), (m, n), (k, h), (n, h), (n,))]
    # Past the last hidden column this activation is infinite.
    case = Case("fused_mlp", lambda x, r, u, d, b: F.linear((x @ u).abs().log(), d, b) + r, tensors, 3, H100)
    assert_close(case, rng.choice(case.configs))


@pytest.mark.parametrize(
    ("fn", "m", "k", "matches"),
    [
        (lambda x, u, d: (x @ u).relu() @ d, 8192, 96, True),
        (lambda x, u, d: (x @ u).relu() @ d, 512, 96, False),
        (lambda x, u, d: (x @ u).relu() @ d, 8192, 384, False),
        (lambda x, u, d: ((h := (x @ u).relu()) @ d, h), 8192, 96, False),
        (lambda x, u, d: (x @ u).softmax(1) @ d, 8192, 96, False),
        (lambda x, u, d: (x @ u).relu().view(-1, 64) @ d[:64], 8192, 96, False),
    ],
)
def test_two_layers_are_fused_only_if_narrow_and_alone_in_reading_the_hidden_rows(fn, m, k, matches):
    assert ("fused_mlp" in dict(found(fn, [(m, k), (k, 128), (128, k)], 2))) == matches


def test_a_decoder_layer_takes_four_launches():
    def layer(x, gain, q, k, v, o, gate, up, down):
        h = rms(x, gain)
        x = x + F.linear(torch.cat([F.linear(h, q), F.linear(h, k), F.linear(h, v)], -1).cumsum(-1), o)
        return x + F.linear(normed_gated(x, gain, gate, up), down)

    shapes = [(4, 1, 64), (64,), (32, 64), (16, 64), (16, 64), (64, 64), (96, 64), (96, 64), (64, 96)]
    norm = "_to_copy pow mean add rsqrt mul _to_copy mul"
    ops = [ops for _, ops in found(layer, shapes, 8, torch.bfloat16)]
    assert ops == [f"{norm} mm mm mm", "mm add", f"{norm} mm silu mm mul", "mm add"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, g, w: (F.linear(h := rms(x, g), w), h),
        lambda x, g, w: F.linear(h := rms(x, g), w) + h,
        lambda x, g, w: F.linear(x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6), w),
        lambda x, g, w: F.linear(x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), w),
        lambda x, g, w: F.linear(x * torch.rsqrt(x.cos().pow(2).mean(-1, keepdim=True) + 1e-6), w),
        lambda x, g, w: F.linear(rms(x, g[:, None]), w),
        lambda x, g, w: F.linear(rms(x, x[0]), w),
        lambda x, g, w: F.linear(F.layer_norm(x, (16, 16)), w),
    ],
)
def test_a_norm_stays_outside_unless_it_is_over_rows_and_only_the_product_needs_it(fn):
    ((rule, ops),) = found(fn, [(16, 16), (16,), (16, 16)], 2)
    assert rule == "thin_matmul"
    assert ops in ("mm", "mm add")


@pytest.mark.parametrize(
    ("activation", "matches"),
    [
        (F.relu, True),
        (partial(F.gelu, approximate="tanh"), True),
        (spelt_gelu, True),
        (lambda x: x / 2 * (torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x)) + 1), True),
        (lambda x: F.relu(x) * 3, True),
        (F.gelu, False),
        (partial(spelt_gelu, cubic=0.0447), False),
        (partial(spelt_gelu, scale=0.8), False),
        (lambda x: x * (1.0 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3))), False),
        (lambda x: F.relu(x + 1), False),
        (lambda x: F.relu(x) + x, False),
        (lambda x: F.relu(x.bfloat16()).half(), False),
    ],
)
def test_the_library_gets_only_relu_and_tanh_gelu_however_spelt(activation, matches):
    rules = [
        rule for rule, _ in found(lambda x, w, b: activation(F.linear(x, w, b)), [(2, 40, 16), (24, 16), (24,)], 2)
    ]
    assert ("library_activation" in rules) == matches


def test_the_library_gets_no_gelu_on_a_cpu_where_it_computes_the_exact_one():
    tensors = normal((40, 16), (24, 16))
    assert not Case("library_activation", lambda x, w: spelt_gelu(F.linear(x, w)), tensors, 1, H100).proposals


def test_the_librarys_relu_matches_float64_on_odd_shapes_and_strides():
    rng = random.Random(0)
    for fn in (lambda x, w, b: F.relu(F.linear(x, w, b)), lambda x, w, b: F.relu(x @ w.T)):
        tensors = [scattered(rng, *shape, dtype=HALF) for shape in ((37, 19), (23, 19), (23,))]
        assert_close(Case("library_activation", fn, tensors, 2, H100))


@pytest.mark.parametrize(
    ("fn", "dtype", "where"),
    [
        (lambda x, w, b: F.linear(x, w, b), HALF, TF32),
        (lambda x, w, b: F.layer_norm(F.linear(x, w, b) + x, (512,)), HALF, TF32),
        (lambda x, w, b: F.linear(x, w, b).relu(), torch.float32, H100),
        (lambda x, w, b: F.linear(x, w, b).relu(), torch.float64, TF32),
        (lambda x, w, b: F.linear(x, w, b).relu(), HALF, environment("sm_75")),
        (lambda x, w, b: F.linear(x, w[:64]).sin(), torch.float32, TF32),
        (lambda x, w, b: torch.addmm(b, x, w, alpha=2).relu(), HALF, TF32),
        (lambda x, w, b: torch.addmm(b, x, w, beta=2).relu(), HALF, TF32),
        (lambda x, w, b: torch.addmm(b[:, None], x, w).relu(), HALF, TF32),
        (lambda x, w, b: torch.addmm(x[0], x, w).relu(), HALF, TF32),
        (lambda x, w, b: (x[:0] @ w).relu(), HALF, TF32),
    ],
)
def test_products_that_cannot_win_or_cannot_be_done_are_declined(fn, dtype, where):
    assert found(fn, [(512, 512), (512, 512), (512,)], 2, dtype, where) == []


@pytest.mark.parametrize(
    ("rule", "name", "sizes", "dtype"),
    [
        ("fused_matmul", "residual", (40, 24, 32), HALF),
        ("fused_matmul", "halved", (40, 24, 32), HALF),
        ("fused_matmul", "joined", (40, 24, 32), HALF),
        ("thin_matmul", "normed_gated", (4, 16, 64), HALF),
        ("fused_mlp", "block", (16, 32, 16), HALF),
    ],
)
def test_kernels_pass_the_gates_on_a_cpu(rule, name, sizes, dtype, few_rows):
    fn, shapes, weights = problems(*sizes)[name]
    assert_gated(rule, fn, normal(*shapes, dtype=dtype), weights, TF32)


def test_narrowed_operands_pass_the_gates_against_a_tf32_product():
    def tf32(x):
        return ((x.view(torch.int32) + 4096) & -8192).view(torch.float32)

    case = Case(
        "fused_matmul", lambda x, w: F.linear(x, w).tanh(), normal((8, 64), (512, 64), dtype=torch.float32), 1, TF32
    )
    replacement = case.replacement(case.configs[0] | {"BN": 512})
    gate = RegionGate(case.region, case.tensors, lambda x, w: (case.fn(tf32(x), tf32(w)),), 0, None)
    verdict = gate.judge(replacement, lambda x, w: replacement.run([x], replacement.prepare([w])))
    assert verdict.status == "passed", verdict.detail


@pytest.mark.parametrize("arch", [80, 86, 89])
@pytest.mark.parametrize(
    ("rule", "name", "m"),
    [("fused_matmul", "gated", 256), ("thin_matmul", "normed_gated", 16), ("fused_mlp", "block", 4096)],
)
def test_kernels_fit_gpus_without_tma(arch, rule, name, m):
    fn, shapes, weights = problems(m, 256, 96 if rule == "fused_mlp" else 1024)[name]
    case = Case(rule, fn, normal(*shapes, dtype=torch.bfloat16), weights, environment(f"sm_{arch}"))
    (kernel,) = cross_compile(case.replacement(), case.data, case.weights, arch)
    assert kernel.metadata.shared <= 99 * 1024
    assert "mma.sync" in kernel.asm["ptx"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "name", "sizes", "dtype"),
    [
        ("fused_matmul", "residual", (4096, 3072, 768), torch.bfloat16),
        ("fused_matmul", "gated", (1000, 2816, 1024), HALF),
        ("fused_matmul", "halved", (16384, 1152, 768), torch.bfloat16),
        ("fused_matmul", "joined", (4608, 4160, 1024), torch.bfloat16),
        ("thin_matmul", "normed_halved", (4, 8192, 3072), torch.bfloat16),
        ("fused_matmul", "siblings", (512, 768, 768), torch.bfloat16),
        ("fused_matmul", "residual", (1024, 4096, 4096), torch.float32),
        ("fused_mlp", "block", (25088, 384, 96), torch.bfloat16),
        ("thin_matmul", "normed_gated", (4, 5632, 2048), torch.bfloat16),
        ("thin_matmul", "layer_normed", (1, 768, 768), HALF),
        ("thin_matmul", "residual", (16, 2048, 5632), torch.bfloat16),
    ],
)
def test_kernels_pass_the_gates_on_a_gpu(rule, name, sizes, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    fn, shapes, weights = problems(*sizes)[name]
    assert_gated(rule, fn, normal(*shapes, dtype=dtype, device="cuda"), weights)


@pytest.mark.gpu
@pytest.mark.parametrize(("rule", "m"), [("fused_matmul", 300), ("thin_matmul", 4)])
def test_weights_with_their_columns_innermost_match_float64_on_a_gpu(rule, m):
    tensors = normal((m, 776), (776, 1032), (776, 264), (1032,), device="cuda")
    where = environment("sm_{}{}".format(*torch.cuda.get_device_capability()), frozen=False)
    case = Case(rule, turned_siblings, tensors, 3, where)
    for config in case.configs:
        assert_close(case, config)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [F.relu, spelt_gelu])
def test_the_librarys_epilogue_passes_the_gates_on_a_gpu(activation):
    tensors = normal((4096, 768), (3072, 768), (3072,), dtype=torch.bfloat16, device="cuda")
    assert_gated("library_activation", lambda x, w, b: activation(F.linear(x, w, b)), tensors, 2)
