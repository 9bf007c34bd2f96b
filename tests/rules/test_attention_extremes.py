"""flash_attention on infinities, NaNs, and operands that span more than its float16 halves can."""

import math
import random

import pytest
import torch
from infinities import PLANTED, assert_same, planted
from proposals import Case, environment

from kopt._torch.serving import interpreter
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module

aten = torch.ops.aten
LOWEST = torch.finfo(torch.float32).min
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # NumPy's, from the interpreter


def normal(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


class Attention:
    """One proposal, run on other tensors than it was made for. The last of them is a weight."""

    def __init__(self, fn, tensors, device="cpu", matmul="ieee", **config):
        self.device, where = device, environment("sm_90", matmul)
        self.case = Case("flash_attention", fn, [x.to(device) for x in tensors], 1, where)
        self.replacement = self.case.replacement(self.case.configs[0] | config)

    def __call__(self, *tensors):
        reads = to_module(Graph(self.case.graph.nodes, self.case.proposal.site.inputs))
        inputs, count = reads(*(x.to(self.device) for x in tensors)), len(self.case.data)
        exact = self.case.fn(*(x.double() if x.is_floating_point() else x for x in tensors))
        return self.replacement.run(inputs[:count], self.replacement.prepare(inputs[count:]))[0].cpu().view_as(
            exact
        ), exact


def hidden(q, k, v, keep):
    return (q @ k.mT * 0.25).masked_fill(~keep, -math.inf).softmax(-1) @ v


def added(fill, softmax=torch.softmax):
    return lambda q, k, v, keep: softmax(q @ k.mT * 0.25 + torch.where(keep, 0.0, fill), -1) @ v


def widened(q, k, v, keep):
    wide = torch.promote_types(q.dtype, torch.float32)
    return hidden(q.to(wide), k.to(wide), v.to(wide), keep).to(q.dtype)


# The function, its queries and keys, and how it is run.
FORMS = {
    "hidden": (hidden, 17, 256, {"BN": 128}),
    "tf32": (hidden, 17, 40, {"matmul": "tf32", "AHEAD": True}),
    "added -inf": (added(-math.inf, aten._safe_softmax), 17, 256, {"BN": 128}),
    "added fill": (added(LOWEST), 17, 40, {}),
    "relu": (lambda q, k, v, keep: (q @ k.mT).masked_fill(~keep, -math.inf).relu() @ v, 9, 20, {"matmul": "tf32"}),
    "steps": (lambda q, k, v, keep: torch.where((s := q @ k.mT) > 0, s, -s.tanh().ceil()).mul(keep) @ v, 9, 20, {}),
    "splits": (hidden, 1, 40, {"BN": 16, "SPLITS": 2}),
    "float16": (hidden, 17, 256, {"BN": 128}),
    "widened": (widened, 9, 20, {}),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in FORMS),
        *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in ("hidden", "widened")),
    ],
)
def test_infinities_and_nans_come_out_as_in_the_graph(name, device):
    (fn, m, n, settings), rng = FORMS[name], random.Random(name)
    dtype = torch.float16 if name in ("float16", "widened") else torch.float32
    tensors = [x.to(dtype) for x in normal((1, m, 8), (1, n, 8), (1, n, 8))]
    keep = torch.arange(n) < n // 3 + torch.arange(m)[:, None]
    attention = Attention(fn, [*tensors, keep], device, **settings)
    # Each operand takes one planting anywhere. Keys and values also take one where every query hides them.
    for i, last in [(0, False), (1, False), (2, False), (1, True), (2, True)]:
        given = [x.clone() for x in tensors]
        part = given[i][:, -2:] if last else given[i][:, : n // 3]
        part.copy_(planted(rng, part, rng.choice(PLANTED)))
        assert_same(*attention(*given, keep), 1e-2)


def huge_query_column(q, k, v, keep):
    q[..., 3], k[..., 3] = q[..., 3] * 1e18, k[..., 3] * 1e-18


def huge_key_column(q, k, v, keep):
    q[..., 3], k[..., 3] = q[..., 3] * 1e-9, k[..., 3] * 1e9


def fill_value_that_meets_zeros(q, k, v, keep):
    q[..., 17], k[..., 5, 17] = 0, LOWEST


def one_lopsided_query(q, k, v, keep):
    q[..., -1, 3], k[..., 3] = 1e9, 0


def huge_value_column(q, k, v, keep):
    v[..., 3], v[..., 4] = v[..., 3] * 1e12, LOWEST / 2


def tiny_value_column(q, k, v, keep):
    v[..., 17] *= 1e-9


def huge_value_that_few_see(q, k, v, keep):
    v[..., -1, 3], v[..., -2, :] = 1e12, v[..., -2, :] * 1e30


def tiny_weight_on_a_huge_value(q, k, v, keep):
    q[..., 0], k[..., 0], k[..., 1, :], k[..., 1, 0], v[..., 1, :] = 4, 0, 0, -86, 1e38


WIDE = [
    huge_query_column,
    huge_key_column,
    fill_value_that_meets_zeros,
    one_lopsided_query,
    huge_value_column,
    tiny_value_column,
    huge_value_that_few_see,
    tiny_weight_on_a_huge_value,
]


@pytest.mark.parametrize(
    ("m", "settings", "bound", "device"),
    [
        (20, {}, 4e-6, "cpu"),
        (20, {"matmul": "tf32", "AHEAD": True}, 2e-3, "cpu"),
        (2, {"BN": 16, "SPLITS": 2}, 4e-6, "cpu"),
        pytest.param(200, {}, 4e-6, "cuda", marks=pytest.mark.gpu),
        pytest.param(200, {"matmul": "tf32", "AHEAD": True}, 2e-3, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_wide_operands_give_float32s_answer_in_every_column(m, settings, bound, device):
    n, keep = m + 20, torch.ones(m, m + 20, dtype=torch.bool).tril(20)
    attention = Attention(hidden, [*normal((1, m, 24), (1, n, 24), (1, n, 24)), keep], device, **settings)
    for widen in WIDE:
        q, k, v = normal((1, m, 24), (1, n, 24), (1, n, 24))
        widen(q, k, v, keep)
        found, exact = attention(q, k, v, keep)
        sizes = hidden(q.double(), k.double(), v.double().abs(), keep)
        slack = 5 if widen is tiny_weight_on_a_huge_value else 1  # for the rounding of a score of -86
        assert ((found - exact).abs() <= slack * bound * sizes).all(), widen.__name__


def test_ordinary_values_padding_and_hidden_rows_do_not_take_the_exact_path(monkeypatch):
    q, k, v = normal((2, 37, 24), (2, 37, 24), (2, 37, 24))
    q[0, 5:9], v[1], k[0, 3], keep = 0, 0, 0, torch.ones(37, 37, dtype=torch.bool).tril(-1)
    q[1, 7, 7] = 2e-6  # below its row's floor, as one element in a million is
    attention, usual, changed = (
        Attention(added(-math.inf, aten._safe_softmax), [q, k, v, keep]),
        interpreter.interpret,
        [],
    )

    def interpret(kernel, grid, arguments):
        if kernel.__name__ != "attend_exactly":
            return usual(kernel, grid, arguments)
        blank = torch.full_like(arguments["out"], math.nan)
        usual(kernel, grid, arguments | {"out": blank})
        changed.append(not blank.isnan().all())

    monkeypatch.setattr(interpreter, "interpret", interpret)
    assert_same(*attention(q, k, v, keep))
    q[1, :, 7] = 1e-7
    attention(q, k, v, keep)
    assert changed == [False, True]
