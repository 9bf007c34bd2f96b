"""Modules as functions for the rules' tests, and a comparison of proposals with float64."""

import pytest
import torch
import torch.nn.functional as F
from proposals import H100, Case

from kopt.graph.ir import Graph
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement


@pytest.fixture(autouse=True)
def batch_norm_as_dynamo_traces_it(monkeypatch):
    def batch_norm(x, mean, variance, weight, bias, training=False, momentum=0.1, eps=1e-5):
        return torch.ops.aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)[0]

    monkeypatch.setattr(F, "batch_norm", batch_norm)


def flat(model, *inputs):
    """A module as a function of its inputs and weights, with batch norms that do something."""
    model = model.eval()
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 2) if name.endswith("var") else tensor.normal_()
    state = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}

    def fn(*tensors):
        weights = dict(zip(state, tensors[len(inputs) :], strict=True))
        return torch.func.functional_call(model, weights, tensors[: len(inputs)])

    return fn, [*inputs, *state.values()], len(state)


def matches_float64(rule, fn, tensors, weights, where=H100):
    """Holds every proposal against float64, NaN included, and returns them."""
    case = Case(rule, fn, tensors, weights, where)
    for proposal in case.proposals:
        if "in Triton" in proposal.summary and tensors[0].dtype == torch.bfloat16:
            continue  # the interpreter multiplies that type wrongly
        region = extract(case.graph, proposal.site)
        inputs = to_module(Graph(case.graph.nodes, proposal.site.inputs))(*tensors)
        count, replacement = sum(node.kind == "data" for node in region.nodes), LoadedReplacement(proposal.source)
        found = replacement.run(inputs[:count], replacement.prepare(inputs[count:]))
        for value, exact in zip(found, to_module(region)(*(x.double() for x in inputs)), strict=True):
            rounding = max(torch.finfo(value.dtype).eps, 2**-11 * proposal.uses_triton, 2**-20)
            bound = 4 * rounding * exact.nan_to_num().abs().max().item()
            torch.testing.assert_close(value.double(), exact, rtol=0, atol=bound, equal_nan=True)
    return case.proposals
