import random

import pytest
import torch
import torch.nn.functional as F

from tests.proposals import Case, assert_gated, environment, scattered


def heads(m, n, width, dtype=torch.float32, device="cpu", batch=(1, 1)):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(*batch, rows, width, generator=generator).to(device, dtype) for rows in (m, n, n)]


@pytest.mark.parametrize(("dtype", "width", "bound"), [(torch.float32, 131, 2e-6), (torch.bfloat16, 264, 2e-2)])
@pytest.mark.parametrize(("n", "causal"), [(32, True), (45, False)])
def test_matches_float64_on_odd_shapes_and_strides(n, causal, dtype, width, bound):
    rng = random.Random(n)
    tensors = [scattered(rng, 1, 2, rows, width + 9, dtype=dtype).contiguous()[..., :width] for rows in (67, n, n)]
    if causal:  # the result then has its heads inside its rows, as on a GPU
        tensors[0] = tensors[0].transpose(1, 2).contiguous().transpose(1, 2)
    bias = scattered(rng, 67, n, dtype=dtype).clone()
    bias[5] = float("-inf")

    def attention(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, None if causal else bias, is_causal=causal, scale=0.1)

    made = Case("wide_attention", attention, [*tensors, bias], weights=1)
    assert f"HEADS_INSIDE={causal}" in made.proposal.source
    torch.testing.assert_close(made.run().double(), made.exact(), rtol=0, atol=bound)


@pytest.mark.parametrize(
    ("m", "width", "dtype", "arch"),
    [
        (64, 128, torch.float32, "sm_90"),
        (8, 160, torch.float32, "sm_90"),
        (64, 256, torch.float16, "sm_90"),
        (64, 160, torch.float32, "sm_75"),
    ],
)
def test_declines_narrow_heads_few_queries_and_old_gpus(m, width, dtype, arch):
    tensors = heads(m, 32, width, dtype)
    assert not Case("wide_attention", F.scaled_dot_product_attention, tensors, where=environment(arch)).proposals


def test_a_16_bit_head_passes_the_gates():
    assert_gated("wide_attention", F.scaled_dot_product_attention, heads(64, 24, 264, torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "length", "width", "batch"), [(torch.float32, 512, 1024, (2, 8)), (torch.bfloat16, 4096, 512, (1, 1))]
)
def test_passes_the_gates_on_a_gpu(dtype, length, width, batch):
    assert_gated("wide_attention", F.scaled_dot_product_attention, heads(length, length, width, dtype, "cuda", batch))
