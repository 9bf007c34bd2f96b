"""What the convolution rules' sources cost a live model, and what torch and Triton make of their kernels."""

import re
import warnings

import pytest
import torch
from networks import batch_norm_as_dynamo_traces_it, flat  # noqa: F401
from proposals import Case, environment, range_proposals
from torch import nn
from torch._higher_order_ops import triton_kernel_wrap
from torch.export import Dim

from kopt import Spec
from kopt._torch.serving import cpu_tracing
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.gates.static import gate_open_sizes
from kopt.graph.convert import tensor_type
from kopt.graph.cross_compile import cross_compile
from kopt.graph.replacement import LoadedReplacement

LIVE = environment("x86_64", frozen=False)
LIVE_H100 = environment("sm_90", frozen=False)


def normed(*convs):
    return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU())))


def mobile():
    return normed(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 64, 3, groups=64), nn.Conv2d(64, 64, 1, groups=2))


class Dense(nn.ModuleList):
    def __init__(self):
        super().__init__(nn.Sequential(nn.BatchNorm2d(c), nn.ReLU(), nn.Conv2d(c, 8, 3, padding=1)) for c in (64, 72))

    def forward(self, x):
        for layer in self:
            x = torch.cat([x, layer(x)], 1)
        return x


# The rule, its model, the input's channels and type, the environment, and the launches of `prepare`.
MODELS = {
    "scaled": ("gemm_conv", lambda: normed(nn.ConvTranspose2d(16, 8, 3, 2)), 16, torch.float32, LIVE, 1),
    "16_bit": ("gemm_conv", lambda: normed(nn.Conv2d(16, 8, 3, bias=False)), 16, torch.bfloat16, LIVE, 1),
    "direct": ("direct_conv", lambda: normed(nn.Conv2d(2, 2, 2)), 2, torch.float32, LIVE, 1),
    "depthwise": ("depthwise_conv", lambda: normed(nn.Conv2d(4, 4, 3, groups=4)), 4, torch.bfloat16, LIVE, 0),
    "dense": ("dense_block", Dense, 64, torch.float32, LIVE_H100, 1),
    "mobile": ("channels_last", mobile, 64, torch.float32, LIVE_H100, 1),
    "folded": ("channels_last", lambda: normed(*(nn.Conv2d(8, 8, k) for k in (3, 1))), 8, torch.bfloat16, LIVE_H100, 1),
}


def case_of(name):
    rule, model, channels, dtype, where, _ = MODELS[name]
    return Case(rule, *flat(model().to(dtype), torch.empty(2, channels, 40, 40, dtype=dtype)), where)


@pytest.mark.parametrize("name", MODELS)
def test_preparing_takes_one_launch_at_most(name):
    case = case_of(name)
    traced = case.replacement().traced_prepare(tuple(map(tensor_type, case.weights)))
    traced.module.graph.eliminate_dead_code()
    ops = [node.target for node in traced.module.graph.nodes if hasattr(node.target, "is_view")]
    copies = [op for op in ops if not op.is_view and "empty" not in str(op) and "_unsafe_view" not in str(op)]
    # Inductor makes one kernel of a weight's padding and its change of order.
    launches = sum("interpret" in str(op) for op in copies) + any("interpret" not in str(op) for op in copies)
    assert launches == MODELS[name][-1] and len(copies) <= 2


def written_by(call):
    """The tensors that Inductor takes a launch to write."""
    if hasattr(triton_kernel_wrap, "identify_accessed_tensors"):
        found = triton_kernel_wrap.identify_accessed_tensors(call.kernel, call.arguments, {})
        return {dependency.name for dependency in found.read_writes.writes}
    return set(triton_kernel_wrap.identify_mutated_tensors(call.kernel, call.arguments, {})) & set(call.tensors())


@pytest.mark.parametrize("name", MODELS)
def test_no_kernel_gets_a_warning_or_seems_to_write_what_it_only_reads(monkeypatch, name):
    """Inductor would copy such an input on every call, and would leave CUDA graphs off."""
    case, calls = case_of(name), []
    monkeypatch.setattr("kopt.graph.cross_compile.compile_for", lambda call, arch: calls.append(call))
    cross_compile(case.replacement(case.configs[-1]), case.data, case.weights)
    writes = {
        "pack_filters": {"packed", "whole", "filters"},
        "pack_input": {"packed", "counts", "marks", "limits", "queued"},
        "convolve_packed": {"y", "queued", "queue"},
        "normed_taps": {"terms"},
    }
    for call in calls:
        kernel, tensors = call.kernel.__name__, call.tensors()
        with warnings.catch_warnings(record=True) as caught, cpu_tracing.targeting_a_gpu():
            warnings.simplefilter("always", UserWarning)
            found = written_by(call)
        assert not [str(one.message) for one in caught if one.category is UserWarning]
        if kernel.startswith("prepare_weights"):
            assert len(found) == len(re.findall(r"made\d+ = ", case.proposal.source))
        else:
            assert found == ({"y"} if call.arguments.get("EXACT") else writes.get(kernel, {"y"}) & set(tensors))


def test_an_implicit_product_assumes_nothing_of_its_batch():
    spec = Spec(nn.Conv2d(16, 8, 3).eval(), (torch.ones(3, 16, 9, 9),), dynamic_shapes=[{0: Dim("n", min=2, max=9)}])
    captured = CapturedModel(spec, Settings({}, 0, None, None))
    (call,) = captured.trace().calls
    (proposal,) = (x for x in range_proposals(call, LIVE) if x.rule == "gemm_conv")
    result = gate_open_sizes(
        captured, 0, proposal.source, (LoadedReplacement(proposal.source).config, {}), [proposal.site]
    )
    assert result.status == "passed", result.detail
