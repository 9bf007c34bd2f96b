"""A problem at its real size: what the rules propose for an H100, traced, stitched and compiled, but never run."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from benchmarks.rehearsal import pretend
from benchmarks.rehearsal.rows import Tried, fault
from kopt._torch.serving import inductor
from kopt._torch.serving.dynamo import compile_isolated
from kopt._torch.serving.recurrent import recurrent_layers
from kopt.agents.prompting import count_tokens
from kopt.bundle.schema import Environment
from kopt.gates.static import compiled_kernels
from kopt.graph.convert import allocate, from_module
from kopt.graph.fingerprint import fingerprint
from kopt.graph.ir import Graph
from kopt.graph.printing import op_names
from kopt.graph.rebuild import to_module
from kopt.graph.regions import Cutter, extract
from kopt.graph.replacement import LoadedReplacement
from kopt.graph.stitch import stitch
from kopt.graph.trace import AtenGraph, trace
from kopt.pipeline.device.region_counters import resources
from kopt.rules import Proposal, propose
from kopt.runtime.stitching import PlacedReplacement, patches_for
from kopt.spec import Spec, as_calls


def sources_of(spec: Spec) -> list[AtenGraph]:
    """The graphs of a model on the meta device, as it would trace on a GPU."""
    found, call = [], as_calls(spec.inputs)[0]
    mode, (args, kwargs) = pretend.on_fake_gpu(spec.model, (call.args, call.kwargs))

    def backend(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        traced = trace(module, inputs)
        found.append(AtenGraph(traced.module, *from_module(traced.module, set(traced.static)), (), (), ()))

        def run(*args: Any) -> Any:
            with mode:
                return module(*args)

        return run

    with pretend.h100(), torch.no_grad():
        recurrent = bool(recurrent_layers(spec.model))
        compile_isolated(spec.model, backend, dynamic=False, recurrent=recurrent)(*args, **kwargs)
    return found


def rehearse(source: AtenGraph, environment: Environment) -> Iterator[Tried]:
    """Each distinct proposal in its own region, then as many as fit together in the whole graph."""
    cutter, tried, chosen, taken = Cutter(source.graph), dict[object, Tried](), list[Proposal](), set[int]()
    for proposal in sorted(propose(cutter.graph, environment), key=lambda x: -len(x.site.nodes)):
        region, core = extract(source.graph, proposal.site), cutter.core(proposal.site)
        if (key := (fingerprint(region), proposal.source)) not in tried:
            tried[key] = _alone(proposal, region, environment)
            yield tried[key]
        if not tried[key].fault and taken.isdisjoint(core) and cutter.compatible([x.site for x in (*chosen, proposal)]):
            chosen.append(proposal)
            taken |= core
    if len(chosen) > 1:
        placed = [PlacedReplacement(LoadedReplacement(x.source), x.site.inputs, x.site.outputs) for x in chosen]
        found = fault(lambda: _stitched(source, placed, environment.frozen, lambda code: ""))
        yield Tried("together", f"{len(chosen)} sites", found)


def _alone(proposal: Proposal, region: Graph, environment: Environment) -> Tried:
    """Inductor rewrites a kernel's text and signature. If it then compiles otherwise, the wrong kernel was tuned."""
    module, spills = to_module(region), {}

    def compare() -> str:
        replacement, source = (
            LoadedReplacement(proposal.source),
            AtenGraph(module, region, list(module.graph.nodes), (), (), ()),
        )
        placed = [PlacedReplacement(replacement, region.inputs, region.outputs)]
        served = _stitched(source, placed, environment.frozen, pretend.own_kernels)
        spills.update({x.name: x.spilled_bytes for x in map(resources, served) if x.spilled_bytes})
        if over := [kernel.name for kernel in served if kernel.metadata.shared > pretend.SHARED_BYTES]:
            return f"Too much shared memory: {over}"
        tuned = set(map(pretend.outline, compiled_kernels(replacement, region, environment)))
        changed = {kernel.name: pretend.outline(kernel) for kernel in served if pretend.outline(kernel) not in tuned}
        return f"Inductor compiles {changed}, and Triton {tuned}" if changed else ""

    ops = " ".join(op_names(region, range(len(region.nodes))))
    return Tried(proposal.rule, ops, fault(compare), spills, count_tokens(proposal.source))


def _stitched(source: AtenGraph, placed: Sequence[PlacedReplacement], frozen: bool, read: Callable[[str], Any]) -> Any:
    with pretend.h100(), torch.no_grad():
        with (mode := pretend.fake_mode()):
            inputs = [allocate(source.graph.tensor(i)) for i in source.graph.inputs]
        patches, stored, _ = patches_for(
            dataclasses.replace(source, inputs=inputs), placed, pretend.Store(mode, frozen)
        )
        module = stitch(source.module, patches)
        return pretend.code_of(lambda: inductor.compile_aten(module, [*inputs, *stored], (), {}), read)
