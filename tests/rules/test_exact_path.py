"""Products that share a scale along a row, on values of any range."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from msgspec import structs
from proposals import H100, Case, drafts, environment, scattered

from benchmarks.speed.matmul import unchecked
from kopt.rules import rendered
from kopt.rules.matmul import fused_matmul
from kopt.rules.split import methods, tilings

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPLIT = ("halves", "short", "stream", "direct")
SPECIALS = (torch.inf, -torch.inf, torch.nan, 0.0, 1e-44)


class Kernel:
    """One of the kernels, which its rule is made to choose at any size."""

    def __init__(self, name, monkeypatch):
        self.tf32, self.method = name == "tf32", name if name in ("stream", "direct") else "halves"
        monkeypatch.setattr(methods, "likeliest", lambda *_: [self.method])
        monkeypatch.setattr(fused_matmul, "_LEAST_USES", 1)
        if name == "short":
            walking = {"BM": 64, "BN": 64, "WARPS": 4, "STAGES": 3, "STEPS": 2}
            monkeypatch.setattr(tilings, "for_halves", lambda *_: [walking])

    def case(self, fn, *tensors, weights=1):
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability()) if tensors[0].is_cuda else "sm_90"
        where = environment(arch, "tf32" if self.tf32 else "ieee")
        return Case("fused_matmul" if self.tf32 else "split_matmul", fn, tensors, weights, where)

    def check(self, found, a, b):
        """Element by element: the kernel's error bound, and float64's infinities and NaNs."""
        a, b = a.double(), b.double()
        share = (2**-10 if self.tf32 else 2**-20) * (2 if a.is_cuda else 1)  # tensor cores truncate as they add
        exact, bound = a @ b.mT, share * (a.abs() @ b.abs().mT) + 2**-149
        finite = exact.isfinite()
        assert ((found - exact).abs() <= bound)[finite].all()
        torch.testing.assert_close(found.double()[~finite], exact[~finite], equal_nan=True)


@pytest.fixture(params=[*SPLIT, "tf32"])
def kernel(request, monkeypatch):
    return Kernel(request.param, monkeypatch)


def product(a, b):
    return a @ b.mT


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def timestamps(a, b):
    a[..., 3], b[..., 3] = 1.7e18, b[..., 3] / 1.7e18


def fill_value(a, b):
    a[..., ::3, -1], b[..., -1] = torch.finfo(torch.float32).min, 0


def one_result(a, b):
    """Every other row meets the huge weight with an ordinary value, and so has a huge result."""
    b[..., -2, 5], a[..., -3, 5] = 1e30, 0


def bits_lost_together(a, b):
    """Each small value is rounded the same way, so the errors add up."""
    a[..., :], b[..., :] = 1.3, b.abs()
    a[..., 0], b[..., 0] = 2.0**41, 0


def both_ends(a, b):
    a[..., 0], b[..., 0], a[..., 1], b[..., 1] = 1e37, 3e-37, -2e-37, 1e37


def huge_results(a, b):
    a *= 1e18
    b *= 1e17


WIDE = [timestamps, fill_value, one_result, bits_lost_together, both_ends, huge_results]


@pytest.mark.parametrize("spoil", WIDE)
def test_each_result_is_accurate_whatever_shares_its_row(kernel, spoil):
    a, b = normal((37, 45), (35, 45))
    spoil(a, b)
    kernel.check(kernel.case(product, a, b).run(), a, b)


@pytest.mark.parametrize("seed", range(2))
def test_infinities_and_nans_land_where_float64_puts_them(kernel, seed):
    rng = random.Random(seed)
    a, b = (scattered(rng, rows, 32).clone() for rows in (30, 20))
    for x in (a, b):
        for special in SPECIALS * 2:
            x[rng.randrange(len(x)), rng.randrange(3)] = special
    a[-1], b[-1] = torch.inf, b[-1].abs()
    kernel.check(kernel.case(product, a, b).run(), a, b)


@pytest.mark.parametrize("kernel", SPLIT, indirect=True)
def test_the_exact_path_finds_its_place_in_a_strided_batch(kernel):
    rng = random.Random(1)
    a, b = scattered(rng, 2, 2, 100, 9).clone().permute(1, 0, 2, 3), scattered(rng, 2, 2, 70, 18).clone()[..., ::2]
    a[1, 0, 99, 2], b[1, 0, 40, 2], b[0, 1, 69, 4], a[0, 1, 33, 4] = 1e35, 0, -1e35, 0
    kernel.check(kernel.case(product, a, b, weights=0).run(), a, b)


@pytest.mark.parametrize("kernel", SPLIT, indirect=True)
@pytest.mark.parametrize("rest", [lambda y: y.tanh().sum(1), lambda y: (2 * y).tril(-1)], ids=["sum", "triangle"])
def test_the_exact_path_goes_through_the_bias_and_what_follows(kernel, rest):
    x, w, bias = normal((40, 20), (40, 20), (40,))
    timestamps(x, w)
    made = kernel.case(lambda x, w, bias: rest(F.linear(x, w, bias)), x, w, bias, weights=2)
    assert made.proposal.site.outputs == made.graph.outputs
    torch.testing.assert_close(made.run(), made.exact().float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kernel", ["halves", "stream", "direct"], indirect=True)
def test_each_part_of_a_long_k_takes_the_exact_path_for_itself(kernel):
    a, b = normal((3, 1100), (5, 1100))
    fill_value(a, b)
    made = kernel.case(product, a, b)
    assert made.configs[0]["PARTS"] > 1
    kernel.check(made.run(made.configs[0] | {"BK": 256}), a, b)


@pytest.mark.parametrize("kernel", ["tf32"], indirect=True)
def test_tf32_siblings_and_gated_pairs_each_read_their_own_weight(kernel):
    x, u, v, w = normal((40, 24), (70, 24), (24, 70), (9, 24))
    x[:, 5] = 0
    v[5, 67] = w[2, 5] = 1e30
    made = kernel.case(lambda x, u, v, w: (x @ u.T, x @ v, x @ w.T), x, u, v, w, weights=3)
    for found, b in zip(
        made.replacement().run([x], made.replacement().prepare(made.weights)), (u, v.T, w), strict=True
    ):
        kernel.check(found, x, b)
    made = kernel.case(lambda x, u, v, c: F.linear(x, u, c).sigmoid() * (x @ v), x, u, v, v[0].clone(), weights=3)
    torch.testing.assert_close(made.run(), made.exact().float(), rtol=0, atol=0.03)


def test_ordinary_data_never_takes_the_exact_path(kernel):
    x, y = normal((8, 64), (32, 64))
    gelu = 3 * x * torch.sigmoid(4.8 * x + 1.9 * x**3)  # with its tail, which torch's rounds to 0
    a = torch.cat([x, x.abs(), x * (3 * x.flip(0)).exp(), (10 * x).softmax(1), gelu, x.relu(), x.triu(40), 0 * x])
    b = torch.cat([y, 0 * y[:4]])
    made = kernel.case(product, a, b)
    poisoned = made.proposal.source.replace("return tl.join(hi, ", 'return tl.join(hi * float("nan"), ')
    assert poisoned != made.proposal.source
    made.proposal = structs.replace(made.proposal, source=poisoned)
    kernel.check(made.run(), a, b)


@pytest.mark.parametrize("kernel", ["halves", "short"], indirect=True)
def test_the_benchmarks_unchecked_copy_is_right_only_on_ordinary_data(kernel):
    a, b = normal((8, 33), (8, 33))
    a[0, 0], b[:, 0] = 1e30, 0
    made = kernel.case(product, a, b)
    made.proposal = rendered("split_matmul", unchecked(drafts("split_matmul", made.graph, H100)[0]))
    assert "where(kept" not in made.proposal.source
    found = made.run()
    kernel.check(found[1:], a[1:], b)
    assert not found[0].any()


def test_wide_attention_ignores_a_huge_channel_and_a_huge_masked_value():
    q, k, v = normal((1, 1, 64, 130), (1, 1, 5, 130), (1, 1, 5, 130))
    mask = torch.zeros(64, 5)
    q[..., 0], k[..., 0], v[..., 4, :], mask[:, 4] = 0, k[..., 0] * 1e30, 1e30, -torch.inf
    q[..., 7, 1], k[..., 1] = -torch.inf, k[..., 1].abs()  # it leaves this query no key
    made = Case("wide_attention", F.scaled_dot_product_attention, [q, k, v, mask])
    torch.testing.assert_close(made.run(), made.exact().float())


@pytest.mark.gpu
def test_a_cuda_graph_takes_the_exact_path_when_its_values_need_it(kernel):
    shapes = (300, 64), (270, 64)
    a, b = (x.cuda() for x in normal(*shapes))
    replacement = kernel.case(product, a, b).replacement()

    def call():
        return replacement.run([a], replacement.prepare([b]))[0]

    kernel.check(call(), a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = call()
    specials = [partial(plant, special=special) for special in SPECIALS]
    for spoil in (*WIDE, *specials, lambda a, b: None):
        for x, fresh in zip((a, b), normal(*shapes), strict=True):
            x.copy_(fresh)
        spoil(a, b)
        graph.replay()
        kernel.check(found, a, b)


def plant(a, b, special):
    a[7, 1], b[200, 1], a[290, 2], b[9, 2] = special, torch.inf, -torch.inf, special


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["halves", "stream", "tf32"], indirect=True)
def test_every_config_takes_the_exact_path_on_a_gpu(kernel):
    a, b = (x.cuda() for x in normal((2100, 520), (2052, 520)))
    one_result(a, b)
    a[:700, 0], b[:, 0] = -1e30, 0
    made = kernel.case(product, a, b)
    for config in made.configs:
        kernel.check(made.run(config), a, b)
