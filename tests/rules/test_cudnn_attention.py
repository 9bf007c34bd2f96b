import math

import pytest
import torch
import torch.nn.functional as F
from infinities import assert_same
from proposals import H100, Case, assert_gated, environment
from torch.nn.attention import SDPBackend, sdpa_kernel

from kopt.graph.trace import trace_function
from kopt.rules import propose
from kopt.rules.attention import cudnn_attention

aten = torch.ops.aten


@pytest.fixture
def library_adds(monkeypatch):
    """A CPU's stand-in for cuDNN, which never reads a future key. It adds the list's number to its answer."""
    added = [0.0]

    def attention(q, k, v, bias, log_sums, dropout=0.0, causal=False, debug=False, *, scale=None):
        k, v = (x.nan_to_num(0, 0, 0).float() for x in (k, v))
        out = F.scaled_dot_product_attention(q.float(), k, v, bias, is_causal=causal, scale=scale, enable_gqa=True)
        return torch.empty_like(q).copy_(out + added[0]), *[q.new_empty(0)] * 3, 0, 0, *[q.new_empty(0)] * 3

    monkeypatch.setattr(cudnn_attention, "_LEAST_LENGTH", 1)
    monkeypatch.setattr(cudnn_attention, "_SAFE_MULTIPLE", 1)
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_cudnn_attention", attention, "CPU")
    yield added
    library._destroy()


def heads(batch, count, groups, length, width, dtype=torch.float16, device="cpu"):
    torch.manual_seed(0)
    return [
        torch.randn(batch, length, n, width, device=device).to(dtype).transpose(1, 2) for n in (count, groups, groups)
    ]


def layer(visible, fill=-65504.0):
    """Grouped heads under a mask that is made from positions."""

    def fn(q, k, v):
        at = torch.arange(q.shape[2], device=q.device)
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
        bias = torch.where(visible(at[:, None], at), 0.0, fill).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, bias)

    return fn


def causal(rows, keys):
    return keys <= rows


def spelled(q, k, v):
    return (q @ k.mT * 0.2).softmax(-1) @ v


def repaired_rows(made, added):
    """Which rows of the first head are the kernel's own, where the library's are off by 1."""
    added[0] = 1.0
    found, exact = made.run(made.configs[0] | {"BM": 32}).double(), made.exact()
    added[0] = 0.0
    assert_same(made.run(), exact, 5e-3)
    return (found - exact < 0.5)[0, 0, :, 0].tolist()


@pytest.mark.parametrize(
    ("fn", "groups", "repaired"),
    [
        (layer(causal), 1, 0),
        (layer(lambda rows, keys: (rows >= 0).expand(-1, len(keys)).contiguous(), -math.inf), 2, 0),
        (spelled, 2, 0),
        (layer(lambda rows, keys: (keys <= rows) & ((rows < 35) | (keys != 3))), 1, 8),
    ],
)
def test_the_librarys_answer_stands_only_where_the_mask_is_as_guessed(fn, groups, repaired, library_adds):
    made = Case("cudnn_attention", fn, [x.contiguous() for x in heads(1, 2, groups, 40, 8)], where=H100)
    assert repaired_rows(made, library_adds) == [False] * (40 - repaired) + [True] * repaired


def by_future_keys_unread(q, k, v):
    k, v = (x.nan_to_num(0, 0, 0) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(("operand", "value"), [(1, math.nan), (2, math.inf), (1, 65000.0)])
def test_a_future_key_that_counts_in_the_model_still_counts(operand, value, library_adds):
    tensors = heads(2, 2, 1, 20, 8)
    tensors[operand][1, 0, -1] = value
    made = Case("cudnn_attention", layer(causal), tensors, where=H100)
    assert not torch.allclose(made.exact(), by_future_keys_unread(*(x.double() for x in tensors)))
    assert_same(made.run(), made.exact(), 5e-3)


def by(op, **options):
    return lambda q, k, v: op(q, k, v, None, False, 0.0, True, **options)[0]


def with_data_mask(q, k, v):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, (q @ k.mT).tril(), False)[0]


@pytest.mark.parametrize(
    ("fn", "changes", "offered"),
    [
        (spelled, {}, True),
        (by(aten._scaled_dot_product_efficient_attention), {}, True),
        (by(aten._scaled_dot_product_cudnn_attention), {}, False),
        (with_data_mask, {}, False),
        (spelled, {"length": 1500}, False),
        (spelled, {"length": 512}, False),
        (spelled, {"width": 160}, False),
        (spelled, {"width": 36}, False),
        (spelled, {"dtype": torch.float32}, False),
        (spelled, {"arch": "sm_80"}, False),
        (lambda q, k, v: spelled(q.float(), k.float(), v.float()).half(), {}, False),
        (lambda q, k, v: (q @ k.mT).tanh().softmax(-1) @ v, {}, False),
    ],
)
def test_it_is_offered_only_where_cudnn_takes_the_call_and_could_gain(fn, changes, offered):
    sizes = {"length": 1024, "width": 64, "arch": "sm_90"} | changes
    where = environment(sizes.pop("arch"))
    graph = trace_function(fn, heads(2, 4, 4, **sizes, device="meta"))
    assert bool(propose(graph, where, only=["cudnn_attention"])) == offered


def by_flash(q, k, v):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("fn", "groups", "width"), [(layer(causal), 2, 64), (spelled, 8, 128), (by_flash, 2, 128)])
def test_passes_the_gates_on_a_gpu(fn, groups, width):
    if not 9 <= torch.cuda.get_device_capability()[0] < 12:
        pytest.skip("the rule leaves other GPUs to torch's choice")
    assert_gated("cudnn_attention", fn, heads(2, 8, groups, 1024, width, torch.bfloat16, "cuda"))
