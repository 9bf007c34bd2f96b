import random

import pytest
import torch
from infinities import PLANTED, assert_same, planted
from proposals import H100, Case, assert_gated, proposed_by, scattered
from torch.nn import functional

from kopt.graph.cross_compile import cross_compile
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import trace_function
from kopt.rules.reductions import extreme, fused, scan

INF, NAN = float("inf"), float("nan")


@pytest.fixture
def small(monkeypatch):
    """The rules then take tensors that the interpreter can get through."""
    monkeypatch.setattr(fused, "LEAST_ELEMENTS", 2)
    monkeypatch.setattr(scan, "LEAST_PROGRAMS", 1)
    monkeypatch.setattr(extreme, "LEAST_COLUMNS", 1)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def padded(*shape, dtype=torch.float32):
    """Contiguous along its last axis only, and not aligned."""
    return normal(*shape[:-1], shape[-1] + 3, dtype=dtype)[..., 1:-2]


def assert_exact(case, config=None, tolerance=1e-5):
    """The region is the whole function, and agrees with float64."""
    assert case.proposal.site.outputs == (case.graph.base(case.graph.outputs[0]),)
    exact = case.fn(*(x.double() if x.is_floating_point() else x for x in case.tensors))
    scale = exact.double().nan_to_num(0, 0, 0).abs().mean().item()
    found = case.run(config).double()
    torch.testing.assert_close(found, exact.double(), rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def reversed_sum(x, dim=1):
    return x.flip(dim).cumsum(dim).flip(dim)


def rms_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.mark.parametrize("seed", range(12))
def test_a_pool_matches_float64_for_any_window_and_layout(small, seed):
    rng, rank, is_max = random.Random(seed), seed % 3 + 1, seed % 2
    size = [rng.randint(2, 3) for _ in range(rank)]
    stride = [rng.randint(1, 3) for _ in size[1:]] + [size[-1] - 1]
    options = {"padding": [rng.randint(0, 1) for _ in size], "ceil_mode": rng.random() < 0.5}
    if is_max:
        options["dilation"] = [rng.randint(1, 2) for _ in size]
    else:
        options |= {"count_include_pad": seed % 4 == 0} | ({"divisor_override": 5} if seed == 10 else {})
    pool = getattr(functional, f"{'max' if is_max else 'avg'}_pool{rank}d")
    x = scattered(rng, *[2, 3][seed // 9 :], *(rng.randint(5, 8) for _ in size))
    case = Case("pool", lambda x: pool(x, size, stride, **options), [x])
    assert_exact(case, {"ROWS": rng.randint(1, 3), "BLOCK": 256, "WARPS": 4})


def test_a_channels_last_pool_takes_in_both_chains_and_pads_after_the_first(small):
    def fn(x, shift, scale):
        return torch.sigmoid(functional.avg_pool2d(x + shift, 3, 2, 1) * scale)

    x = normal(2, 5, 7, 9).contiguous(memory_format=torch.channels_last)
    case = Case("pool", fn, [x, normal(5, 7, 9), normal(5, 1, 1)], weights=2)
    assert len(case.proposal.site.nodes) == 4
    assert_exact(case)


NORMS = {
    "softmax of columns": (lambda x: (x * 2).softmax(1).sigmoid(), [(2, 11, 37)]),
    "long log-softmax": (lambda x: x.log_softmax(-1), [(3, 4099)]),
    "layer": (lambda x, w, b: x + functional.layer_norm(x, (4101,), w, b), [(3, 4101), (4101,), (4101,)]),
    "l1": (lambda x: x / x.abs().mean(1, keepdim=True), [(2, 4099)]),
    "l2": (lambda x: functional.normalize(x), [(2, 4099)]),
    "p=1 of columns": (lambda x: x / x.norm(1, dim=0).unsqueeze(0), [(7, 45)]),
    "frobenius": (lambda x: x / x.norm(), [(4099,)]),
    "rms": (rms_norm, [(2, 4099), (4099,)]),
    "shares": (lambda x: x.exp() / (x.exp().sum(1, keepdim=True) + 1), [(3, 5, 33)]),
}
CHUNKED = [{"LANES": 1, "BLOCK": 2048, "WARPS": 1, "SLACK": slack} for slack in (0, 1)]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_matches_float64_whole_in_two_launches_and_in_a_relay(small, name):
    fn, shapes = NORMS[name]
    case = Case("norm", fn, [padded(*shape) for shape in shapes], weights=len(shapes) - 1)
    for config in [None, *CHUNKED * (shapes[0][-1] > 4096)]:
        assert_exact(case, config)


@pytest.mark.parametrize(("groups", "side"), [(2, (3, 5)), (1, (2100,)), (2, (2048,)), (None, (4099,))])
def test_group_and_instance_norms_find_each_channels_weight_far_from_zero(small, groups, side):
    def fn(x, w, b):
        return functional.group_norm(x, groups, w, b) if groups else functional.instance_norm(x, weight=w, bias=b)

    channels = 2 * (groups or 1)
    case = Case("norm", fn, [normal(2, channels, *side) + 300, padded(channels), normal(2 * channels)[::2]], weights=2)
    for config in [None, *CHUNKED * (len(side) == 1)]:
        assert_exact(case, config, tolerance=2e-4)


def test_a_mean_near_zero_is_as_exact_as_a_plain_sum(small):
    x = normal(16, 2, 4096)
    x[..., 0] = 0  # where the result is the mean alone
    case = Case("norm", lambda x: functional.group_norm(x, 1), [x])
    assert (case.run() - case.exact())[..., 0].square().mean().sqrt() < 3e-9


@pytest.mark.parametrize("name", ["long log-softmax", "layer"])
def test_a_relay_gives_the_same_bits_when_its_programs_start_too_soon(small, name):
    fn, shapes = NORMS[name]
    case = Case("norm", fn, [padded(*shape) for shape in shapes], weights=len(shapes) - 1)
    # With no lag, a row's first program finds two of its three chunks not yet posted.
    assert case.run(CHUNKED[1] | {"SLACK": -3}).equal(case.run(CHUNKED[0]))


def test_a_chunked_softmax_keeps_masked_chunks_nan_and_zeros(small):
    x = normal(4, 4100)
    x[0, :4096], x[1], x[2, 3000], x[3] = -INF, -INF, NAN, 0
    assert_exact(Case("norm", lambda x: x.softmax(1), [x]), CHUNKED[1])
    assert_exact(Case("norm", functional.normalize, [x[2:]]), CHUNKED[1])


def test_a_16_bit_norm_reads_and_writes_16_bits(small):
    case = Case("norm", rms_norm, [normal(2, 4100, dtype=torch.bfloat16), normal(4100, dtype=torch.bfloat16)], 1)
    assert case.data[0].dtype == torch.bfloat16
    assert_exact(case, tolerance=1e-2)


SCANS = {
    "reversed in runs": (reversed_sum, [normal(3, 76)]),
    "reversed, odd": (lambda x: reversed_sum(x, -1).tanh(), [padded(3, 75)]),
    "reversed columns": (reversed_sum, [padded(2, 37, 33)]),
    "product": (lambda x: (1 + x / 9).cumprod(0), [padded(37, 35)]),
    "masked": (lambda x, mask: (x * mask).cumsum(1), [padded(3, 75), normal(3, 75) > 0]),
    "past float32 in runs": (lambda x: x.cumprod(1), [torch.tensor([0, 1e30, 1e30, 2, 1e-30, 1e-30] * 12)[None]]),
    "infinite": (reversed_sum, [normal(2, 72).index_fill(1, torch.tensor([40]), INF)]),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_matches_float64_across_blocks(small, name):
    assert_exact(
        Case("scan", *SCANS[name]), {"LANES": 2 if SCANS[name][1][0].shape[-1] > 64 else 32, "BLOCK": 32, "WARPS": 4}
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_product_that_vanishes_in_one_block_keeps_an_earlier_infinity(small, reverse):
    x = torch.full((2, 72), -0.01)
    x[0, 3], x[0, 68] = INF, -INF
    fn = lambda x: (x.flip(1).cumprod(1).flip(1) if reverse else x.cumprod(1)) * 2  # noqa: E731
    assert_same(Case("scan", fn, [x]).run({"LANES": 2, "BLOCK": 32, "WARPS": 4}), fn(x.double()))


EXTREMES = [
    ("pool", lambda x: functional.max_pool1d(x, 3, 2, 1), (1, 2, 9), None),
    ("pool", lambda x: functional.avg_pool1d(x, 3, 2, 1), (1, 2, 9), None),
    ("norm", lambda x: x.softmax(0), (3, 32), None),
    ("norm", lambda x: x.log_softmax(1), (2, 4099), CHUNKED[0]),
    ("norm", lambda x: functional.layer_norm(x, (4099,)), (2, 4099), CHUNKED[0]),
    ("norm", lambda x: x - x.mean(0), (3, 32), None),
    ("norm", lambda x: functional.normalize(x, dim=0), (3, 32), None),
    ("scan", reversed_sum, (2, 40), {"LANES": 2, "BLOCK": 16, "WARPS": 4}),
    ("scan", lambda x: x.cumprod(1), (2, 20), {"LANES": 2, "BLOCK": 16, "WARPS": 4}),
    ("extreme", lambda x: x.amax(0), (16, 128), None),
]


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize(("rule", "fn", "shape", "config"), EXTREMES)
def test_infinities_and_nans_come_out_as_in_the_graph(small, rule, fn, shape, config):
    x, rng = normal(*shape), random.Random(0)
    case = Case(rule, fn, [x])
    for given in [*(planted(rng, normal(*shape), values) for values in PLANTED), x * 0 - INF]:
        x.copy_(given)
        assert_same(case.run(config), case.exact())


@pytest.mark.parametrize(
    "fn",
    [lambda x: x.argmax(1), lambda x: (-x).argmin(1), lambda x: x.max(1)[0], lambda x: x.amin(1, keepdim=True)],
)
def test_an_extreme_takes_the_first_of_a_tie_and_the_first_nan(small, fn):
    x = padded(2, 19, 131).round_()
    x[0, 4::7, 5], x[0, :, 6], x[0, :, 7] = NAN, -INF, INF
    assert_exact(Case("extreme", fn, [x]), tolerance=0)


def proposals(fn, *shapes, weights=0):
    tensors = [torch.empty(x, device="meta") if isinstance(x, tuple) else x for x in shapes]
    graph = trace_function(fn, tensors, weights)
    return graph, proposed_by(["pool", "norm", "scan", "extreme"], graph, H100)


DECLINED = {
    "a small tensor": (lambda x: x.softmax(1), (64, 65536)),
    "short rows": (lambda x: functional.layer_norm(x, (768,)), (2**15, 768)),
    "float64": (lambda x: x.double().cumsum(1), (4096, 4096)),
    "separate windows": (lambda x: functional.max_pool2d(x, 2), (8, 64, 256, 256)),
    "a pool's indices": (lambda x: functional.max_pool2d(x, 3, 1, return_indices=True), (8, 64, 256, 256)),
    "a huge window": (lambda x: functional.avg_pool2d(x, 31, 1), (8, 64, 256, 256)),
    "another row's sum": (lambda x: x / x.sum(1), (8192, 8192)),
    "a sum that is returned": (lambda x: (x / (total := x.sum(1, keepdim=True)), total), (2048, 8192)),
    "scattered dimensions": (lambda x: x / x.sum((0, 2), keepdim=True), (64, 64, 8192)),
    "a 3-norm": (lambda x: functional.normalize(x, 3), (2048, 8192)),
    "batch statistics": (lambda x: functional.batch_norm(x, None, None, training=True), (8, 64, 256, 256)),
    "few rows to scan": (lambda x: x.cumsum(1), (2, 2**24)),
    "a contiguous argmax": (lambda x: x.argmax(1), (2**17, 256)),
}


@pytest.mark.parametrize("name", DECLINED)
def test_declines(name):
    assert proposals(*DECLINED[name])[1] == []


def test_a_scan_does_not_take_in_flips_of_another_axis(small):
    case = Case("scan", lambda x: x.flip(0).cumsum(1).flip(0), [normal(3, 40)])
    assert [node.name for node in case.region.nodes] == ["input", "cumsum"]


@pytest.mark.parametrize(
    ("fn", "shape"), [(functional.normalize, (2**15, 2**16)), (reversed_sum, (2**15, 2**15))], ids=["relay", "scan"]
)
def test_long_rows_compile_to_wide_loads_and_stores(fn, shape):
    graph, (proposal,) = proposals(fn, shape)
    assert extract(graph, proposal.site).tensor(0).shape == shape
    (kernel,) = cross_compile(LoadedReplacement(proposal.source), [torch.empty(shape, device="meta")], [], 80)
    moves = [line for line in kernel.asm["ptx"].splitlines() if "ld.global" in line or "st.global" in line]
    assert moves
    assert all(".v4." in line for line in moves)


def group_norm(x, weight, bias):
    return functional.silu(functional.group_norm(x, 2, weight, bias))


def gate_inputs(shapes, dtype=torch.float32):
    """The tensors, and how many of them are weights."""
    tensors = [normal(*shape, dtype=dtype) for shape in shapes]
    return tensors, len(shapes) - 1


@pytest.mark.parametrize(
    ("rule", "fn", "shapes"),
    [
        ("pool", lambda x: functional.max_pool1d(x, 3, 2, 1), [(1, 2, 61)]),
        ("norm", group_norm, [(2, 4, 130), (4,), (4,)]),
        ("scan", reversed_sum, [(8, 41)]),
        ("extreme", lambda x: x.max(0), [(16, 130)]),
    ],
)
def test_passes_the_gates(small, rule, fn, shapes):
    assert_gated(rule, fn, *gate_inputs(shapes))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("rule", "fn", "shapes"),
    [
        ("pool", lambda x: functional.max_pool2d(x, 4, 1, 1), [(4, 32, 256, 256)]),
        ("pool", lambda x: functional.avg_pool3d(x, 3, 2, 1), [(2, 8, 64, 64, 128)]),
        ("norm", group_norm, [(16, 16, 258, 258), (16,), (16,)]),
        ("norm", functional.normalize, [(512, 65535)]),
        ("norm", lambda x: x.softmax(1), [(64, 393216)]),
        ("norm", lambda x: x.softmax(1), [(8, 128, 96, 96)]),
        ("scan", reversed_sum, [(1024, 16384)]),
        ("scan", lambda x: x.cumprod(0), [(32, 2**18)]),
        ("extreme", lambda x: x.max(1), [(32, 256, 4095)]),
    ],
)
def test_passes_the_gates_on_a_gpu(rule, fn, shapes, dtype):
    tensors, weights = gate_inputs(shapes, dtype)
    assert_gated(rule, fn, [x.cuda() for x in tensors], weights)
