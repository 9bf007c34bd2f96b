"""Bundles made directly from a source, with no gates, for tests of what happens after a build."""

import torch

from kopt.bundle.schema import BuildRecord, Bundle, CoveredCall, Evidence, Placement, Replacement, Stitch, StitchedGraph
from kopt.bundle.writer import write_bundle
from kopt.capture.model import CapturedModel
from kopt.capture.schema import Settings
from kopt.graph.environment import environment
from kopt.graph.fingerprint import fingerprint
from kopt.graph.regions import Cutter, extract
from kopt.spec import Spec

# It is wrong on purpose, by OFFSET, so that an output shows whether the replacement ran.
OFFSET = 100.0
MARKED_LINEAR = f"""
import torch

def prepare(weight, bias):
    return weight.T.contiguous(), bias + {OFFSET}

def run(x, weight, bias):
    return torch.addmm(bias, x, weight)
"""


def trace_of(model, inputs, context=None, dynamic_shapes=None):
    return CapturedModel(
        Spec(model, inputs, context, dynamic_shapes=dynamic_shapes), Settings({}, 0, None, None)
    ).trace()


def bundle_for(
    model, inputs, op="addmm", source=MARKED_LINEAR, compile=None, context=None, dynamic_shapes=None, frozen=False
):
    """Puts `source` in place of every `op`."""
    trace = trace_of(model, inputs, context, dynamic_shapes)
    calls, replacements = [], {}
    for call in trace.calls:
        graphs = []
        for traced in call.graphs:
            cutter, placements = Cutter(traced.graph), []
            for number, node in enumerate(traced.graph.nodes):
                if node.name == op:
                    site = cutter.cut([number])
                    region = fingerprint(extract(traced.graph, site))
                    one = replacements.setdefault(region, Replacement(f"r{len(replacements)}", region, "file:test", ""))
                    placements.append(Placement(one.id, site.nodes, site.inputs, site.outputs))
            graphs.append(StitchedGraph(traced.fingerprint, tuple(placements)))
        calls.append(
            CoveredCall(call.arguments, tuple(graphs), call.bounds, 0, None, call.recurrent, call.entry, call.example)
        )
    stitch = Stitch("test", compile or {}, tuple(calls), tuple(replacements.values()), trace.workload)
    evidence = Evidence(environment(torch.device(trace.target.environment.device), frozen), 0, ())
    return Bundle(stitch, {one.id: source for one in replacements.values()}, (evidence,), BuildRecord())


def saved(bundle, folder, name="model.kopt"):
    write_bundle(bundle, folder / name)
    return folder / name
