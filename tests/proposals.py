"""Runs a rule's proposal for a small function."""

import torch

from kopt.bundle.schema import Environment
from kopt.gates.region import RegionGate
from kopt.gates.static import check_static
from kopt.graph.environment import environment as live_environment
from kopt.graph.ir import Graph
from kopt.graph.printing import as_replacement
from kopt.graph.rebuild import to_module
from kopt.graph.regions import extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.trace import AtenGraph, trace_function
from kopt.rules import RULES, propose, rendered
from kopt.rules.matching import RuleGraph
from kopt.runtime.prepared import WeightStore
from kopt.runtime.stitching import PlacedReplacement, compile_stitched
from kopt.workers.device import using


def environment(arch, matmul="ieee", frozen=True, multiprocessors=0):
    device = "cuda" if arch.startswith("sm_") else "cpu"
    precision = {"matmul": matmul, "conv": "tf32"}
    return Environment(device, "test", arch, "2.11", "3.6", precision, frozen, multiprocessors)


H100 = environment("sm_90")


def scattered(rng, *shape, dtype=torch.float32):
    """Normal values in a random layout: permuted, sliced, and now and then broadcast."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    generator = torch.Generator().manual_seed(rng.randrange(2**32))
    x = torch.randn([shape[i] * steps[i] + 1 for i in order], generator=generator).to(dtype)
    x = x.permute([order.index(i) for i in range(len(shape))])
    x = x[tuple(slice(1, 2 if rng.random() < 0.1 else None, step) for step in steps)]
    return x.expand(shape)


def drafts(rule, graph, where):
    return list(RULES[rule](RuleGraph(graph, where)))


def proposed_by(rules, graph, where):
    """These rules' proposals, with those that another's would displace."""
    return [rendered(rule, draft) for rule in rules for draft in drafts(rule, graph, where)]


def range_proposals(call, where):
    """The proposals for a traced call's whole range."""
    return propose(call.open_graph(), where, sizes=call.samples[0].sizes)


def whole_region(graph, where=H100):
    return RuleGraph(graph, where).region(i for i, node in enumerate(graph.nodes) if not node.is_input)


class Case:
    """A rule's proposals for `fn(*tensors)`. The other attributes describe the first."""

    def __init__(self, rule, fn, tensors, weights=0, where=None):
        assert rule in RULES, f"{rule} is not among the RULES in kopt/rules/__init__.py"
        self.rule, self.fn, self.tensors = rule, fn, tensors
        self.graph = trace_function(fn, tensors, weights)
        found = propose(self.graph, where or environment("x86_64"))
        self.proposals = [proposal for proposal in found if proposal.rule == rule]
        if self.proposals:
            self.proposal = self.proposals[0]
            self.region = extract(self.graph, self.proposal.site)
            values = to_module(Graph(self.graph.nodes, self.proposal.site.inputs))(*tensors)
            count = sum(node.kind == "data" for node in self.region.nodes)
            self.data, self.weights = values[:count], values[count:]
            self.configs = self.replacement().configs

    def replacement(self, config=None):
        assert self.proposals, f"{self.rule} declined this graph:\n{as_replacement(self.graph)}"
        return LoadedReplacement(self.proposal.source, config)

    def run(self, config=None):
        """The function's result, where the region gives it or a reshaped form of it."""
        replacement = self.replacement(config)
        (result,) = replacement.run(self.data, replacement.prepare(self.weights))
        expected = self.region.tensor(self.region.outputs[0])
        assert (result.shape, result.dtype) == (expected.shape, getattr(torch, expected.dtype))
        assert all(n < 2 or x == y for n, x, y in zip(result.shape, result.stride(), expected.stride, strict=True))
        return result.reshape(self.graph.tensor(self.graph.outputs[0]).shape)

    def exact(self):
        return self.fn(*(x.double() for x in self.tensors))


def gate(rule, fn, tensors, weights=0, where=None, frozen=False):
    """Takes the rule's proposals through gates 1 and 2 on the tensors' device, and gives each config's verdict.

    On a GPU that is every config, through Inductor too, and live unless `frozen`. On a CPU it is the first, with eager
    as the only yardstick.
    """
    on_gpu = any(x.is_cuda for x in tensors)
    case = Case(
        rule, fn, tensors, weights, where or (live_environment(torch.device("cuda"), frozen) if on_gpu else None)
    )
    assert case.proposals, f"{rule} declined"
    verdicts = []
    with using(torch.device("cuda", 0)) if on_gpu else torch.no_grad():
        for proposal in case.proposals:
            region = extract(case.graph, proposal.site)
            inputs = list(to_module(Graph(case.graph.nodes, proposal.site.inputs))(*tensors))
            judge = RegionGate(region, inputs, _compiled(region, inputs, None, on_gpu), 0, None).judge
            for config in LoadedReplacement(proposal.source).configs[: None if on_gpu else 1]:
                replacement = LoadedReplacement(proposal.source, config)
                check_static(replacement, region, inputs, frozen)
                verdicts.append(judge(replacement, _compiled(region, inputs, replacement, on_gpu, frozen)))
    return verdicts


def assert_gated(rule, fn, tensors, weights=0, where=None, frozen=False):
    verdicts = gate(rule, fn, tensors, weights, where, frozen)
    assert all(v.status == "passed" for v in verdicts), [v.detail or v.status for v in verdicts]


def _compiled(region, inputs, replacement, on_gpu, frozen=False):
    module, count = to_module(region), sum(node.kind == "data" for node in region.nodes)
    if not on_gpu:
        return (lambda *xs: replacement.run(xs[:count], replacement.prepare(xs[count:]))) if replacement else module
    placed = [PlacedReplacement(replacement, region.inputs, region.outputs)] if replacement else []
    return compile_stitched(
        AtenGraph(module, region, list(module.graph.nodes), inputs, inputs, ()), placed, WeightStore(frozen=frozen), {}
    )
