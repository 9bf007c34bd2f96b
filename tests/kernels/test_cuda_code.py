"""The code that Inductor would run on an H100, written for fake CUDA tensors and never compiled."""

import functools

import pytest
import torch
import triton
import triton.language as tl
from proposals import H100, proposed_by
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.rehearsal.pretend import Done, code_of
from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt.examples.matmul import matmul
from kopt.graph.convert import from_module
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace
from kopt.profile import generated_code, launches
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the builds on a GPU cover this")


def test_the_matmul_is_one_launch_with_no_copy_as_a_region_and_once_retuned():
    def backend(module, inputs):
        traced = trace(module, inputs)
        graph, origins = from_module(traced.module, ())
        proposal = proposed_by(["block_sizes", "launch_options"], graph, H100)[0]
        source = AtenGraph(traced.module, graph, origins, traced.fakes, traced.fakes, ())
        placed = PlacedReplacement(LoadedReplacement(proposal.source), proposal.site.inputs, proposal.site.outputs)
        region = to_module(extract(graph, proposal.site))
        before = code_of(lambda: inductor.compile_aten(region, traced.fakes, (), {}), quoted=False)
        raise Done(graph, before, code_of(lambda: compile_stitched(source, [placed], WeightStore(), {})))

    with FakeTensorMode():
        operands = [torch.empty(2048, 2048, dtype=torch.float16, device="cuda") for _ in range(2)]
    with pytest.raises(Done) as done, torch.no_grad():
        compile_isolated(matmul, backend, dynamic=False)(*operands)
    graph, before, after = done.value.args
    for code, grid in (before, "128, 128, 1"), (after, "16, 16, 1"):
        (statement,), _ = generated_code.instrument(code)
        assert statement.kind == "triton" and "tl.dot(" in statement.source
        assert launches._own(graph, statement.name, (), graph.launches) == graph.launches
        assert f"2048, {grid}, stream=" in code


@triton.jit
def root_kernel(x, out, offset):
    tl.store(out, tl.sqrt_rn(tl.load(x) + offset))


def test_a_float_reaches_the_models_own_kernel_as_float32_as_in_eager_mode():
    def root(x):
        out = torch.empty_like(x)
        root_kernel[(1,)](x, out, 1e-5)
        return out

    def backend(module, inputs):
        traced = trace(module, inputs)
        region = to_module(from_module(traced.module, ())[0])
        raise Done(*(code_of(functools.partial(inductor.compile_graph, x, traced.fakes, {})) for x in (region, module)))

    with FakeTensorMode():
        x = torch.empty(1, device="cuda")
    with pytest.raises(Done) as done, torch.no_grad():
        compile_isolated(root, backend, dynamic=False)(x)
    assert all("'offset': 'fp32'" in code for code in done.value.args)


def test_inductor_s_own_kernels_are_told_from_library_calls_and_read_with_their_helpers():
    with FakeTensorMode():
        x = torch.empty(64, 64, device="cuda:0")
    module = torch.fx.symbolic_trace(lambda x: ((x.sin() @ x).cumsum(1),))
    statements, _ = generated_code.instrument(code_of(lambda: inductor.compile_graph(module, [x], {}), quoted=False))
    assert [(one.kind, one.source.count("def ")) for one in statements] == [("triton", 1), ("vendor", 0), ("triton", 2)]
    assert not any("@" in one.source for one in statements)


DESCRIBED = """
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

@triton.jit
def double(x, y):
    y.store([0, 0], x.load([0, 0]) * 2)

def run(x):
    y = torch.empty_like(x)
    double[(1,)](TensorDescriptor.from_tensor(x, [4, 8]), TensorDescriptor.from_tensor(y, [4, 8]))
    return y
"""


def test_a_replacement_s_descriptors_reach_inductor():
    def backend(module, inputs):
        traced = trace(module, inputs)
        graph, origins = from_module(traced.module, ())
        source = AtenGraph(traced.module, graph, origins, traced.fakes, traced.fakes, ())
        placed = PlacedReplacement(LoadedReplacement(DESCRIBED), graph.inputs, graph.outputs)
        raise Done(code_of(lambda: compile_stitched(source, [placed], WeightStore(), {}), quoted=False))

    with FakeTensorMode():
        x = torch.empty(4, 8, device="cuda")
    with pytest.raises(Done) as done, torch.no_grad():
        compile_isolated(lambda x: x * 2, backend, dynamic=False)(x)
    assert done.value.args[0].count(".from_tensor(") == 2
