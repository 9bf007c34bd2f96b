"""The code that Inductor would run on an H100, written for fake CUDA tensors and never compiled."""

import contextlib
import types
from unittest import mock

import pytest
import torch
import torch._inductor.scheduler
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode

from kopt.examples.matmul import matmul
from kopt.graph import internals
from kopt.graph.convert import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import Program
from kopt.graph.trace import trace
from kopt.profile import launches, wrapper
from kopt.rules.launches.configs import launch_configs
from kopt.runtime.compiled import Placed, Source, compile_stitched
from kopt.runtime.prepared import WeightStore

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the builds on a GPU cover this")


class Done(BaseException):
    """Passes through torch's handlers."""


def code_of(compile_graph):
    def write(lowering):
        raise Done(lowering.codegen()[0].value)

    h100 = {"major": 9, "multi_processor_count": 132, "warp_size": 32}
    card = types.SimpleNamespace(**h100, minor=0, name="H100", gcnArchName="")
    stand_ins = [
        (GraphLowering, "compile_to_module", write),
        (DeviceProperties, "create", lambda device: DeviceProperties("cuda", 0, cc=90, **h100)),
        (CudaInterface, "raise_if_triton_unavailable", staticmethod(lambda *args: None)),
        (torch.cuda, "get_device_properties", lambda *args: card),
        (torch.cuda, "current_device", lambda: 0),
        (torch.cuda, "device", lambda device: contextlib.nullcontext()),
        (torch.utils._triton, "triton_hash_with_backend", lambda: ""),
        (torch._inductor.scheduler, "has_triton", lambda: True),
    ]
    settings = {"trace.provenance_tracking_level": 1, "fx_graph_cache": False, "pattern_matcher": False}
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        stack.enter_context(torch._inductor.config.patch(settings | {"compile_threads": 1}))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        with pytest.raises(Done) as done:
            compile_graph()
    return done.value.args[0]


def test_the_matmul_is_one_launch_with_no_copy_as_a_region_and_once_retuned():
    def backend(module, inputs):
        traced = trace(module, inputs)
        graph, origins = traced.convert(None)
        proposal = next(launch_configs(Cutter(graph)))
        source = Source(traced.module, graph, origins, traced.fakes, traced.fakes, ())
        placed = Placed(Program(proposal.source), proposal.site.inputs, proposal.site.outputs)
        region = to_module(extract(graph, proposal.site))
        before = code_of(lambda: internals.inductor_for_aten(region, traced.fakes, (), {}))
        raise Done(graph, before, code_of(lambda: compile_stitched(source, [placed], WeightStore(), {})))

    with FakeTensorMode():
        operands = [torch.empty(2048, 2048, dtype=torch.float16, device="cuda") for _ in range(2)]
    with pytest.raises(Done) as done, torch.no_grad():
        internals.compile_apart(matmul, backend, dynamic=False)(*operands)
    graph, before, after = done.value.args
    for code, grid in (before, "128, 128, 1"), (after, "16, 16, 1"):
        (statement,), _ = wrapper.instrument(code)
        assert launches._own(graph, statement.name, (), graph.launches) == graph.launches
        assert f"2048, {grid}, stream=" in code
