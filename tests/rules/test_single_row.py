"""`thin_matmul` on one row, which takes no tensor cores."""

import random

import pytest
import torch
from products import HALF, assert_close, normal, problems, rms
from proposals import H100, Case, assert_gated, environment, scattered

from kopt.gates.static import compiled_kernels
from kopt.graph.convert import tensor_type
from kopt.pipeline.device.region_counters import resources


@pytest.mark.parametrize("name", ["residual", "gated", "siblings", "normed_gated", "layer_normed"])
def test_a_row_of_several_blocks_matches_float64(name):
    rng = random.Random(name)
    fn, shapes, weights = problems(1, rng.randrange(5, 12), rng.randrange(65, 190))[name]
    case = Case("thin_matmul", fn, [scattered(rng, *shape, dtype=HALF) / 4 for shape in shapes], weights, H100)
    assert case.configs[0]["BM"] == 1
    assert_close(case, case.configs[0] | {"BN": 4, "BK": 64})


@pytest.mark.parametrize("m", [1, 3])
def test_a_gain_that_is_stored_less_one_needs_no_launch_of_its_own(m):
    def fn(x, gain, w):
        wide = torch.promote_types(x.dtype, torch.float32)
        return rms(x.to(wide), 1.0 + gain.to(wide)).to(x.dtype) @ w.T

    case = Case("thin_matmul", fn, normal((m, 70), (70,), (9, 70)), 2, environment("sm_90", frozen=False))
    assert "lift=1.0" in case.proposal.source
    assert case.replacement().traced_prepare(tuple(map(tensor_type, case.weights))).nbytes == 0
    assert_close(case)


@pytest.mark.parametrize("tokens", [1, 2])
def test_the_last_norm_joins_the_vocabularys_product_if_there_is_one_token(tokens):
    case = Case(
        "thin_matmul",
        lambda x, g, w: rms(x, g)[:, -1:].view(1, 70) @ w.T,
        normal((1, tokens, 70), (70,), (9, 70)),
        2,
        H100,
    )
    assert ("after its norm" in case.proposal.summary) == (tokens == 1)
    assert_close(case)


def test_a_row_passes_the_gates_on_a_cpu():
    fn, shapes, weights = problems(1, 16, 48)["normed_gated"]
    assert_gated("thin_matmul", fn, normal(*shapes), weights, H100)


@pytest.mark.parametrize(("arch", "k"), [(80, 2560), (86, 2560), (89, 2560), (90, 8192)])
def test_a_row_fits_in_registers_and_is_chained_only_from_sm_90(arch, k):
    fn, shapes, weights = problems(1, 16, k)["normed_gated"]
    case = Case("thin_matmul", fn, normal(*shapes, dtype=torch.bfloat16), weights, where := environment(f"sm_{arch}"))
    (kernel,) = compiled_kernels(case.replacement(), case.region, where)
    assert not resources(kernel).spilled_bytes and "mma" not in kernel.asm["ptx"].partition(".section")[0]
    assert kernel.metadata.launch_pdl == (arch == 90)
    assert not case.configs[-1]["PDL"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "n", "k"), [("normed_gated", 8192, 2048), ("residual", 2560, 9728), ("siblings", 4096, 4096)]
)
def test_a_row_passes_the_gates_on_a_gpu(name, n, k):
    fn, shapes, weights = problems(1, n, k)[name]
    assert_gated("thin_matmul", fn, normal(*shapes, dtype=torch.bfloat16, device="cuda"), weights)
