import random
import re

import pytest
import torch
from proposals import H100, Case, assert_gated, environment, scattered
from torch.nn import functional

from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.graph.replacement import LoadedReplacement
from kopt.rules import propose
from kopt.rules.split import methods, tilings


def case(fn, *tensors, weights=0, where=None):
    return Case("split_matmul", fn, tensors, weights, where)


def meta(*shapes):
    return [torch.empty(shape, device="meta") for shape in shapes]


def normal(*shapes, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


@pytest.fixture(params=["halves", "short", "stream", "direct"])
def kernel(request, monkeypatch):
    """Makes the rule choose this kernel at sizes that the interpreter can run. `short` needs K up to 64."""
    if request.param in ("stream", "direct"):
        monkeypatch.setattr(methods, "likeliest", lambda *_: [request.param])
    elif request.param == "short":
        walking = {"BM": 64, "BN": 64, "WARPS": 4, "STAGES": 3, "STEPS": 2}
        monkeypatch.setattr(tilings, "for_halves", lambda *_: [walking])
    return request.param


def assert_float32_accurate(found, exact, magnitude):
    """The bound in the kernel's header, element by element: `magnitude` is the same product of absolute values."""
    assert found.dtype == torch.float32
    assert ((found - exact).abs() <= 2**-20 * magnitude + 2**-149).all()


def check(fn, *tensors, weights=0, configs=slice(None)):
    made = case(fn, *tensors, weights=weights)
    magnitude = fn(*(x.double().abs() for x in tensors))
    for config in made.configs[configs]:
        assert_float32_accurate(made.run(config), made.exact(), magnitude)
    return made


@pytest.mark.parametrize("seed", range(12))
def test_odd_shapes_and_strides_match_float64(seed):
    rng = random.Random(seed)
    m, n, k = (rng.choice([1, 3, 32, 65, 96, 132]) for _ in range(3))
    batch = [(), (), (3,)][seed % 3]
    a, b = scattered(rng, *batch, m, k), scattered(rng, *batch, k, n)
    pick = slice(seed // 3 % 3, seed // 3 % 3 + 1)
    if seed % 3 == 1:
        bias = scattered(rng, *[(n,), (m, 1), (m, n), ()][seed // 3])
        check(lambda a, b, c: torch.addmm(c, a, b, alpha=0.3, beta=2), a, b, bias, weights=seed % 4 % 3, configs=pick)
    elif seed % 2:
        check(lambda b, a: a @ b, b, a, weights=1, configs=pick)
    else:
        check(torch.matmul, a, b, weights=seed % 4 // 2, configs=pick)


@pytest.mark.parametrize("seed", range(3))
def test_each_kernel_takes_a_batch_with_a_bias_in_any_layout(kernel, seed):
    rng = random.Random(seed)
    m, n, k = [(130, 67, 33), (5, 70, 64), (66, 1, 3)][seed]
    bias = scattered(rng, *[(2, m, n), (2, 1, n), (m, 1)][seed])
    a, b = scattered(rng, 2, m, k), scattered(rng, 2, k, n)
    check(lambda a, b, c: torch.baddbmm(c, a, b, alpha=0.3, beta=2), a, b, bias, weights=seed, configs=slice(1))


@pytest.mark.parametrize("kernel", ["halves", "direct"], indirect=True)
def test_a_long_k_is_shared_out_and_the_bias_added_once(kernel):
    rng = random.Random(0)
    tensors = scattered(rng, 2, 5, 1030), scattered(rng, 2, 1030, 7), scattered(rng, 7)
    made = check(lambda a, b, c: torch.baddbmm(c, a, b), *tensors, configs=slice(1))
    assert made.configs[0]["PARTS"] > 1
    last_is_empty = made.configs[0] | {"PARTS": 4, "BK": 512}
    torch.testing.assert_close(made.run(last_is_empty), made.exact().float(), rtol=0, atol=1e-4)


def test_a_chain_is_computed_in_the_kernel(kernel):
    def layer(x, residual, w, bias, mean, variance):
        y = functional.linear(x, w, bias)
        y = torch.ops.aten._native_batch_norm_legit_no_training(y, None, None, mean, variance, 0.1, 1e-5)[0]
        y = y.view(2, 35, 67)
        return (functional.gelu(y) * y.sigmoid() + residual).half()

    rng = random.Random(0)
    tensors = [scattered(rng, *shape) for shape in ((70, 20), (2, 35, 67), (67, 20), (67,), (67,), (67,))]
    made = case(layer, *tensors[:-1], tensors[-1].abs() + 0.5, weights=4)
    assert made.proposal.site.outputs == made.graph.outputs
    torch.testing.assert_close(made.run(), made.exact())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kernel", "reduce"),
    [
        ("direct", lambda y: y.sum(-1)),
        ("halves", lambda y: y.mean((0, 2), keepdim=True)),
        ("short", lambda y: y.max(2).values),
        ("halves", lambda y: y.amin(2)),
        ("halves", lambda y: y.logsumexp(2, keepdim=True)),
    ],
    indirect=["kernel"],
)
def test_a_row_reduction_is_taken_in_and_keeps_nans_and_infinities(kernel, reduce):
    x, shift, w = normal((2, 5, 20), (2, 5, 131), (131, 20))
    shift[0, 0], shift[0, 1, :128], shift[1, 2, 3], shift[1, 3, 70] = -torch.inf, -torch.inf, torch.nan, torch.inf
    for added in (shift, shift.nan_to_num(0, 0, 0)):
        made = case(lambda x, added, w: reduce((x @ w.T).abs() + added), x, added, w, weights=1)
        assert made.proposal.site.outputs == made.graph.outputs
        torch.testing.assert_close(made.run(), made.exact().float(), equal_nan=True)


@pytest.mark.parametrize(("side", "diagonal"), [(torch.triu, 63), (torch.tril, -63), (torch.tril, 2**40)])
def test_a_triangle_keeps_its_last_corner_and_is_zero_elsewhere(kernel, side, diagonal):
    made = case(lambda a, b: side((a @ b).cos(), diagonal), *normal((130, 8), (8, 130)))
    assert made.proposal.site.outputs == made.graph.outputs
    torch.testing.assert_close(made.run(made.configs[0] | {"BM": 64, "BN": 64}), made.exact().float())


@pytest.mark.parametrize(
    "rest",
    [
        lambda y, w: y.relu().softmax(1),
        lambda y, w: y.relu().sum(0),
        lambda y, w: y.relu().max(1),
        lambda y, w: y.relu().view(8, 2, 16).amax(2),
        lambda y, w: y.relu().view(2, 4, 32).triu(),
    ],
)
def test_a_chain_is_left_to_the_kernel_that_reads_it_next(rest):
    made = case(lambda x, w: rest(x @ w, w), *meta((8, 32), (32, 32)), weights=1)
    assert not any(made.graph.nodes[i].name == "relu" for found in made.proposals for i in found.site.nodes)


@pytest.mark.parametrize(("other", "tries"), [(64, 2), (4096, 1)])
def test_a_minor_product_gets_no_stand_in(other, tries):
    made = case(lambda x, v, y, w: ((x @ v).relu(), y @ w), *meta((32, 32), (32, 32), (other, 32), (32, 16)))
    assert sum(0 in proposal.site.inputs for proposal in made.proposals) == tries


def test_the_count_of_rows_is_read_from_the_data(kernel):
    x, more, w = normal((5, 32), (70, 32), (8, 32))
    made = case(lambda x, w: (x @ w.T).relu(), x, w, weights=1)
    (found,) = made.replacement().run([more], made.replacement().prepare([w]))
    torch.testing.assert_close(found, made.fn(more, w))


def test_siblings_split_their_operand_once():
    def projections(x, u, v, w, bias):
        return x @ u.T, functional.linear(x, v, bias), x @ w.T

    x, *weights = normal((2, 9, 32), (40, 32), (8, 32), (8, 32), (8,))
    shared = case(projections, x, *weights, weights=4).proposals[-1]
    assert shared.site.inputs == (0, 1, 2, 4, 3)
    assert shared.source.partition("def run")[2].count("split") == 1
    replacement = LoadedReplacement(shared.source)
    found = replacement.run([x], replacement.prepare([weights[i - 1] for i in shared.site.inputs[1:]]))
    torch.testing.assert_close(found, [y.flatten(0, 1) for y in projections(x, *weights)])


def test_einsum_and_broadcast_batches_match_float64(kernel):
    rng = random.Random(0)
    x, w, y = scattered(rng, 2, 3, 4, 9), scattered(rng, 9, 5), scattered(rng, 3, 9, 5)
    check(lambda x, w: torch.einsum("bijl,lk->bijk", x, w), x, w, weights=1, configs=slice(1))
    check(torch.matmul, x, y, weights=1, configs=slice(1))


@pytest.mark.parametrize(
    ("sizes", "weights", "launch"),
    [
        ((2048, 4096, 4096), 0, "split_product"),
        ((96, 8192, 8192), 1, "split_product"),
        ((20000, 48, 20000), 0, "short_product"),
        ((200, 100000, 200), 0, "direct_product"),
        ((4, 4096, 4096), 1, "direct_product"),
    ],
)
def test_the_kernel_follows_the_roofline(sizes, weights, launch):
    m, k, n = sizes
    assert f"{launch}[" in case(torch.mm, *meta((m, k), (k, n)), weights=weights, where=H100).proposal.source


@pytest.mark.parametrize(
    ("rows", "frozen_launch", "live_launch"),
    [(8, "direct", "direct"), (128, "split", "stream"), (1024, "split", "split")],
)
def test_a_live_weight_gets_a_pass_only_if_many_rows_repay_it(rows, frozen_launch, live_launch):
    for frozen, launch in ((True, frozen_launch), (False, live_launch)):
        where = environment("sm_90", frozen=frozen)
        made = case(functional.linear, *meta((rows, 8192), (8192, 8192)), weights=1, where=where)
        assert re.search(r"= (multiply\w*)\(", made.proposal.source)[1] == f"multiply_{launch}".removesuffix("_split")
        assert made.replacement().prepares == (launch == "split")


@pytest.mark.parametrize("kernel", ["stream"], indirect=True)
def test_a_streamed_weight_may_grow_and_shrink_along_its_rows(kernel):
    x, w = normal((9, 160), (7, 160))
    growth = torch.logspace(-12, 12, 160)
    check(functional.linear, x, torch.cat([w * growth, w / growth, w.triu(100)]), weights=1, configs=slice(1))


@pytest.mark.parametrize("kernel", ["halves", "direct"], indirect=True)
def test_both_methods_pass_the_gates(kernel):
    tensors = normal((20, 40), (24, 40), (24,))
    assert_gated("split_matmul", lambda x, w, b: functional.silu(functional.linear(x, w, b)).logsumexp(1), tensors, 2)


def test_a_nan_stays_in_its_row_of_its_matrix(kernel):
    rng = random.Random(0)
    a, b = scattered(rng, 2, 130, 50).contiguous(), scattered(rng, 2, 50, 68)
    a[0, 0, 0] = torch.nan
    made = case(torch.bmm, a, b)
    found = made.run(made.configs[0])
    assert found[0, 0].isnan().all()
    assert_float32_accurate(found[:, 1:], made.exact()[:, 1:], (a.abs() @ b.abs())[:, 1:])


def test_rows_too_long_for_one_block_share_one_scale():
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 16391, generator=generator), torch.randn(16391, 3, generator=generator)
    a[:, -1] = 1e6
    made = case(torch.mm, a, b)
    assert_float32_accurate(made.run(made.configs[0] | {"BK": 1024}), made.exact(), a.abs() @ b.abs())


@pytest.mark.parametrize(
    ("kernel", "k"), [("halves", 32), ("halves", 33), ("short", 33), ("direct", 33)], indirect=["kernel"]
)
@pytest.mark.usefixtures("kernel")
class TestValues:
    def operands(self, k):
        generator = torch.Generator().manual_seed(k)
        return torch.randn(8, k, generator=generator), torch.randn(8, k, generator=generator)

    @pytest.mark.parametrize(("left", "right"), [(1e37, 1e-37), (1e-42, 1e32), (1e18, 1e18), (1e-20, 1e-20), (0, 1)])
    def test_any_magnitude_works(self, k, left, right):
        a, b = self.operands(k)
        check(lambda a, b: a @ b.T, a * left, b * right, configs=slice(1))

    def test_huge_rows_whose_product_is_small_do_not_overflow(self, k):
        a, b = self.operands(k)
        a, b = a * 1e18, b * 1e18
        a[:, 0], b[:, 0], a[:, 1], b[:, 1] = 1e25, 0, 0, 1e25
        check(lambda a, b: a @ b.T, a, b, configs=slice(1))

    def test_small_elements_keep_their_accuracy_beside_a_large_one(self, k):
        a, b = self.operands(k)
        a[:, 0], b[:, 0] = 2.0**24, 0
        check(lambda a, b: a @ b.T, a, b, configs=slice(1))

    @pytest.mark.filterwarnings("ignore::RuntimeWarning")
    def test_infinities_and_nans_land_where_float32_puts_them(self, k):
        a, b = self.operands(k)
        a[0, 0], a[1, 1], a[2, 2], a[3, :2], b[4, 0], b[5, 1] = (
            torch.inf,
            -torch.inf,
            torch.nan,
            torch.inf,
            0,
            torch.inf,
        )
        a[1, 2] = 1e5
        torch.testing.assert_close(case(lambda a, b: a @ b.T, a, b).run(), a @ b.T, equal_nan=True)


def test_a_bias_with_beta_zero_is_not_read():
    a, bias = torch.ones(3, 3), torch.full((3,), torch.nan)
    assert case(lambda a, bias: torch.addmm(bias, a, a, beta=0), a, bias, weights=1).run().eq(3).all()


def test_a_weight_is_transformed_and_split_in_prepare():
    rng = random.Random(0)
    made = check(lambda x, w: x @ (2 * w).T, scattered(rng, 5, 40), scattered(rng, 7, 40), weights=1, configs=slice(1))
    assert [x.dtype for x in made.replacement().prepare(made.weights)].count(torch.float16) == 2


def test_attention_heads_are_read_where_they_lie():
    def scores(qkv):
        q, k = (x.view(2, 9, 3, 20).transpose(1, 2) for x in qkv.split(60, -1))
        return q @ k.mT

    made = check(scores, scattered(random.Random(0), 2, 9, 120).contiguous(), configs=slice(1))
    assert [node.name for node in made.region.nodes].count("clone") == 2
    assert "clone" not in made.proposal.source


def test_a_matrix_shared_by_the_batch_is_split_once():
    rng = random.Random(0)
    x, w = scattered(rng, 4, 9, 6), scattered(rng, 5, 9)
    made = check(lambda x, w: torch.bmm(w.expand(4, 5, 9), x), x, w, weights=1, configs=slice(1))
    assert len(made.replacement().prepare(made.weights)[0]) == 5


def test_equal_layers_get_one_source():
    x = torch.zeros(8, 8)
    first, second = case(lambda x, v, w: (x @ v.T) @ w.T, x, x.clone(), x.clone(), weights=2).proposals
    assert first.site != second.site
    assert first.source == second.source


@pytest.mark.parametrize(
    ("shape", "dtype", "where"),
    [
        ((4, 4), torch.bfloat16, H100),
        ((4, 4), torch.float64, H100),
        ((0, 4), torch.float32, H100),
        ((4, 0), torch.float32, H100),
        ((4, 4), torch.float32, environment("sm_90", "tf32")),
        ((4, 4), torch.float32, environment("sm_75")),
    ],
)
def test_declines_other_types_empty_tensors_and_unfit_targets(shape, dtype, where):
    assert not case(lambda x: x @ x.T, torch.zeros(shape, dtype=dtype), where=where).proposals


def test_declines_more_rows_than_the_kernel_can_number():
    def proposals(rows):
        a, b = (Tensor(shape, (1, 1), "float32", "cuda") for shape in ((rows, 1), (1, 1)))
        product = Node("aten.mm.default", "compute", a, (Ref(0), Ref(1)))
        return list(propose(Graph((Node("input", "data", a), Node("input", "data", b), product), (2,)), H100))

    assert proposals(2**30)
    assert not proposals(2**31)


def meta_linear(where, m=70000, n=40000, k=768):
    return case(functional.linear, *meta((m, k), (n, k), (n,)), weights=2, where=where)


def test_on_hopper_the_main_loop_is_asynchronous_and_adds_outside_the_tensor_core(monkeypatch):
    monkeypatch.delenv("DISABLE_PTXAS_OPT")
    made = meta_linear(H100)
    product = cross_compile(made.replacement(), made.data, made.weights)[-1]
    assert product.metadata.shared <= 227 * 1024
    assert "async_tma_copy_global_to_local" in product.asm["ttgir"]
    assert re.search(r"warp_group_dot %\S+, %\S+, %cst", product.asm["ttgir"])
    assert re.search(r"HGMMA[^\n]*\n[^\n]*HGMMA", product.asm["sass"])


@pytest.mark.parametrize("arch", [80, 86, 89])
def test_the_last_config_fits_gpus_without_tma(arch):
    made = meta_linear(H100)
    assert made.configs[-1] in meta_linear(environment(f"sm_{arch}")).configs
    for kernel in cross_compile(made.replacement(made.configs[-1]), made.data, made.weights, arch):
        assert kernel.metadata.shared <= 99 * 1024


@pytest.mark.parametrize("sizes", [(70000, 40000, 64), (256, 256, 100000)], ids=["short", "direct"])
def test_the_other_kernels_fit_the_smallest_gpu(sizes):
    m, n, k = sizes
    made = case(lambda a, b: a @ b.T, *meta((m, k), (n, k)), where=environment("sm_86"))
    assert cross_compile(made.replacement(), made.data, made.weights, arch=86)[-1].metadata.shared <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fn", "shapes", "weights"),
    [
        (lambda x, r, w: functional.gelu(x @ w.T) + r, [(2100, 768), (2100, 2304), (2304, 768)], 1),
        (lambda x, w, b: functional.linear(x, w, b).logsumexp(1), [(1024, 1024), (4100, 1024), (4100,)], 2),
        (lambda a, b: (a @ b).tril(), [(2048, 2048), (2048, 2048)], 0),
        (functional.linear, [(128, 8192), (4096, 8192), (4096,)], 2),
        (functional.linear, [(8, 4096), (4096, 4096), (4096,)], 2),
        (torch.mm, [(256, 65536), (65536, 256)], 0),
        (torch.mm, [(4100, 64), (64, 4096)], 0),
        (lambda x, v, w: (x @ v.T, x @ w.T), [(4, 512, 768), (768, 768), (256, 768)], 2),
    ],
    ids=["epilogue", "reduction", "triangle", "parts", "thin", "direct", "short", "siblings"],
)
def test_realistic_cases_pass_the_gates_on_a_gpu(fn, shapes, weights):
    assert_gated("split_matmul", fn, normal(*shapes, device="cuda"), weights)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["stream"], indirect=True)
def test_a_streamed_weight_passes_the_gates_on_a_gpu(kernel):
    assert_gated("split_matmul", functional.linear, normal((128, 2048), (2100, 2048), (2100,), device="cuda"), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 2100, 2052, 768), (1, 1501, 1703, 1101), (70000, 3, 5, 40), (40, 260, 200, 96)])
def test_every_config_is_accurate_on_a_gpu(sizes):
    batch, m, n, k = sizes
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(shape, generator=generator).cuda() for shape in ((batch, m, k), (batch, k, n)))
    major, minor = torch.cuda.get_device_capability()
    made = case(torch.bmm, a, b, where=environment(f"sm_{major}{minor}"))
    for config in made.configs:
        torch.testing.assert_close(made.run(config).double(), made.exact(), rtol=2e-6, atol=0)
