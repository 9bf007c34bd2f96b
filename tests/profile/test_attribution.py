"""Which ops a launch belongs to, in the code that Inductor writes for an H100 and from labels alone."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.rehearsal.pretend import Done, code_of, h100
from kopt._torch.building.provenance import recording_output, steps_so_far
from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt.graph.convert import from_module
from kopt.graph.printing import op_names
from kopt.graph.trace import AtenGraph, trace, trace_function
from kopt.profile import generated_code, launches
from kopt.profile.attribution import attribute


def layers(x, keep, weight, image, filters):
    at = torch.arange(256, device=x.device)
    mask = ((at.unsqueeze(1) - at).abs() < 64) & keep
    for _ in range(2):
        q = (F.layer_norm(x, (64,)) @ weight) * at.unsqueeze(1).cos().to(x.dtype)
        x = x + F.scaled_dot_product_attention(q, q, q, mask)
    image = F.conv2d(F.silu(F.group_norm(image, 1)), filters)
    return x.scatter_reduce(0, keep.long(), x, "prod"), image


@pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends that there is a GPU")
def test_a_launch_names_what_it_computes_and_not_what_fed_it():
    def backend(module, inputs):
        traced = trace(module, inputs)
        graph, origins = from_module(traced.module, ())
        numbered = launches._numbered(AtenGraph(traced.module, graph, origins, traced.fakes, traced.fakes, ()))
        with recording_output():
            found = code_of(
                lambda: inductor.compile_aten(numbered, traced.fakes, (), {}), lambda x: (x, steps_so_far())
            )
        raise Done(graph, *found)

    with FakeTensorMode():
        shapes = (2, 1, 256, 64), (2, 1, 1, 256), (64, 64), (1, 128, 64, 64), (128, 128, 3, 3)
        inputs = [torch.empty(shape, dtype=torch.half, device="cuda:0") for shape in shapes]
        inputs[1] = torch.empty(2, 1, 1, 1, dtype=torch.bool, device="cuda:0")
    with pytest.raises(Done) as done, h100(), torch.no_grad():
        compile_isolated(layers, backend, dynamic=False)(*inputs)
    graph, code, steps = done.value.args
    statements, _ = generated_code.instrument(code)
    found = launches._labelled(graph, statements, steps, [1.0] * len(statements)).launches
    attention = "_scaled_dot_product_cudnn_attention"
    calls = [launch.ops for launch in found if launch.kind == "vendor"]
    assert sorted(calls) == sorted([("mm",), (attention,)] * 2 + [("convolution",), ("scatter_reduce",)])
    kernels = [set(launch.ops) for launch in found if launch.kind == "triton"]
    assert not any(ops & {"mm", attention} for ops in kernels)
    assert all(len(ops) == 1 for ops in kernels if "convolution" in ops) and {"convolution"} in kernels
    assert all("where" in ops for ops in kernels if "abs" in ops)
    assert [ops for ops in kernels if "native_layer_norm" in ops] == [
        {"native_layer_norm"},
        {"add", "native_layer_norm"},
    ]
    assert {"native_group_norm"} in kernels and {"native_group_norm", "silu"} in kernels


def owners_of(fn, *launched, library=()):
    """Each launch is the names of its steps: an op's name, with a suffix where the op takes several."""
    graph = trace_function(fn, [torch.ones(4, 4)])
    numbers = {node.name: i for i, node in enumerate(graph.nodes)}
    steps = [{step: numbers[step.partition(".")[0]] for step in launch.split()} for launch in launched]
    owners, inlined = attribute(graph, steps, [i in library for i in range(len(steps))])
    return [" ".join(op_names(graph, ops)) for ops in owners], " ".join(op_names(graph, inlined))


def test_a_recomputed_activation_belongs_to_its_first_kernel_and_a_recomputed_table_to_none():
    def fn(x):
        total, table = x + 1, x[0].cos()
        return total * table, total / table

    assert owners_of(fn, "add cos mul", "add cos div") == (["add mul", "div"], "add cos")


def test_a_copy_for_a_library_call_belongs_to_it_unless_the_kernel_does_more():
    found = owners_of(lambda x: (x @ x).relu(), "mm.copy", "mm", "mm.bias relu", library=[1])
    assert found == (["mm", "mm", "relu"], "")


def test_a_rewritten_pattern_belongs_to_the_launch_that_is_labelled_with_its_end():
    found = owners_of(lambda x: (x.sin() @ x + x).view(-1), "sin", "view", library=[1])
    assert found == (["sin", "mm add"], "")


def test_a_launch_without_a_label_goes_with_the_next_or_else_the_last():
    assert owners_of(lambda x: x.sin().cumsum(0), "", "sin", "", "cumsum", "")[0] == ["sin"] * 2 + ["cumsum"] * 3
