import random
import re

import pytest
import torch
from proposals import H100, Case, environment, scattered

from kopt.graph.ir import Graph, Node, Ref, Tensor
from kopt.graph.regions import Cutter
from kopt.rules import propose
from kopt.rules.split import split_matmul


def case(fn, *tensors, weights=0, where=None):
    return Case("split_matmul", fn, tensors, weights, where)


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


def test_a_program_that_takes_several_tiles_starts_each_afresh():
    rng = random.Random(0)
    a, b = scattered(rng, 2, 600, 70), scattered(rng, 2, 70, 68)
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


@pytest.mark.parametrize("k", [32, 33], ids=["fused split", "kernel split"])
class TestValues:
    def operands(self, k):
        generator = torch.Generator().manual_seed(k)
        return torch.randn(8, k, generator=generator), torch.randn(8, k, generator=generator)

    @pytest.mark.parametrize(("left", "right"), [(1e37, 1e-37), (1e-42, 1e37), (1e18, 1e18), (1e-20, 1e-20), (0, 1)])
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
    assert [x.dtype for x in made.program().prepare(made.weights)] == [torch.float16, torch.float16, torch.float32]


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
    assert len(made.program().prepare(made.weights)[0]) == 5


def test_equal_layers_get_one_source():
    x = torch.zeros(8, 8)
    first, second = case(lambda x, v, w: (x @ v.T).relu() @ w.T, x, x.clone(), x.clone(), weights=2).proposals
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
        return list(propose(Cutter(Graph((Node("input", "data", a), Node("input", "data", b), product), (2,))), H100))

    assert proposals(2**30)
    assert not proposals(2**31)


def meta_linear(where, m=70000, n=40000, k=768):
    tensors = (torch.empty(shape, device="meta") for shape in ((m, k), (n, k), (n,)))
    return case(torch.nn.functional.linear, *tensors, weights=2, where=where)


def test_on_hopper_the_main_loop_is_asynchronous_and_adds_outside_the_tensor_core():
    made = meta_linear(H100)
    product = made.program().cross_compile(made.data, made.weights)[-1]
    assert product.metadata.shared <= 227 * 1024
    assert "async_tma_copy_global_to_local" in product.asm["ttgir"]
    assert re.search(r"warp_group_dot %\S+, %\S+, %cst", product.asm["ttgir"])
    assert re.search(r"HGMMA[^\n]*\n[^\n]*HGMMA", product.asm["sass"])


def test_the_last_config_fits_the_smallest_gpu():
    made = meta_linear(H100)
    assert made.configs[-1] in meta_linear(environment("sm_86")).configs
    for kernel in made.program(made.configs[-1]).cross_compile(made.data, made.weights, arch=86):
        assert kernel.metadata.shared <= 99 * 1024


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 2100, 2052, 768), (1, 1501, 1703, 1101), (70000, 3, 5, 40), (40, 260, 200, 96)])
def test_every_config_is_accurate_on_a_gpu(sizes):
    batch, m, n, k = sizes
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.rand(shape, generator=generator).cuda() for shape in ((batch, m, k), (batch, k, n)))
    major, minor = torch.cuda.get_device_capability()
    made = case(torch.bmm, a, b, where=environment(f"sm_{major}{minor}"))
    assert made.configs == split_matmul.configs(*sizes, 10 * major + minor)
    for config in made.configs:
        torch.testing.assert_close(made.run(config).double(), made.exact(), rtol=2e-6, atol=0)
