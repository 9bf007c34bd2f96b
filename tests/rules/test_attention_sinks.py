"""A sink takes its share of each head's softmax, and weighs no value."""

import math
import random

import pytest
import torch
from proposals import H100, Case, assert_gated, environment, scattered

from kopt.gates.static import compiled_kernels

RULE = "flash_attention"


def attention(q, k, v, mask, sinks, shifts=True, kept=slice(-1)):
    k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + mask
    joined = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(len(q), -1, q.shape[2], -1)], -1)
    joined = joined - joined.max(-1, keepdim=True).values if shifts else joined
    return joined.softmax(-1)[..., kept] @ v


def example(rng, m, n, dtype, device="cpu", batch=2, heads=4, d=24):
    q, k, v = (scattered(rng, batch, own, rows, d) for own, rows in ((heads, m), (2, n), (2, n)))
    mask = torch.where(torch.arange(n) <= torch.arange(n - m, n)[:, None], 0.0, torch.finfo(dtype).min)
    return [x.to(device, dtype) for x in (q, k, v, mask[None, None], torch.linspace(-3, 9, heads))]


def assert_right(made, config, bound):
    found, exact = made.run(made.configs[0] | config).double(), made.exact()
    assert torch.equal(found.isnan(), exact.isnan()) and not exact.isnan().all()
    assert ((found - exact).abs().nan_to_num() <= bound * exact.nan_to_num().abs().amax(-1, keepdim=True) + 1e-7).all()


@pytest.mark.parametrize("seed", range(8))
def test_it_matches_float64_on_odd_shapes_and_strides(seed):
    rng, (dtype, bound) = random.Random(seed), [(torch.float32, 4e-6), (torch.float16, 3e-3)][seed % 2]
    m, n = [(1, 45), (37, 37), (5, 19), (1, 1)][seed // 2]
    made = Case(RULE, lambda *x: attention(*x, shifts=seed % 3 > 0), example(rng, m, n, dtype), seed % 3 == 0)
    for config in ({"SPLITS": 1}, {"BN": 16, "SPLITS": 2}):
        assert_right(made, config, bound)


@pytest.mark.parametrize("splits", [1, 2])
def test_extreme_sinks_and_rows_with_no_key_come_out_as_in_the_model(splits):
    tensors = example(random.Random(0), 20, 20, torch.float32, heads=6)
    tensors[3][..., 7, :] = -math.inf
    tensors[4][:] = torch.tensor([-math.inf, math.inf, math.nan, 3e38, -3e38, 1.0])
    assert_right(Case(RULE, attention, tensors, 1), {"BN": 16, "SPLITS": splits}, 4e-6)


def test_the_exact_path_heeds_the_sinks():
    q, k, *others = example(random.Random(0), 20, 20, torch.float32)
    q[..., 0], k[..., 0] = 1e15, 0
    assert_right(Case(RULE, attention, [q, k, *others], 1), {}, 4e-6)


def by_query(q, k, v, mask, sinks):
    return torch.cat([q @ q.mT + mask, q[..., :1]], -1).softmax(-1)[..., :-1] @ q


def in_front(q, k, v, mask, sinks):
    return attention(q, k, v, mask, sinks, kept=slice(1, None))


def shifted_by_column(q, k, v, mask, sinks):
    joined = torch.cat([q @ q.mT, sinks.view(1, -1, 1, 1).expand(2, -1, 20, -1)], -1)
    return (joined - joined.amax(-2, keepdim=True)).softmax(-1)[..., :-1] @ q


@pytest.mark.parametrize("fn", [by_query, in_front, shifted_by_column])
def test_what_only_looks_like_a_sink_is_declined(fn):
    assert not Case(RULE, fn, example(random.Random(0), 20, 20, torch.float32), 1).proposals


def test_cudnn_is_not_offered_since_it_has_no_sinks():
    q, k, v, _, sinks = example(random.Random(0), 1024, 1024, torch.bfloat16, batch=1, d=64)
    tensors = [x.contiguous() for x in (q, k, v, sinks)]
    found = [
        Case(rule, lambda *x: attention(*x[:3], 0.0, x[3]), tensors, 1, H100) for rule in (RULE, "cudnn_attention")
    ]
    assert [bool(one.proposals) for one in found] == [True, False]


@pytest.mark.parametrize(("arch", "m", "dtype"), [("sm_80", 1, torch.float32), ("sm_86", 64, torch.bfloat16)])
def test_it_compiles(arch, m, dtype):
    made = Case(RULE, attention, example(random.Random(0), m, 2048, dtype), 1, environment(arch))
    assert compiled_kernels(made.replacement(), made.region, environment(arch))


def test_it_passes_the_gates():
    assert_gated(RULE, attention, example(random.Random(0), 9, 20, torch.float32, batch=1, d=16), 1)


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "dtype"), [(1, torch.bfloat16), (1000, torch.bfloat16), (200, torch.float32)])
def test_it_passes_the_gates_on_a_gpu(m, dtype):
    assert_gated(RULE, attention, example(random.Random(0), m, 1000, dtype, "cuda", heads=16, d=64), 1)
