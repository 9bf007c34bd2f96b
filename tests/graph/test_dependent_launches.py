"""Kernels that start before the launch ahead of them has ended."""

import pytest
import torch
from proposals import H100, Case

from benchmarks.rehearsal import full, pretend
from kopt.errors import ReplacementError
from kopt.graph.cross_compile import cross_compile
from kopt.graph.rebuild import to_module
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace_function
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched

SOURCE = """
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def double(x, y, launch_pdl: tl.constexpr):
    at = tl.arange(0, 64)
    {early}
    if launch_pdl:
        gdc_launch_dependents()
        {wait}
    tl.store(y + at, tl.load(x + at) * 2 + extra)


def run(x, *, PDL=True):
    y = x.new_empty(64)
    double[(1,)](x, y, launch_pdl=PDL)
    return y
"""


def doubling(early="extra = 0.0", wait="gdc_wait()", **config):
    return LoadedReplacement(SOURCE.format(early=early, wait=wait), config)


def test_the_interpreter_makes_a_plain_launch():
    (y,) = doubling().run([x := torch.randn(64)], [])
    assert torch.equal(y, x * 2)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"early": "extra = tl.load(x + 63 - at)"}, "has ld.global before it waits"),
        ({"early": "extra = 0.0; tl.store(y + 63 - at, 0.0)"}, "has st.global before it waits"),
        ({"early": "extra = tl.atomic_add(y, 1.0)"}, "before it waits"),
        ({"wait": "pass"}, "before it waits"),
    ],
)
def test_memory_may_not_be_touched_before_the_wait(change, words):
    with pytest.raises(ReplacementError, match=words):
        cross_compile(doubling(**change), [torch.empty(64)], [])
    assert cross_compile(doubling(**change, PDL=False), [torch.empty(64)], [])


@pytest.mark.parametrize("dependent", [False, True])
def test_inductor_keeps_the_option_and_copies_no_operand(dependent):
    graph = trace_function(lambda x: x * 2, [lambda: torch.empty(64, device="cuda")])
    source = AtenGraph(module := to_module(graph), graph, list(module.graph.nodes), (), (), ())
    placed = [PlacedReplacement(doubling(PDL=dependent), graph.inputs, graph.outputs)]
    code, (kernel,) = full._stitched(source, placed, False, lambda code: (code, pretend.own_kernels(code)))
    assert kernel.metadata.launch_pdl == dependent
    assert code.count(".run(") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_a_weight_that_has_just_been_written_is_read_as_it_is(cuda_graphs):
    x, w = torch.ones(1, 4096).cuda().bfloat16(), torch.zeros(4096, 4096).cuda().bfloat16()
    case = Case("thin_matmul", lambda x, w: x @ (w + 1).T, [x, w], 1, H100)
    source = AtenGraph(module := to_module(case.region), case.region, list(module.graph.nodes), [x, w], [x, w], (1,))
    config = case.configs[0] | {"PDL": torch.cuda.get_device_capability() >= (9, 0)}
    placed = [PlacedReplacement(case.replacement(config), case.region.inputs, case.region.outputs)]
    compiled = compile_stitched(source, placed, WeightStore(frozen=False), {"triton.cudagraphs": cuda_graphs})
    for value in range(100):
        w.fill_(value)
        assert (compiled(x, w)[0] == 4096 * (value + 1)).all()
