"""Triton has nothing to say of the attention, algebra and reduction rules' kernels."""

import msgspec
import pytest
import torch
from proposals import H100, Case
from torch.nn import functional as F

from benchmarks.rehearsal import full, pretend
from kopt.graph.cross_compile import cross_compile
from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.trace import AtenGraph
from kopt.runtime.stitching import PlacedReplacement

pytestmark = pytest.mark.filterwarnings("error:.*(tl.where|Logical operators|If conditional)")


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_attention_with_the_spans_of_a_mask():
    def fn(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -1e4).softmax(-1) @ v

    case = Case("flash_attention", fn, [*[empty(2, 2048, 16)] * 3, empty(2048, 2048, dtype=torch.bool)], 0, H100)
    region = msgspec.json.decode(msgspec.json.encode(case.region).replace(b'"meta"', b'"cuda"'), type=Graph)
    module, placed = to_module(region), [PlacedReplacement(case.replacement(), region.inputs, region.outputs)]
    source = AtenGraph(module, region, list(module.graph.nodes), (), (), ())
    assert "survey_mask" in [kernel.name for kernel in full._stitched(source, placed, False, pretend.own_kernels)]


@pytest.mark.parametrize(
    ("rule", "fn", "shapes"),
    [
        ("reduce_first", lambda a, b: (a @ b).view(8, 2, 8, 2).sum((1, 3)), [(16, 4), (4, 16)]),
        ("scan", lambda x: x.cumprod(1), [(2**17, 64)]),
        ("norm", lambda x: x.softmax(1), [(2**8, 2**15)]),
        ("pool", lambda x: F.max_pool1d(x, 2, 1), [(2**13, 1, 1024)]),
        ("extreme", lambda x: x.argmax(0), [(128, 2**16)]),
    ],
)
def test_the_other_kernels(rule, fn, shapes):
    case = Case(rule, fn, [empty(*shape) for shape in shapes], 0, H100)
    assert cross_compile(case.replacement(), case.data, case.weights)
